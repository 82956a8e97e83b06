{{- $ipv6 := eq .Values.ipFamily "IPv6" }}
{{- $pauseSeconds := 5 }}
{{- range $name, $given := .Values.workers }}
{{- $group := mergeOverwrite (deepCopy $.Values.workerDefaults) $given }}
{{- $_ := required (printf "workers.%s.model must name the model to serve" $name) $group.model }}
{{- $role := include "kvrouter.role" $group }}
{{- $identity := list $ (printf "workers-%s" $name) "worker" }}
{{- $selector := set (include "kvrouter.selector" (list $ "worker") | fromYaml) "kvrouter/group" $name }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "kvrouter.metadata" $identity | nindent 2 }}
spec:
  {{- if not $group.autoscaling.enabled }}
  replicas: {{ int $group.replicas }}
  {{- end }}
  strategy: {{ ternary (pick $group.strategy "type") $group.strategy (eq (get $group.strategy "type") "Recreate") | toJson }}
  progressDeadlineSeconds: {{ add $group.startupSeconds $group.drainSeconds 600 }}
  selector:
    matchLabels: {{ toJson $selector }}
  template:
    metadata:
      labels: {{ merge (include "kvrouter.labels" (list $ "worker") | fromYaml) $selector (ternary (dict "kvrouter/role" $role) dict (ne $role "")) $group.podLabels | toJson }}
      annotations: {{ merge (dict "kubectl.kubernetes.io/default-container" "engine") $group.podAnnotations | toJson }}
    spec:
      {{- include "kvrouter.pod" (list $ $group) | nindent 6 }}
      terminationGracePeriodSeconds: {{ add $pauseSeconds $group.drainSeconds 15 }}
      initContainers:
        - name: agent
          restartPolicy: Always
          {{- include "kvrouter.image" $ | nindent 10 }}
          args:
            - agent
            - --worker=http://{{ ternary "[::1]" "127.0.0.1" $ipv6 }}:8000,name=$(KVROUTER_WORKER_ID){{ with $role }},role={{ . }}{{ end }}
            - --advertise=http://{{ ternary "[$(POD_IP)]" "$(POD_IP)" $ipv6 }}:8000
            - --admin=:8081
            - {{ printf "--nats=%s" (include "kvrouter.natsURL" $) | quote }}
            {{- include "kvrouter.sharedArgs" (list $ "agent") | nindent 12 }}
            - --lora-dir=/var/lib/kvrouter-adapters
            {{- include "kvrouter.more" (list 12 (toStrings $group.agent.args)) }}
          env:
            - {name: KVROUTER_WORKER_ID, valueFrom: {fieldRef: {fieldPath: metadata.name}}}
            {{- /* The hook's --move, as a variable, because an image of the first release would refuse the flag. */}}
            - {name: KVROUTER_MOVE, value: "true"}
            - {name: POD_IP, valueFrom: {fieldRef: {fieldPath: status.podIP}}}
            {{- include "kvrouter.hubEnv" $ | nindent 12 }}
            {{- include "kvrouter.more" (list 12 $group.agent.env) }}
          {{- with $.Values.adapters.envFrom }}
          envFrom: {{ toJson . }}
          {{- end }}
          ports:
            - {name: agent, containerPort: 8081}
          {{- /* No liveness probe: its failure would run the hook below, and drain a worker that is staying. */}}
          readinessProbe:
            httpGet: {path: /readyz, port: agent}
            periodSeconds: 5
            timeoutSeconds: 2
          lifecycle:
            preStop:
              exec:
                command:
                  - /kvrouter
                  - workers
                  - drain
                  - --wait
                  - --timeout={{ add $pauseSeconds $group.drainSeconds }}s
                  {{- include "kvrouter.adminArgs" $ | nindent 18 }}
          resources: {{ toJson $group.agent.resources }}
          volumeMounts:
            - {name: adapters, mountPath: /var/lib/kvrouter-adapters}
            {{- include "kvrouter.sharedMounts" $ | nindent 12 }}
      containers:
        - name: engine
          {{- include (printf "kvrouter.engine.%s" $group.engine) (list $ $group) | nindent 10 }}
          ports:
            - {name: engine, containerPort: 8000}
          startupProbe:
            httpGet: {path: /health, port: engine}
            periodSeconds: 5
            failureThreshold: {{ add1 (div $group.startupSeconds 5) }}
          livenessProbe:
            httpGet: {path: /health, port: engine}
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /health, port: engine}
            timeoutSeconds: 5
          {{- /* The engine keeps accepting while the agent's hook tells the routers. Then it finishes what it has. */}}
          lifecycle:
            preStop:
              sleep: {seconds: {{ $pauseSeconds }}}
          volumeMounts:
            - {name: adapters, mountPath: /var/lib/kvrouter-adapters, readOnly: true}
            - {name: model-cache, mountPath: /var/cache/huggingface}
            - {name: shared-memory, mountPath: /dev/shm}
            {{- if eq $group.engine "sim" }}
            - {name: secrets, mountPath: /etc/kvrouter/secrets, readOnly: true}
            {{- end }}
            {{- include "kvrouter.more" (list 12 $group.volumeMounts) }}
      volumes:
        - {name: adapters, emptyDir: {}}
        - {name: state, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory, sizeLimit: {{ $group.sharedMemory }}}}
        {{- with $group.modelCacheClaim }}
        - {name: model-cache, persistentVolumeClaim: {claimName: {{ quote . }}}}
        {{- else }}
        - {name: model-cache, emptyDir: {}}
        {{- end }}
        {{- include "kvrouter.secretVolume" (list $ "agent") | nindent 8 }}
        {{- include "kvrouter.sharedVolumes" $ | nindent 8 }}
        {{- include "kvrouter.more" (list 8 $group.volumes) }}
{{- if $.Values.disruptionBudget.enabled }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  {{- include "kvrouter.metadata" $identity | nindent 2 }}
spec:
  maxUnavailable: {{ $.Values.disruptionBudget.maxUnavailable }}
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels: {{ toJson $selector }}
{{- end }}
{{- with $group.autoscaling }}
{{- if .enabled }}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  {{- include "kvrouter.metadata" $identity | nindent 2 }}
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: {{ include "kvrouter.name" (initial $identity) }}}
  minReplicas: {{ int .minReplicas }}
  maxReplicas: {{ int .maxReplicas }}
  {{- /* The queue is empty whenever the fleet copes, and a worker that goes takes its cache along. So shrink slowly. */}}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 900
      policies: [{type: Pods, value: 1, periodSeconds: 600}]
  metrics:
    {{- if .metrics }}
    {{- include "kvrouter.more" (list 4 .metrics) }}
    {{- else }}
    - type: External
      external:
        metric:
          name: kvrouter_queue_depth
          selector:
            matchLabels: {service: {{ include "kvrouter.name" (list $ "admin") }}}
        target: {type: AverageValue, averageValue: {{ quote .queuedPerWorker }}}
    {{- end }}
{{- end }}
{{- end }}
{{- end }}
