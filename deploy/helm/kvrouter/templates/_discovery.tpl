{{/* The routers' --discover sources, as a JSON list: config.discover, and then discovery.services. Each may be one or a list. */}}
{{- define "kvrouter.sources" -}}
{{- $configured := .Values.config.discover | default list -}}
{{- $services := (.Values.discovery).services | default list -}}
{{- $sources := ternary (list $configured) $configured (kindIs "string" $configured) -}}
{{- range ternary (list $services) $services (kindIs "string" $services) -}}
  {{- $namespace := ternary "" (printf "%s/" $.Release.Namespace) (splitList "," . | first | contains "/") -}}
  {{- $sources = append $sources (printf "k8s://%s%s" $namespace .) -}}
{{- end -}}
{{- toJson $sources -}}
{{- end -}}
