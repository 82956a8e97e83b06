{{- $source := include "kvrouter.tenantSource" . }}
{{- if not .Values.credentials.existingSecret }}
{{- $stored := (lookup "v1" "Secret" .Release.Namespace (include "kvrouter.credentialsName" .)).data | default dict }}
{{- $keys := dict }}
{{- $hashes := dict }}
{{- range list "api-key" "read-token" "schedule-token" "admin-token" "nats-token" "worker-key" }}
{{- $key := get $stored . | b64dec | trim | default (printf "kvr_%s" (randAlphaNum 32)) }}
{{- $_ := set $keys . $key }}
{{- $_ := set $hashes . (list (printf "sha256:%s" (sha256sum $key))) }}
{{- end }}
{{- $tokens := .Values.credentials.tokens }}
{{- range list "read" "schedule" "admin" }}
{{- $name := printf "%s-token" . }}
{{- $tokens = append $tokens (dict "name" $name "role" . "keys" (get $hashes $name)) }}
{{- end }}
{{- $tenant := dict "name" "default" "keys" (get $hashes "api-key") "permissions" (list "pin" "query" "see-cache" "set-priority") }}
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrouter.metadata" (list . "credentials" "router") | nindent 2 }}
data:
  {{- range $name, $key := $keys }}
  {{ $name }}: {{ b64enc $key }}
  {{- end }}
  tokens.yaml: {{ dict "version" 1 "tokens" $tokens | toYaml | b64enc }}
  tenants.yaml: {{ dict "version" 1 "tenants" (list $tenant) | toYaml | b64enc }}
{{- end }}
{{- if eq $source "list" }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "kvrouter.metadata" (list . "tenants" "router") | nindent 2 }}
data:
  tenants.yaml: {{ dict "version" 1 "tenants" .Values.tenants.list | toYaml | b64enc }}
{{- end }}
