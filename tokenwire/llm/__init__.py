"""The engine inside a program, with vLLM's `LLM` interface.

    llm = LLM("HuggingFaceTB/SmolLM2-135M-Instruct")
    print(llm.generate(["The capital of France is"], SamplingParams(temperature=0))[0].outputs[0].text)

It is the server's frontend and backend, joined in memory, so its tokens are the server's.
"""

from tokenwire.llm._llm import LLM, PromptError
from tokenwire.llm._outputs import (
    ClassificationOutput,
    ClassificationRequestOutput,
    CompletionOutput,
    EmbeddingOutput,
    EmbeddingRequestOutput,
    Logprob,
    RequestOutput,
    ScoringOutput,
    ScoringRequestOutput,
)
from tokenwire.llm._params import (
    GuidedDecodingParams,
    LoRARequest,
    PoolingParams,
    SamplingParams,
    StructuredOutputsParams,
    TextPrompt,
    TokensPrompt,
)

__all__ = [
    "LLM",
    "ClassificationOutput",
    "ClassificationRequestOutput",
    "CompletionOutput",
    "EmbeddingOutput",
    "EmbeddingRequestOutput",
    "GuidedDecodingParams",
    "LoRARequest",
    "Logprob",
    "PoolingParams",
    "PromptError",
    "RequestOutput",
    "SamplingParams",
    "ScoringOutput",
    "ScoringRequestOutput",
    "StructuredOutputsParams",
    "TextPrompt",
    "TokensPrompt",
]
