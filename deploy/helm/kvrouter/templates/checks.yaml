{{- /* Combinations of values that the schema cannot explain. */ -}}
{{- with .Values }}
{{- if and (not .nats.url) (or (gt (int .replicas) 1) .autoscaling.enabled) }}
{{- fail "more than one router (replicas above 1, or autoscaling) needs nats.url: each would embed a NATS of its own and see only part of the fleet. Install NATS with JetStream from its own chart, and set nats.url=nats://HOST:4222" }}
{{- end }}
{{- if and (not .nats.url) (or .nats.tokenSecret .nats.credsSecret .nats.caSecret) }}
{{- fail "nats.tokenSecret, credsSecret and caSecret are for the cluster at nats.url, which is empty. The embedded server uses the key nats-token of the credentials Secret" }}
{{- end }}
{{- if and .nats.tokenSecret .nats.credsSecret }}
{{- fail "set nats.tokenSecret or nats.credsSecret, not both" }}
{{- end }}
{{- if and (.discovery).keySecret .workers }}
{{- fail "a router has one key for all its engines, so discovery.keySecret cannot go with workers. Make it the worker-key of a credentials.existingSecret" }}
{{- end }}
{{- if and .tenants.list .tenants.existingSecret }}
{{- fail "set tenants.list or tenants.existingSecret, not both" }}
{{- end }}
{{- if and (not .tenants.enabled) (or .tenants.list .tenants.existingSecret .tenants.header) }}
{{- fail "tenants are given, but tenants.enabled is false, which would leave the client port open" }}
{{- end }}
{{- if and .credentials.existingSecret .credentials.tokens }}
{{- fail "credentials.tokens is not used with credentials.existingSecret; put the entries in that Secret's tokens.yaml" }}
{{- end }}
{{- end }}
