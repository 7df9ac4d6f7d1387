"""What scripts import from `vllm.lora`."""
