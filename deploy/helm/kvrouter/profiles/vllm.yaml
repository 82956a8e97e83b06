# Two vLLM workers with a GPU each, which take adapters.
workers:
  qwen:
    model: Qwen/Qwen3-8B
    replicas: 2
    lora: {enabled: true}
    args: [--max-model-len=32768]
