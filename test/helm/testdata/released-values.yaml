# Every value that was released, at its default. This file is only ever added to.
image:
  repository: kvrouter
  tag: ""
  pullPolicy: IfNotPresent
imagePullSecrets: []
discovery:
  services: []
  keySecret: {}
replicas: 1
config: {}
logLevel: info
requestLog: false
drain:
  pauseSeconds: 5
  timeoutSeconds: 120
ipFamily: IPv4
nats:
  url: ""
  tokenSecret: {}
  credsSecret: {}
  caSecret: {}
  cluster: ""
persistence:
  enabled: true
  existingClaim: ""
  storageClass: ""
  size: 2Gi
credentials:
  existingSecret: ""
  tokens: []
  workerKey: true
tenants:
  enabled: true
  list: []
  existingSecret: {}
  header: ""
tls:
  secretName: ""
  caKey: ca.crt
tracing:
  endpoint: ""
  protocol: http/protobuf
  sampleRatio: 1
  headersSecret: {}
hfTokenSecret: {}
adapters:
  existingClaim: ""
  envFrom: []
service:
  type: ClusterIP
  port: 8080
  annotations: {}
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}
gateway:
  enabled: false
  parentRefs: []
  hostnames: []
  peers: []
  selector: {}
  targetPorts: [8000]
  failureMode: FailClose
  plaintext: false
resources:
  requests: {cpu: "1", memory: 1Gi}
extraArgs: []
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
priorityClassName: ""
serviceAccount:
  annotations: {}
podSecurityContext:
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}
disruptionBudget:
  enabled: true
  maxUnavailable: 1
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUPercent: 60
networkPolicy:
  enabled: false
  workers: auto
  clients: [{podSelector: {}}]
  admins: [{podSelector: {}}]
  agents: []
  workerClients: []
serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}
workers: {}
workerDefaults:
  engine: vllm
  role: both
  model: ""
  replicas: 1
  image: vllm/vllm-openai:v0.35.0
  gpus: 1
  gpuResource: nvidia.com/gpu
  lora: {enabled: false, maxLoras: 4, maxRank: 16}
  args: []
  env: []
  resources: {}
  volumes: []
  volumeMounts: []
  securityContext:
    allowPrivilegeEscalation: false
  modelCacheClaim: ""
  sharedMemory: 8Gi
  startupSeconds: 1800
  drainSeconds: 120
  agent:
    args: []
    env: []
    resources:
      requests: {cpu: 100m, memory: 128Mi}
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    queuedPerWorker: 2
    metrics: []
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}
  runtimeClassName: ""
  podAnnotations: {}
  podLabels: {}
  nodeSelector: {}
  tolerations:
    - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
  affinity: {}
  priorityClassName: ""
