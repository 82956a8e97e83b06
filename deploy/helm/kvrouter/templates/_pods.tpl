{{- define "kvrouter.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion | toString) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
securityContext: {{ toJson .Values.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
{{- end -}}

{{/* What every pod's spec has, from (list ROOT PLACEMENT). PLACEMENT may ask for the account's token. */}}
{{- define "kvrouter.pod" -}}
{{- $root := first . -}}
automountServiceAccountToken: {{ (last .).mountsToken | default false }}
{{- /* Variables made from Services' names, such as VLLM_PORT, would be read as settings. */}}
enableServiceLinks: false
serviceAccountName: {{ include "kvrouter.name" (list $root "") }}
securityContext: {{ toJson $root.Values.podSecurityContext }}
{{- with $root.Values.imagePullSecrets }}
imagePullSecrets: {{ toJson . }}
{{- end }}
{{- range $key, $value := pick (last .) "nodeSelector" "tolerations" "affinity" "priorityClassName" "runtimeClassName" }}
{{- if $value }}
{{ $key }}: {{ toJson $value }}
{{- end }}
{{- end }}
{{- end -}}

{{/*
The files that a container finds in /etc/kvrouter/secrets, from (list ROOT router|agent|test), as a mapping of file
name to {name, key}. A container gets only what it needs. Most files are named for the flag that takes them.
*/}}
{{- define "kvrouter.secretFiles" -}}
{{- $root := first . -}}
{{- $user := last . -}}
{{- $values := $root.Values -}}
{{- $credentials := include "kvrouter.credentialsName" $root -}}
{{- $files := dict -}}
{{- $ca := dict -}}
{{- if and $values.tls.secretName $values.tls.caKey -}}
  {{- $ca = dict "name" $values.tls.secretName "key" $values.tls.caKey -}}
{{- end -}}

{{- if eq $user "router" -}}
  {{- $_ := set $files "admin-tokens" (dict "name" $credentials "key" "tokens.yaml") -}}
  {{- $source := include "kvrouter.tenantSource" $root -}}
  {{- if eq $source "secret" -}}
    {{- $_ := set $files "tenants" $values.tenants.existingSecret -}}
  {{- else if eq $source "list" -}}
    {{- $_ := set $files "tenants" (dict "name" (include "kvrouter.name" (list $root "tenants")) "key" "tenants.yaml") -}}
  {{- else if eq $source "generated" -}}
    {{- $_ := set $files "tenants" (dict "name" $credentials "key" "tenants.yaml") -}}
  {{- end -}}
  {{- with $values.tls.secretName -}}
    {{- $_ := set $files "tls-cert" (dict "name" . "key" "tls.crt") -}}
    {{- $_ := set $files "tls-key" (dict "name" . "key" "tls.key") -}}
  {{- end -}}
{{- else -}}
  {{- $_ := set $files "token" (dict "name" $credentials "key" (ternary "admin-token" "read-token" (eq $user "agent"))) -}}
  {{- with $ca }}{{ $_ := set $files "ca" . }}{{ end -}}
{{- end -}}

{{- if ne $user "test" -}}
  {{- if ($values.discovery).keySecret -}}
    {{- $_ := set $files "worker-key-file" $values.discovery.keySecret -}}
  {{- else if $values.credentials.workerKey -}}
    {{- $_ := set $files "worker-key-file" (dict "name" $credentials "key" "worker-key") -}}
  {{- end -}}
  {{- if $values.nats.url -}}
    {{- with $values.nats.tokenSecret }}{{ $_ := set $files "nats-token-file" . }}{{ end -}}
    {{- with $values.nats.credsSecret }}{{ $_ := set $files "nats-creds" . }}{{ end -}}
    {{- with $values.nats.caSecret }}{{ $_ := set $files "nats-ca" . }}{{ end -}}
  {{- else -}}
    {{- $_ := set $files "nats-token-file" (dict "name" $credentials "key" "nats-token") -}}
    {{- if and $ca (eq $user "agent") }}{{ $_ := set $files "nats-ca" $ca }}{{ end -}}
  {{- end -}}
{{- end -}}
{{- toJson $files -}}
{{- end -}}

{{/* From (list ROOT router|agent|test). It has no subPath, so a changed Secret reaches running pods. */}}
{{- define "kvrouter.secretVolume" -}}
- name: secrets
  projected:
    sources:
      {{- range $file, $secret := include "kvrouter.secretFiles" . | fromJson }}
      - secret:
          name: {{ $secret.name | quote }}
          items: [{key: {{ $secret.key | quote }}, path: {{ $file }}}]
      {{- end }}
{{- end -}}

{{/* The flags that routers and agents share, from (list ROOT router|agent). */}}
{{- define "kvrouter.sharedArgs" -}}
{{- $root := first . -}}
- --cluster={{ include "kvrouter.cluster" $root }}
- --state-dir=/var/lib/kvrouter
- --log-level={{ $root.Values.logLevel }}
- --log-format=json
{{- range $flag, $_ := omit (include "kvrouter.secretFiles" . | fromJson) "token" "ca" }}
- --{{ $flag }}=/etc/kvrouter/secrets/{{ $flag }}
{{- end }}
{{- if $root.Values.adapters.existingClaim }}
- --lora-root=/adapters
{{- end }}
{{- end -}}

{{/* The flags with which a command reaches the routers' admin port. */}}
{{- define "kvrouter.adminArgs" -}}
- --admin={{ include "kvrouter.scheme" . }}://{{ include "kvrouter.host" (list . "admin") }}:8081
- --token-file=/etc/kvrouter/secrets/token
{{- if and .Values.tls.secretName .Values.tls.caKey }}
- --ca=/etc/kvrouter/secrets/ca
{{- end }}
{{- end -}}

{{- define "kvrouter.hubEnv" -}}
- {name: HF_HOME, value: /var/cache/huggingface}
{{- with .Values.hfTokenSecret }}
- {name: HF_TOKEN, valueFrom: {secretKeyRef: {{ toJson . }}}}
{{- end }}
{{- end -}}

{{/* The mounts that routers and agents share. */}}
{{- define "kvrouter.sharedMounts" -}}
- {name: secrets, mountPath: /etc/kvrouter/secrets, readOnly: true}
- {name: state, mountPath: /var/lib/kvrouter}
- {name: hub-cache, mountPath: /var/cache/huggingface}
- {name: tmp, mountPath: /tmp}
{{- if .Values.adapters.existingClaim }}
- {name: adapter-sources, mountPath: /adapters, readOnly: true}
{{- end }}
{{- end -}}

{{- define "kvrouter.sharedVolumes" -}}
- {name: hub-cache, emptyDir: {}}
- {name: tmp, emptyDir: {}}
{{- with .Values.adapters.existingClaim }}
- {name: adapter-sources, persistentVolumeClaim: {claimName: {{ quote . }}, readOnly: true}}
{{- end }}
{{- end -}}

{{/* Items to append to a list, from (list INDENT ITEMS). */}}
{{- define "kvrouter.more" -}}
{{- range last . }}
{{- printf "- %s" (toJson .) | nindent (first $) }}
{{- end }}
{{- end -}}
