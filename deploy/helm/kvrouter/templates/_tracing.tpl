{{/* An upgrade that reuses an older release's values has none of the defaults. */}}
{{- define "kvrouter.tracingEnv" -}}
- {name: OTEL_EXPORTER_OTLP_ENDPOINT, value: {{ toJson .endpoint }}}
- {name: OTEL_EXPORTER_OTLP_PROTOCOL, value: {{ toJson (default "http/protobuf" .protocol) }}}
- {name: OTEL_TRACES_SAMPLER, value: parentbased_traceidratio}
- {name: OTEL_TRACES_SAMPLER_ARG, value: {{ quote (dig "sampleRatio" 1 .) }}}
{{- with .headersSecret }}
- {name: OTEL_EXPORTER_OTLP_HEADERS, valueFrom: {secretKeyRef: {{ toJson . }}}}
{{- end }}
{{- end -}}
