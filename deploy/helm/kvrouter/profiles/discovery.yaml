# A router in front of engines that already run, with no sidecar. Name their Service:
#   --set discovery.services=vllm
discovery:
  services: [vllm]
