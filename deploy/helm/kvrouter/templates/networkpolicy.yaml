{{- with .Values.networkPolicy }}
{{- $pods := dict }}
{{- range list "router" "worker" "test" }}
{{- $_ := set $pods . (dict "podSelector" (dict "matchLabels" (include "kvrouter.selector" (list $ .) | fromYaml))) }}
{{- end }}
{{- if .enabled }}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" (list $ "" "router") | nindent 2 }}
spec:
  podSelector: {{ toJson $pods.router.podSelector }}
  policyTypes: [Ingress]
  ingress:
    {{- /* A rule with no peers would admit everyone. */}}
    {{- with .clients }}
    - ports: [{port: 8080}]
      from: {{ toJson . }}
    {{- end }}
    - ports: [{port: 8081}, {port: 8082}]
      from: {{ concat (list $pods.worker $pods.test) .admins | toJson }}
    {{- if not $.Values.nats.url }}
    - ports: [{port: 4222}]
      from: {{ prepend .agents $pods.worker | toJson }}
    {{- end }}
{{- end }}
{{- if and $.Values.workers (or .enabled (include "kvrouter.isolatesWorkers" $)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" (list $ "workers" "worker") | nindent 2 }}
spec:
  podSelector: {{ toJson $pods.worker.podSelector }}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from: {{ prepend .workerClients $pods.router | toJson }}
{{- $hasRoles := false }}
{{- range $.Values.workers }}
{{- $hasRoles = or $hasRoles (include "kvrouter.role" (mergeOverwrite (deepCopy $.Values.workerDefaults) .)) }}
{{- end }}
{{- if $hasRoles }}
{{- $withRoles := set (deepCopy $pods.worker.podSelector) "matchExpressions" (list (dict "key" "kvrouter/role" "operator" "Exists")) }}
---
{{- /* NIXL picks its ports as it starts, so workers with a role reach each other on all. */}}
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" (list $ "transfers" "worker") | nindent 2 }}
spec:
  podSelector: {{ toJson $withRoles }}
  policyTypes: [Ingress]
  ingress:
    - from: [{podSelector: {{ toJson $withRoles }}}]
{{- end }}
{{- end }}
{{- end }}
