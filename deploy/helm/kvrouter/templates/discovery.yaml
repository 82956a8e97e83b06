{{- /* The routers may read the EndpointSlices of each namespace that they follow a Service in, and nothing else. */}}
{{- $namespaces := list }}
{{- range include "kvrouter.sources" . | fromJsonArray }}
{{- if hasPrefix "k8s://" . }}
{{- $namespaces = append $namespaces (trimPrefix "k8s://" . | splitList "/" | first) }}
{{- end }}
{{- end }}
{{- range uniq $namespaces }}
{{- /* Releases of one name in two namespaces may follow the same third one. */}}
{{- $name := printf "%s:%s" (include "kvrouter.name" (list $ "discovery")) $.Release.Namespace }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: {{ quote $name }}
  namespace: {{ quote . }}
  labels:
    {{- include "kvrouter.labels" (list $ "router") | nindent 4 }}
rules:
  - {apiGroups: [discovery.k8s.io], resources: [endpointslices], verbs: [list, watch]}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: {{ quote $name }}
  namespace: {{ quote . }}
  labels:
    {{- include "kvrouter.labels" (list $ "router") | nindent 4 }}
roleRef: {apiGroup: rbac.authorization.k8s.io, kind: Role, name: {{ quote $name }}}
subjects:
  - {kind: ServiceAccount, name: {{ include "kvrouter.name" (list $ "") }}, namespace: {{ quote $.Release.Namespace }}}
{{- end }}
