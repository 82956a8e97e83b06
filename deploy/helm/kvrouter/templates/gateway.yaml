{{- with .Values.gateway }}
{{- if .enabled }}
{{- $name := include "kvrouter.name" (list $ "") }}
{{- $routers := include "kvrouter.selector" (list $ "router") | fromYaml }}
{{- $workers := include "kvrouter.selector" (list $ "worker") | fromYaml }}
{{- $failureMode := .failureMode | default "FailClose" }}
{{- if and (eq $failureMode "FailOpen") $.Values.tenants.enabled }}
{{- fail "gateway.failureMode must be FailClose with tenants: while the router is away, requests would reach the engines with no key checked and no tenant's salt" }}
{{- end }}
{{- if not (or .selector $.Values.workers) }}
{{- fail "gateway.selector must have the labels of the engines' pods, since this release has no workers of its own" }}
{{- end }}
{{- if not .peers }}
{{- fail "gateway.peers must name the gateway's pods, as NetworkPolicy peers: the picker tells its caller the workers' key, so only they may reach it" }}
{{- end }}
apiVersion: v1
kind: Service
metadata:
  {{- include "kvrouter.metadata" (list $ "picker" "picker") | nindent 2 }}
spec:
  selector: {{ toJson $routers }}
  ports:
    - {name: grpc-ext-proc, port: 9002, targetPort: ext-proc, appProtocol: http2}
---
apiVersion: inference.networking.k8s.io/v1
kind: InferencePool
metadata:
  {{- include "kvrouter.metadata" (list $ "" "picker") | nindent 2 }}
spec:
  selector:
    matchLabels: {{ .selector | default $workers | toJson }}
  targetPorts:
    {{- range .targetPorts | default (list 8000) }}
    - number: {{ int . }}
    {{- end }}
  endpointPickerRef:
    name: {{ include "kvrouter.name" (list $ "picker") }}
    port: {number: 9002}
    failureMode: {{ $failureMode }}
{{- if .parentRefs }}
---
apiVersion: gateway.networking.k8s.io/v1
kind: HTTPRoute
metadata:
  {{- include "kvrouter.metadata" (list $ "" "picker") | nindent 2 }}
spec:
  parentRefs: {{ toJson .parentRefs }}
  {{- with .hostnames }}
  hostnames: {{ toJson . }}
  {{- end }}
  rules:
    - matches: [{path: {type: PathPrefix, value: /}}]
      backendRefs: [{group: inference.networking.k8s.io, kind: InferencePool, name: {{ $name }}}]
      {{- /* The router has its own deadlines, and a gateway's usual one would cut a long answer. */}}
      timeouts: {request: 0s}
{{- end }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" (list $ "picker" "picker") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson $routers }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 9002}]
      from: {{ toJson .peers }}
    {{- if not $.Values.networkPolicy.enabled }}
    {{- /* Any policy closes the ports that it does not list. */}}
    - ports: [{port: 8080}, {port: 8081}, {port: 8082}, {port: 4222}]
    {{- end }}
{{- if and $.Values.workers (or $.Values.networkPolicy.enabled (include "kvrouter.isolatesWorkers" $)) }}
---
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "kvrouter.metadata" (list $ "gateway" "picker") | nindent 2 }}
spec:
  podSelector: {matchLabels: {{ toJson $workers }}}
  policyTypes: [Ingress]
  ingress:
    - ports: [{port: 8000}]
      from: {{ toJson .peers }}
{{- end }}
{{- end }}
{{- end }}
