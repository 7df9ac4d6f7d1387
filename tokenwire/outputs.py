"""What scripts import from `vllm.outputs`."""

from tokenwire.llm import (
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)

__all__ = [
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "RequestOutput",
    "ScoringRequestOutput",
]
