"""Turns the arguments of `LLM`'s calls into requests. They are read as HTTP bodies are."""

import json
from collections.abc import Mapping, Sequence
from numbers import Integral
from typing import Any, TypeVar

from tokenwire.errors import RequestError
from tokenwire.llm._params import SamplingParams, TextPrompt, TokensPrompt
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai import requests

T = TypeVar("T")

Prompt = str | Sequence[int] | TextPrompt | TokensPrompt
Conversation = Sequence[Mapping[str, Any]]

MODEL_DEFAULTS = (
    "temperature",
    "top_p",
    "top_k",
    "min_p",
    "repetition_penalty",
    "presence_penalty",
    "frequency_penalty",
)
"""With no SamplingParams, these come from the model's generation_config.json."""


def prompt_list(prompts: Any) -> list[Any]:
    """Takes one prompt, or any iterable of them."""
    if isinstance(prompts, str | Mapping):
        return [prompts]
    listed = list(prompts.tolist() if hasattr(prompts, "tolist") else prompts)
    return [listed] if listed and isinstance(listed[0], Integral) else listed


def one_each(given: T | Sequence[T], count: int, name: str) -> list[T]:
    """Takes one value for all prompts, or a list with one for each."""
    if not isinstance(given, list | tuple):
        return [given] * count  # type: ignore[list-item]
    if len(given) != count:
        raise ValueError(f"{name} has {len(given)} entries for {count} prompts: give one, or one for each")
    return list(given)


def prompt_fields(prompt: Any, name: str) -> dict[str, Any]:
    """The prompt under `name`, and the fields that it brings with it."""
    fields = dict(prompt) if isinstance(prompt, Mapping) else {"prompt": prompt}
    text, token_ids = fields.pop("prompt", None), fields.pop("prompt_token_ids", None)
    given = text if token_ids is None else token_ids
    if given is None:
        raise RequestError("a prompt is a string, a list of token ids, or a dict with prompt or prompt_token_ids")
    if fields.pop("multi_modal_data", None):
        raise RequestError("multi_modal_data is not supported: put images in the messages of `chat`")
    return fields | {name: [given]}


def generate_request(fields: Mapping[str, Any], params: SamplingParams | None) -> pb.GenerateRequest:
    """`fields` has a prompt or messages."""
    params = params or SamplingParams(**dict.fromkeys(MODEL_DEFAULTS))
    body = params.as_fields() | {"return_token_ids": True, **fields}
    if "messages" in fields:
        count = body.pop("logprobs")
        body |= {"return_prompt_text": True} | ({} if count is None else {"logprobs": True, "top_logprobs": count})
    completion = (requests.read_chat_completion if "messages" in fields else requests.read_completion)(as_json(body))
    [request] = completion.requests
    request.sampling.clamp_max_tokens = True
    return request


def as_json(body: Mapping[str, Any]) -> bytes:
    def plain(value: Any) -> Any:
        for method in ("tolist", "model_dump"):  # numpy and torch; pydantic
            if hasattr(value, method):
                return getattr(value, method)()
        return dict(value) if isinstance(value, Mapping) else list(value)

    try:
        return json.dumps(body, default=plain).encode()
    except (TypeError, ValueError) as error:
        raise RequestError(f"an argument is not plain data: {error}") from None
