{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "kvrouter.metadata" (list . "" "router") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "admin") | nindent 6 }}
  endpoints:
    - port: admin
      path: /metrics
      scheme: {{ include "kvrouter.scheme" . }}
      interval: {{ .Values.serviceMonitor.interval }}
      authorization:
        credentials: {name: {{ include "kvrouter.credentialsName" . }}, key: read-token}
      {{- if .Values.tls.secretName }}
      tlsConfig:
        serverName: {{ include "kvrouter.host" (list . "admin") }}
        {{- with .Values.tls.caKey }}
        ca:
          secret: {name: {{ quote $.Values.tls.secretName }}, key: {{ quote . }}}
        {{- end }}
      {{- end }}
{{- end }}
