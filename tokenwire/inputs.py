"""What scripts import from `vllm.inputs`."""

from tokenwire.llm import TextPrompt, TokensPrompt

__all__ = ["TextPrompt", "TokensPrompt"]
