# Values of the first release that turn on each of its optional objects.
replicas: 2
nats: {url: "tls://nats.example:4222", credsSecret: {name: nats, key: user.creds}, caSecret: {name: nats, key: ca.crt}}
tls: {secretName: certificate}
tenants: {header: x-tenant, list: [{name: a}]}
hfTokenSecret: {name: hub, key: token}
adapters: {existingClaim: adapters, envFrom: [{secretRef: {name: s3}}]}
autoscaling: {enabled: true}
networkPolicy: {enabled: true, clients: []}
serviceMonitor: {enabled: true, labels: {release: prometheus}}
service: {type: LoadBalancer, port: 443}
imagePullSecrets: [{name: registry}]
podLabels: {team: ml}
extraArgs: [--queue-length, 100]
extraEnv: [{name: GOMEMLIMIT, value: 900MiB}]
extraVolumes: [{name: more, emptyDir: {}}]
extraVolumeMounts: [{name: more, mountPath: /more}]
workers:
  large:
    model: Qwen/Qwen3-32B
    gpus: 4
    modelCacheClaim: weights
    resources: {limits: {memory: 200Gi}}
    nodeSelector: {gpu: h100}
    strategy: {type: Recreate}
    autoscaling: {enabled: true}
