"""What `LLM` returns, with vLLM's attributes. Each result also has the `digest` of the weights that made it."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Generic, TypeVar

from tokenwire.llm._params import LoRARequest
from tokenwire.v1 import inference_pb2 as pb

T = TypeVar("T")


@dataclass
class Logprob:
    logprob: float
    rank: int | None = None
    """From 1. None for a token that is not among the likeliest ones that were asked for."""
    decoded_token: str | None = None


@dataclass
class CompletionOutput:
    index: int
    text: str
    token_ids: list[int]
    cumulative_logprob: float | None
    logprobs: list[dict[int, Logprob]] | None
    """For each position: its own token, and then the likeliest ones."""
    finish_reason: str
    stop_reason: int | str | None
    seed: int
    """A request with this seed and n = 1 gives this output again."""

    def finished(self) -> bool:
        return True


@dataclass
class RequestOutput:
    request_id: str
    prompt: str | None
    prompt_token_ids: list[int]
    prompt_logprobs: list[dict[int, Logprob] | None] | None
    outputs: list[CompletionOutput]
    lora_request: LoRARequest | None
    num_cached_tokens: int
    digest: str
    finished: bool = True
    metrics: None = None


@dataclass
class PoolingRequestOutput(Generic[T]):
    request_id: str
    outputs: T
    prompt_token_ids: list[int]
    digest: str
    finished: bool = True


@dataclass
class EmbeddingOutput:
    embedding: list[float]

    @property
    def hidden_size(self) -> int:
        return len(self.embedding)


@dataclass
class ScoringOutput:
    score: float


@dataclass
class ClassificationOutput:
    probs: list[float]

    @property
    def num_classes(self) -> int:
        return len(self.probs)


class EmbeddingRequestOutput(PoolingRequestOutput[EmbeddingOutput]):
    pass


class ScoringRequestOutput(PoolingRequestOutput[ScoringOutput]):
    pass


class ClassificationRequestOutput(PoolingRequestOutput[ClassificationOutput]):
    pass


def completion_output(choice: pb.Choice, sampling: pb.Sampling, *, detokenize: bool) -> CompletionOutput:
    has_logprobs = sampling.HasField("logprobs") or bool(sampling.logprob_token_ids)
    # As in vLLM, an EOS token is no stop reason.
    is_asked_stop = choice.HasField("stop_token_id") and choice.stop_token_id in sampling.stop_token_ids
    return CompletionOutput(
        index=choice.index,
        text=choice.text if detokenize else "",
        token_ids=list(choice.token_ids),
        cumulative_logprob=sum(entry.token.logprob for entry in choice.logprobs) if has_logprobs else None,
        logprobs=logprobs_by_position(choice.logprobs, ranked=not sampling.logprob_token_ids) if has_logprobs else None,
        finish_reason="length" if choice.finish_reason == pb.FINISH_REASON_LENGTH else "stop",
        stop_reason=choice.stop_token_id if is_asked_stop else choice.stop_string or None,
        seed=choice.seed,
    )


def logprobs_by_position(entries: Iterable[pb.TokenLogprobs], *, ranked: bool = True) -> list[dict[int, Logprob]]:
    return [
        {entry.token.token_id: Logprob(entry.token.logprob, None, entry.token.text)}
        | {
            top.token_id: Logprob(top.logprob, rank if ranked else None, top.text)
            for rank, top in enumerate(entry.top, 1)
        }
        for entry in entries
    ]
