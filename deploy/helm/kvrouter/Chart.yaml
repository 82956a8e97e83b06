apiVersion: v2
name: kvrouter
description: A KV-cache-aware request router for LLM fleets, with optional vLLM workers
type: application
version: 0.2.0
appVersion: 0.2.0
# Workers need native sidecars and the sleep hook.
kubeVersion: ">=1.30.0-0"
keywords: [llm, inference, vllm, router]
