{{- with .Values.ingress }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "kvrouter.metadata" (list $ "" "router") | nindent 2 }}
  annotations: {{ .annotations | default dict | toJson }}
spec:
  {{- with .className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- if .tlsSecretName }}
  tls: [{secretName: {{ quote .tlsSecretName }}, hosts: {{ list .host | compact | toJson }}}]
  {{- end }}
  rules:
    - host: {{ .host | default "" | quote }}
      http:
        paths:
          - path: /
            pathType: Prefix
            backend: {service: {name: {{ include "kvrouter.name" (list $ "") }}, port: {name: http}}}
{{- end }}
{{- end }}
