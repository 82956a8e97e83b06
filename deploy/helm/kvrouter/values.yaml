# docs/kubernetes.md explains these. A secret is given as {name: SECRET, key: KEY}, in the release's namespace.

# No image is published: push the one from `make dist` or deploy/Dockerfile to your registry.
image:
  repository: kvrouter
  tag: ""  # default: the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

# Engines that already run, with no sidecar. docs/discovery.md explains it.
discovery:
  # Their Services, one or a list: [NAMESPACE/]SERVICE[:PORT][,key=value...], with a worker's keys.
  services: []
  # Their API key, if they have one.
  keySecret: {}

# Routers. More than one needs nats.url.
replicas: 1
# Keys of the router's YAML file: any flag of `kvrouter serve`, and `models`. The chart's own flags win.
config: {}
# For routers and agents: debug, info, warn or error.
logLevel: info
# Write a JSON line per request to the router's standard output.
requestLog: false
# A stopping router turns unready, keeps accepting for pauseSeconds, then gives open requests timeoutSeconds.
# The pod's grace period follows from the two.
drain:
  pauseSeconds: 5
  timeoutSeconds: 120
# The family of the pods' primary address: IPv4 or IPv6.
ipFamily: IPv4

nats:
  # An existing cluster with JetStream. If empty, the router embeds a server.
  url: ""
  # Credentials for that cluster: a token or a .creds file, and the authority of its certificate.
  tokenSecret: {}
  credsSecret: {}
  caSecret: {}
  # Names this fleet's subjects and buckets. Default: NAMESPACE_RELEASE.
  cluster: ""

# Holds the adapter registry while NATS is embedded. The claim outlives `helm uninstall`.
persistence:
  enabled: true
  existingClaim: ""
  storageClass: ""
  size: 2Gi

credentials:
  # By default the chart generates keys once, and keeps them across upgrades. That needs a live cluster, so with
  # `helm template` or Argo CD, name a Secret of your own.
  existingSecret: ""
  # More entries for the admin tokens file: {name, role, keys}.
  tokens: []
  # The API key that routers and agents present to workers. Turn it off for engines that get the client's own key.
  workerKey: true

tenants:
  # false opens the client port to anyone who can reach it.
  enabled: true
  # Entries of the tenants file. With no list, header or existingSecret, there is one tenant with a generated key.
  list: []
  existingSecret: {}
  # A header in which your gateway names the tenant. Only the gateway may be able to reach the client port.
  header: ""

tls:
  # A kubernetes.io/tls Secret, for every port of the router. It must name the Services' NAME.NAMESPACE.svc.
  secretName: ""
  # Its key that holds the authority; empty if that is a public one.
  caKey: ca.crt

tracing:
  # An OTLP collector, such as http://collector.monitoring:4318. Empty for no traces.
  endpoint: ""
  # http/protobuf, http/json or grpc.
  protocol: http/protobuf
  # The share of new traces to keep. A request that is part of one already follows its traceparent.
  sampleRatio: 1
  # Holds the collector's headers, as name=value,name=value.
  headersSecret: {}

# For gated models, tokenizers and hf:// adapters.
hfTokenSecret: {}

adapters:
  # A ReadOnlyMany or ReadWriteMany claim, mounted at /adapters in routers and agents for file:// sources.
  existingClaim: ""
  # Variables for routers and agents, such as a secretRef with AWS_ACCESS_KEY_ID for s3:// sources.
  envFrom: []

# The client port. The admin, gRPC and NATS ports have ClusterIP Services of their own.
service:
  type: ClusterIP
  port: 8080
  annotations: {}

# For the client port, where there is no gateway. Its controller must allow large bodies and long, unbuffered answers.
ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}

# Makes the router the endpoint picker of an InferencePool. docs/gateway.md explains it.
gateway:
  enabled: false
  # The Gateways that an HTTPRoute attaches the pool to. With none, write your own route.
  parentRefs: []
  hostnames: []
  # The gateway's pods, as NetworkPolicy peers. Required: only they may reach the picker.
  peers: []
  # The labels and ports of the engines' pods, in the release's namespace. By default the release's own workers.
  selector: {}
  targetPorts: [8000]
  # FailOpen serves without the router while it is away, and is refused with tenants.
  failureMode: FailClose
  # Without tls.secretName, the picker has a self-signed certificate, as gateways expect. true makes it plain text instead.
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

# One account for all the pods, for cloud identities. Only routers that follow a Service get its token, and a Role for that.
serviceAccount:
  annotations: {}
podSecurityContext:
  fsGroup: 65532
  fsGroupChangePolicy: OnRootMismatch
  seccompProfile: {type: RuntimeDefault}
# For every container that runs the kvrouter image.
securityContext:
  runAsNonRoot: true
  runAsUser: 65532
  runAsGroup: 65532
  readOnlyRootFilesystem: true
  allowPrivilegeEscalation: false
  capabilities: {drop: [ALL]}

# For the routers and for each worker group.
disruptionBudget:
  enabled: true
  maxUnavailable: 1

# Scales routers by CPU. It needs nats.url.
autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 8
  targetCPUPercent: 60

# Limits ingress. Each list holds NetworkPolicy peers; the release's own pods always reach what they need.
networkPolicy:
  enabled: false
  # The workers' policy alone: true, false, or auto, which gives it to a new release and leaves an older one as it is.
  workers: auto
  clients: [{podSelector: {}}]  # the client port
  admins: [{podSelector: {}}]   # the admin and gRPC ports: Prometheus, schedulers
  agents: []                    # embedded NATS: sidecars that this chart did not make
  workerClients: []             # the workers: Prometheus, and schedulers that call them directly

serviceMonitor:
  enabled: false
  interval: 15s
  labels: {}

# Worker groups by name, each laid over workerDefaults. See profiles/.
workers: {}

workerDefaults:
  # vllm, or sim for a simulated worker that needs no GPU.
  engine: vllm
  # prefill or decode, to split requests between two groups of one model.
  role: both
  model: ""
  replicas: 1
  image: vllm/vllm-openai:v0.35.0
  gpus: 1  # in each pod; also the tensor-parallel size, unless args sets a parallel size
  gpuResource: nvidia.com/gpu
  lora: {enabled: false, maxLoras: 4, maxRank: 16}
  # More for the engine.
  args: []
  env: []
  resources: {}
  volumes: []
  volumeMounts: []
  # vLLM runs as its image's user, and writes caches to its file system.
  securityContext:
    allowPrivilegeEscalation: false
  # A claim that keeps downloaded weights between pods.
  modelCacheClaim: ""
  sharedMemory: 8Gi
  startupSeconds: 1800
  # How long a stopping worker gives its open requests.
  drainSeconds: 120
  agent:
    args: []
    env: []
    resources:
      requests: {cpu: 100m, memory: 128Mi}
  # Scales by the routers' queue, which a metrics adapter must offer as an external metric.
  autoscaling:
    enabled: false
    minReplicas: 1
    maxReplicas: 8
    queuedPerWorker: 2
    metrics: []  # replaces the queue metric
  # No surge by default, because a spare GPU is rare.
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
