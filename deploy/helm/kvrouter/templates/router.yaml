{{- $embedded := not .Values.nats.url }}
{{- $persistent := and $embedded .Values.persistence.enabled }}
{{- $name := include "kvrouter.name" (list . "") }}
{{- $scheme := include "kvrouter.scheme" . | upper }}
{{- $sources := include "kvrouter.sources" . }}
apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "kvrouter.metadata" (list . "" "router") | nindent 2 }}
  annotations: {{ toJson .Values.serviceAccount.annotations }}
automountServiceAccountToken: false
---
apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "kvrouter.metadata" (list . "" "router") | nindent 2 }}
data:
  kvrouter.yaml: {{ toYaml .Values.config | toJson }}
{{- if and $persistent (not .Values.persistence.existingClaim) }}
---
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  {{- include "kvrouter.metadata" (list . "" "router") | nindent 2 }}
  annotations: {helm.sh/resource-policy: keep}
spec:
  accessModes: [ReadWriteOnce]
  {{- with .Values.persistence.storageClass }}
  storageClassName: {{ quote . }}
  {{- end }}
  resources:
    requests: {storage: {{ .Values.persistence.size }}}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrouter.metadata" (list . "" "router") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ int .Values.replicas }}
  {{- end }}
  strategy:
    {{- if $embedded }}
    {{- /* Two embedded servers would split the fleet and share one store. */}}
    type: Recreate
    {{- else }}
    type: RollingUpdate
    rollingUpdate: {maxSurge: 1, maxUnavailable: 0}
    {{- end }}
  selector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "router") | nindent 6 }}
  template:
    metadata:
      labels: {{ merge (include "kvrouter.labels" (list . "router") | fromYaml) .Values.podLabels | toJson }}
      annotations: {{ merge (dict "checksum/config" (toYaml .Values.config | sha256sum)) .Values.podAnnotations | toJson }}
    spec:
      {{- include "kvrouter.pod" (list . (merge (dict "mountsToken" (contains "\"k8s://" $sources)) .Values)) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add .Values.drain.pauseSeconds .Values.drain.timeoutSeconds 10 }}
      {{- if not $embedded }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "kvrouter.selector" (list . "router") | nindent 14 }}
      {{- end }}
      containers:
        - name: router
          {{- include "kvrouter.image" . | nindent 10 }}
          args:
            - serve
            - --config=/etc/kvrouter/config/kvrouter.yaml
            - --http=:8080
            - --admin=:8081
            - --grpc=:8082
            {{- if (.Values.gateway).enabled }}
            - --ext-proc=:9002
            - --ext-proc-self-signed={{ not .Values.gateway.plaintext }}
            {{- end }}
            {{- if $embedded }}
            - --nats-listen=:4222
            {{- else }}
            - {{ printf "--nats=%s" .Values.nats.url | quote }}
            {{- end }}
            {{- include "kvrouter.sharedArgs" (list . "router") | nindent 12 }}
            {{- range fromJsonArray $sources }}
            - {{ printf "--discover=%s" . | quote }}
            {{- end }}
            - --drain-pause={{ int .Values.drain.pauseSeconds }}s
            - --drain-timeout={{ int .Values.drain.timeoutSeconds }}s
            {{- with .Values.tenants.header }}
            - {{ printf "--tenant-header=%s" . | quote }}
            {{- end }}
            {{- if .Values.requestLog }}
            - --request-log=/dev/stdout
            {{- end }}
            {{- include "kvrouter.more" (list 12 (toStrings .Values.extraArgs)) }}
          env:
            {{- include "kvrouter.hubEnv" . | nindent 12 }}
            {{- if (.Values.tracing).endpoint }}
            {{- include "kvrouter.tracingEnv" .Values.tracing | nindent 12 }}
            {{- end }}
            {{- include "kvrouter.more" (list 12 .Values.extraEnv) }}
          {{- with .Values.adapters.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8080}
            - {name: admin, containerPort: 8081}
            - {name: grpc, containerPort: 8082}
            {{- if (.Values.gateway).enabled }}
            - {name: ext-proc, containerPort: 9002}
            {{- end }}
            {{- if $embedded }}
            - {name: nats, containerPort: 4222}
            {{- end }}
          startupProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: admin, scheme: {{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: admin, scheme: {{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 2
          resources: {{ toJson .Values.resources }}
          volumeMounts:
            - {name: config, mountPath: /etc/kvrouter/config, readOnly: true}
            {{- include "kvrouter.sharedMounts" . | nindent 12 }}
            {{- include "kvrouter.more" (list 12 .Values.extraVolumeMounts) }}
      volumes:
        - {name: config, configMap: {name: {{ $name }}}}
        {{- if $persistent }}
        - {name: state, persistentVolumeClaim: {claimName: {{ .Values.persistence.existingClaim | default $name | quote }}}}
        {{- else }}
        - {name: state, emptyDir: {}}
        {{- end }}
        {{- include "kvrouter.secretVolume" (list . "router") | nindent 8 }}
        {{- include "kvrouter.sharedVolumes" . | nindent 8 }}
        {{- include "kvrouter.more" (list 8 .Values.extraVolumes) }}
{{- if .Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvrouter.metadata" (list . "" "router") | nindent 2 }}
spec:
  maxUnavailable: {{ .Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "kvrouter.selector" (list . "router") | nindent 6 }}
{{- end }}
{{- if .Values.autoscaling.enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvrouter.metadata" (list . "" "router") | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ $name }}}
  minReplicas: {{ int .Values.autoscaling.minReplicas }}
  maxReplicas: {{ int .Values.autoscaling.maxReplicas }}
  metrics:
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: {{ int .Values.autoscaling.targetCPUPercent }}}
{{- end }}
