"""What scripts import from `vllm.sampling_params`."""

from tokenwire.llm import GuidedDecodingParams, SamplingParams, StructuredOutputsParams

__all__ = ["GuidedDecodingParams", "SamplingParams", "StructuredOutputsParams"]
