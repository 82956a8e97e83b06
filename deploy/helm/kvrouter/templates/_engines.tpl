{{/* The engine's container in a worker pod. Both take (list ROOT GROUP). */}}

{{/* Takes a group, and is empty unless it has one part in split requests. */}}
{{- define "kvrouter.role" -}}
{{- if has .role (list "prefill" "decode") }}{{ .role }}{{ end -}}
{{- end -}}

{{- define "kvrouter.engine.vllm" -}}
{{- $root := first . -}}
{{- $group := last . -}}
{{- $ipv6 := eq $root.Values.ipFamily "IPv6" -}}
{{- $resources := deepCopy $group.resources -}}
{{- if $group.gpus -}}
{{- $resources = merge $resources (dict "limits" (dict $group.gpuResource (int $group.gpus))) -}}
{{- end -}}
image: {{ quote $group.image }}
securityContext: {{ toJson $group.securityContext }}
terminationMessagePolicy: FallbackToLogsOnError
resources: {{ toJson $resources }}
command: [vllm, serve]
args:
  - {{ quote $group.model }}
  - {{ ternary "--host=::" "--host=0.0.0.0" $ipv6 | quote }}
  - --port=8000
  - --enable-prefix-caching
  - --enable-prompt-tokens-details
  {{- /* Events hold the prompts' tokens and salts. This form binds them to VLLM_HOST_IP, where only the agent is. */}}
  - '--kv-events-config={"enable_kv_cache_events":true,"publisher":"zmq","endpoint":"tcp://*:0","replay_endpoint":"tcp://*:0"}'
  - --shutdown-timeout={{ int $group.drainSeconds }}
  {{- if and (gt (int $group.gpus) 1) (not (regexMatch "parallel[-_]size|(^| )-[tpd]p[ =]" (join " " $group.args))) }}
  - --tensor-parallel-size={{ int $group.gpus }}
  {{- end }}
  {{- if and (include "kvrouter.role" $group) (not (regexMatch "kv[-_]transfer[-_]config" (join " " $group.args))) }}
  - '--kv-transfer-config={"kv_connector":"NixlConnector","kv_role":"kv_both"}'
  {{- end }}
  {{- if $group.lora.enabled }}
  - --enable-lora
  - --max-loras={{ int $group.lora.maxLoras }}
  - --max-lora-rank={{ int $group.lora.maxRank }}
  {{- /* vLLM starts an API server for each data-parallel rank, and refuses to load adapters with more than one. */}}
  - --api-server-count=1
  {{- end }}
  {{- include "kvrouter.more" (list 2 (toStrings $group.args)) }}
env:
  - {name: VLLM_HOST_IP, value: 127.0.0.1}
  {{- if include "kvrouter.role" $group }}
  - {name: VLLM_NIXL_SIDE_CHANNEL_HOST, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
  {{- end }}
  {{- if $root.Values.credentials.workerKey }}
  - {name: VLLM_API_KEY, valueFrom: {secretKeyRef: {name: {{ include "kvrouter.credentialsName" $root }}, key: worker-key}}}
  {{- end }}
  {{- if $group.lora.enabled }}
  - {name: VLLM_ALLOW_RUNTIME_LORA_UPDATING, value: "True"}
  {{- end }}
  {{- include "kvrouter.hubEnv" $root | nindent 2 }}
  {{- include "kvrouter.more" (list 2 $group.env) }}
{{- end -}}

{{- define "kvrouter.engine.sim" -}}
{{- $root := first . -}}
{{- $group := last . -}}
{{ include "kvrouter.image" $root }}
resources: {{ toJson $group.resources }}
args:
  - sim
  - --listen=:8000
  {{- with include "kvrouter.role" $group }}
  - --role={{ . }}
  {{- end }}
  - {{ printf "--model=%s" $group.model | quote }}
  - --drain-timeout={{ int $group.drainSeconds }}s
  - --adapter-slots={{ int $group.lora.maxLoras }}
  {{- if $root.Values.credentials.workerKey }}
  - --api-key-file=/etc/kvrouter/secrets/worker-key-file
  {{- end }}
  {{- include "kvrouter.more" (list 2 (toStrings $group.args)) }}
env:
  {{- include "kvrouter.hubEnv" $root | nindent 2 }}
  {{- include "kvrouter.more" (list 2 $group.env) }}
{{- end -}}
