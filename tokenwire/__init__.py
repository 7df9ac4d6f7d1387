"""An LLM inference service. Programs call a server with `tokenwire.client`, or run the engine with `LLM`."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from tokenwire.llm import (
        LLM,
        ClassificationRequestOutput,
        CompletionOutput,
        EmbeddingRequestOutput,
        LoRARequest,
        PoolingParams,
        RequestOutput,
        SamplingParams,
        ScoringRequestOutput,
        StructuredOutputsParams,
        TextPrompt,
        TokensPrompt,
    )

__version__ = "0.1.0"

__all__ = [
    "LLM",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingRequestOutput",
    "LoRARequest",
    "PoolingParams",
    "RequestOutput",
    "SamplingParams",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]


def __getattr__(name: str) -> Any:
    """These names load on first use, so that a client or a command does not pay for them."""
    if name in __all__:
        return getattr(importlib.import_module("tokenwire.llm"), name)
    raise AttributeError(f"module 'tokenwire' has no attribute {name!r}")
