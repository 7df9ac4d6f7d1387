"""What scripts import from `vllm.lora.request`."""

from tokenwire.llm import LoRARequest

__all__ = ["LoRARequest"]
