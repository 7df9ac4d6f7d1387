"""What a call of `LLM` takes, under vLLM's names. docs/sampling.md says what each setting means."""

import copy
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field, fields
from typing import Any, NotRequired, Self, TypedDict


class TextPrompt(TypedDict):
    prompt: str
    cache_salt: NotRequired[str]


class TokensPrompt(TypedDict):
    prompt_token_ids: Sequence[int]
    cache_salt: NotRequired[str]


@dataclass(frozen=True)
class LoRARequest:
    """The adapter is read when it is first used, and again if its id or path changes or `load_inplace` is set."""

    lora_name: str
    lora_int_id: int = 1
    lora_path: str = ""
    load_inplace: bool = False


@dataclass
class StructuredOutputsParams:
    """Set exactly one. `json` is a schema, its text, or a pydantic model."""

    json: Any = None
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = None
    json_object: bool | None = None
    others: dict[str, Any] = field(default_factory=dict)

    def __init__(
        self,
        json: Any = None,
        regex: str | None = None,
        choice: list[str] | None = None,
        grammar: str | None = None,
        json_object: bool | None = None,
        **others: Any,
    ) -> None:
        self.json, self.regex, self.choice, self.grammar, self.json_object = json, regex, choice, grammar, json_object
        self.others = others

    def as_fields(self) -> dict[str, Any]:
        schema = self.json.model_json_schema() if hasattr(self.json, "model_json_schema") else self.json
        return _own_fields(self) | {"json": schema}


GuidedDecodingParams = StructuredOutputsParams
"""vLLM's earlier name."""


@dataclass(init=False)
class SamplingParams:
    """Takes keywords. Any that is not a field here is decided as it would be in an HTTP request."""

    n: int = 1
    max_tokens: int | None = 16
    min_tokens: int = 0
    temperature: float | None = 1.0
    top_p: float | None = 1.0
    top_k: int | None = 0
    min_p: float | None = 0.0
    seed: int | None = None
    presence_penalty: float | None = 0.0
    frequency_penalty: float | None = 0.0
    repetition_penalty: float | None = 1.0
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    ignore_eos: bool = False
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True
    detokenize: bool = True
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    structured_outputs: StructuredOutputsParams | None = None
    truncate_prompt_tokens: int | None = None
    others: dict[str, Any] = field(default_factory=dict)

    def __init__(self, **settings: Any) -> None:
        if (guided := settings.pop("guided_decoding", None)) is not None:
            settings["structured_outputs"] = guided
        self.others = dict(settings.pop("others", {}))
        names = {each.name for each in fields(self)}
        for name, value in settings.items():
            if name in names:
                setattr(self, name, value)
            else:
                self.others[name] = value

    def clone(self) -> Self:
        return copy.deepcopy(self)

    def as_fields(self) -> dict[str, Any]:
        """As the fields of an HTTP request."""
        given = _own_fields(self) | {"max_tokens": -1 if self.max_tokens is None else self.max_tokens}
        if isinstance(self.structured_outputs, StructuredOutputsParams):
            given["structured_outputs"] = self.structured_outputs.as_fields()
        del given["detokenize"]
        return given


@dataclass
class PoolingParams:
    _: KW_ONLY
    dimensions: int | None = None
    truncate_prompt_tokens: int | None = None
    use_activation: bool | None = None
    normalize: bool | None = None

    def as_fields(self) -> dict[str, Any]:
        return dict(vars(self))


def _own_fields(params: StructuredOutputsParams | SamplingParams) -> dict[str, Any]:
    return {each.name: getattr(params, each.name) for each in fields(params) if each.name != "others"} | params.others
