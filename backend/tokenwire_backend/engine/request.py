"""What goes into the engine and what comes out, as plain data. engine.proto documents the fields."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

from tokenwire.errors import RequestError
from tokenwire_backend.engine.prompt_images import EncodedImage

Task = Literal["generate", "pool"]
FinishReason = Literal["stop", "length"]


class Constraint(NamedTuple):
    kind: Literal["json_schema", "regex", "grammar", "literal"]
    text: str


class ReasoningMarker(NamedTuple):
    text: str
    token_id: int | None = None


class ReasoningBlock(NamedTuple):
    open: ReasoningMarker
    close: ReasoningMarker
    opened: bool


@dataclass(frozen=True)
class Grammar:
    any_of: tuple[Constraint, ...]
    reasoning: ReasoningBlock | None = None
    field: str = "structured_outputs"
    frame: str = ""
    """In place of `reasoning`: a Lark grammar for the whole output, whose rule `answer` stands for `any_of`."""


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    min_p: float = 0.0
    seed: int = 0
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    repetition_penalty: float = 1.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    bad_words: tuple[tuple[int, ...], ...] = ()
    allowed_token_ids: tuple[int, ...] = ()
    grammar: Grammar | None = None
    logits_processors: Mapping[str, str] = field(default_factory=dict)
    logprobs: int | None = None
    logprob_token_ids: tuple[int, ...] = ()
    prompt_logprobs: int | None = None


class Tenant(NamedTuple):
    """Who a request is served for. Both parts are opaque."""

    key: str = ""
    user: str = ""


@dataclass(frozen=True)
class EngineRequest:
    id: int
    prompt: list[int]
    params: SamplingParams = SamplingParams(max_tokens=0)
    output: list[int] = field(default_factory=list)  # what another backend generated before this one took over
    task: Task = "generate"
    adapter: str = ""
    adapter_digest: str = ""
    cache_salt: str = ""
    priority: int = 0
    tenant: Tenant = Tenant()
    lost_backend: bool = False
    is_bulk: bool = False
    images: tuple[EncodedImage, ...] = ()
    second_segment: int = 0
    instruction_tokens: int = 0


class Logprobs(NamedTuple):
    logprob: float
    top_token_ids: list[int]
    top_logprobs: list[float]


@dataclass(slots=True)
class EngineOutput:
    """What a request has produced since its last output. An output with `finish` or `error` is the final one."""

    id: int
    token_ids: list[int]
    logprobs: list[Logprobs] | None = None
    prompt_logprobs: list[Logprobs] | None = None
    embedding: list[float] | None = None
    finish: FinishReason | None = None
    error: RequestError | None = None
    cached_tokens: int | None = None  # in the first output
    queue_seconds: float = 0.0  # in the first output
