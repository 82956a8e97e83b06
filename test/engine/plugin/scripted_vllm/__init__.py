"""A vLLM platform plugin that replaces the forward pass, and nothing above it.

The published vLLM wheel has only CUDA kernels. With this plugin it runs anywhere: its HTTP
server, chat rendering, scheduler, block pool, adapter routes and event publisher are untouched,
and the worker below them recites a fixed text instead of running the model.
"""


def platform() -> str:
    """Name the platform class. vLLM calls this before most of it can be imported."""
    return "scripted_vllm.device.ScriptedPlatform"
