"""Builds API messages from plain Python values. A value of the wrong type is a RequestError that names the field.

Only types are checked here. The server checks ranges and combinations, so those rules exist once.
"""

import copy
import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias, TypedDict, TypeVar

from google.protobuf.message import Message

from tokenwire._common.json_reader import JsonReader
from tokenwire._common.messages import read_message, read_tool_choice
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb

Json: TypeAlias = Mapping[str, Any]
Messages: TypeAlias = Sequence[Json | pb.Message]
Prompt: TypeAlias = str | Sequence[int] | Messages | pb.GenerateRequest
Texts: TypeAlias = str | Sequence[str]
Inputs: TypeAlias = str | Sequence[str | Sequence[int]]

R = TypeVar("R", bound=Message)


class ChatOptions(TypedDict, total=False):
    """The fields of `tokenwire.v1.Chat`, and the model. None means unset."""

    model: str | None
    tools: Sequence[Json] | None
    tool_choice: str | Json | None
    parallel_tool_calls: bool | None
    add_generation_prompt: bool | None
    continue_final_message: bool | None
    chat_template_kwargs: Json | None
    prompt_token_ids: Sequence[int] | None


class Options(ChatOptions, total=False):
    """The fields of `tokenwire.v1.GenerateRequest`, `Chat` and `Sampling`, side by side. None means unset."""

    priority: int | None
    cache_salt: str | None
    user: str | None
    add_special_tokens: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    kv_transfer_params: Json | pb.KvTransferParams | None
    max_tokens: int | None
    clamp_max_tokens: bool | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    n: int | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool | None
    include_stop_str_in_output: bool | None
    skip_special_tokens: bool | None
    logit_bias: Mapping[int, float] | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    allowed_token_ids: Sequence[int] | None
    bad_words: str | Sequence[str] | None
    structured_outputs: Json | None
    logits_processors: Mapping[str, Json] | None
    logprobs: int | None
    logprob_token_ids: Sequence[int] | None
    prompt_logprobs: int | None
    echo: bool | None
    return_token_ids: bool | None
    include_reasoning: bool | None
    continuous_usage_stats: bool | None
    return_prompt_text: bool | None
    use_beam_search: bool | None
    length_penalty: float | None


class _ClassifierOptions(TypedDict, total=False):
    model: str | None
    priority: int | None
    cache_salt: str | None
    user: str | None
    use_activation: bool | None
    truncate_prompt_tokens: int | None
    truncation_side: str | None
    return_token_ids: bool | None


class ScoreOptions(_ClassifierOptions, total=False):
    """The fields of `tokenwire.v1.ScoreRequest`. None means unset."""

    max_tokens_per_doc: int | None


class ClassifyOptions(_ClassifierOptions, total=False):
    """The fields of `tokenwire.v1.ClassifyRequest`. None means unset."""

    add_special_tokens: bool | None


_REQUEST_OPTIONS = Options.__optional_keys__.intersection(pb.GenerateRequest.DESCRIPTOR.fields_by_name)


def generate_request(prompt: Prompt, options: Json) -> pb.GenerateRequest:
    request, reader = pb.GenerateRequest(), JsonReader()
    with _field("prompt"):
        if isinstance(prompt, pb.GenerateRequest):
            request.CopyFrom(prompt)
        elif isinstance(prompt, str):
            request.prompt = reader.parse([prompt], "prompt")[0]
        elif isinstance(prompt, bytes | Mapping):
            raise TypeError("expected a string, a list of messages or a list of token ids")
        elif len(prompt) and isinstance(prompt[0], Mapping | pb.Message):
            request.chat.messages.extend(_messages(reader, prompt))
        else:
            request.token_ids.CopyFrom(_token_ids(prompt))
    for name, value in options.items():
        if name not in Options.__optional_keys__:
            raise TypeError(f"unexpected keyword argument {name!r}")
        if value is not None:
            with _field(name):
                _set_option(reader, request, name, value)
    request.notes.extend(reader.notes)
    return request


def tokenize_request(prompt: str | Messages, add_special_tokens: bool | None, options: Json) -> pb.TokenizeRequest:
    if extra := options.keys() - ChatOptions.__optional_keys__:
        raise TypeError(f"unexpected keyword argument {min(extra)!r}")
    whole = generate_request(prompt, options)
    if whole.HasField("token_ids"):
        raise RequestError("prompt: expected a string or a list of messages", field="prompt")
    given: dict[str, Any] = {"chat": whole.chat} if whole.HasField("chat") else {"prompt": whole.prompt}
    return pb.TokenizeRequest(model=whole.model, add_special_tokens=add_special_tokens, notes=whole.notes, **given)


def detokenize_request(token_ids: Sequence[int], skip_special_tokens: bool) -> pb.DetokenizeRequest:
    with _field("token_ids"):
        return pb.DetokenizeRequest(token_ids=token_ids, skip_special_tokens=skip_special_tokens)


def embed_request(inputs: Inputs | pb.EmbedRequest, **fields: Any) -> pb.EmbedRequest:
    if isinstance(inputs, pb.EmbedRequest):
        return _with_fields(copy.copy(inputs), fields)
    return _with_fields(pb.EmbedRequest(inputs=_embed_inputs(inputs)), fields)


def classify_request(inputs: Inputs | pb.ClassifyRequest, options: Json) -> pb.ClassifyRequest:
    if isinstance(inputs, pb.ClassifyRequest):
        return _with_fields(copy.copy(inputs), options)
    return _with_fields(pb.ClassifyRequest(inputs=_embed_inputs(inputs)), options)


def score_request(queries: Texts | pb.ScoreRequest, documents: Texts, options: Json) -> pb.ScoreRequest:
    if isinstance(queries, pb.ScoreRequest):
        return _with_fields(copy.copy(queries), options)
    texts = {
        name: [each] if isinstance(each, str) else each
        for name, each in (("queries", queries), ("documents", documents))
    }
    return _with_fields(pb.ScoreRequest(), {**texts, **options})


def _with_fields(request: R, fields: Json) -> R:
    for name, value in fields.items():
        if name not in request.DESCRIPTOR.fields_by_name:
            raise TypeError(f"unexpected keyword argument {name!r}")
        with _field(name):
            request.MergeFrom(type(request)(**{name: value}))
    return request


def _embed_inputs(inputs: Inputs) -> list[pb.EmbedInput]:
    with _field("inputs"):
        listed = [inputs] if isinstance(inputs, str) else inputs
        return [
            pb.EmbedInput(text=each) if isinstance(each, str) else pb.EmbedInput(token_ids=_token_ids(each))
            for each in listed
        ]


def message_dict(choice: pb.Choice) -> dict[str, Any]:
    """Converts a choice to an OpenAI-style assistant message."""
    turn: dict[str, Any] = {"role": "assistant", "content": choice.text}
    if choice.reasoning_content:
        turn["reasoning_content"] = choice.reasoning_content
    if choice.tool_calls:
        turn["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in choice.tool_calls
        ]
    return turn


def _set_option(reader: JsonReader, request: pb.GenerateRequest, name: str, value: Any) -> None:
    if name == "kv_transfer_params":
        request.kv_transfer_params.CopyFrom(pb.GenerateRequest(kv_transfer_params=value).kv_transfer_params)
    elif name in _REQUEST_OPTIONS:
        setattr(request, name, value)
    elif name not in ChatOptions.__optional_keys__:
        request.sampling.ClearField(name)  # type: ignore[arg-type]
        request.sampling.MergeFrom(pb.Sampling(**{name: _sampling_value(name, value)}))
    elif request.HasField("chat"):
        request.chat.ClearField(name)  # type: ignore[arg-type]
        request.chat.MergeFrom(pb.Chat(**{name: _chat_value(reader, name, value)}))
    else:
        raise ValueError("needs a list of messages as the prompt")


def _sampling_value(name: str, value: Any) -> Any:
    if name in ("stop", "bad_words") and isinstance(value, str):
        return [value]
    if name == "logits_processors":
        return {processor: _json_text(arguments) for processor, arguments in _object(value).items()}
    if name == "structured_outputs":
        if isinstance(_object(value).get("choice"), str):
            raise TypeError("choice must be a list of strings")
        return {kind: _json_text(form) if kind == "json" else form for kind, form in value.items()}
    return value


def _chat_value(reader: JsonReader, name: str, value: Any) -> Any:
    if name == "tools":
        return [_json_text(tool) for tool in _list(value)]
    if name == "chat_template_kwargs":
        return _json_text(value)
    if name == "tool_choice":
        return read_tool_choice(reader, reader.parse([value], name)[0])
    return value


def _messages(reader: JsonReader, given: Sequence[Any]) -> Iterator[pb.Message]:
    for at, each in enumerate(given):
        field = f"messages[{at}]"
        yield each if isinstance(each, pb.Message) else read_message(reader, reader.parse([each], field)[0], field)


def _token_ids(ids: Any) -> pb.TokenIds:
    try:
        return pb.TokenIds(ids=ids)
    except TypeError:
        raise TypeError("expected token ids, which are whole numbers") from None


def _json_text(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, allow_nan=False)


def _list(value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError(f"expected a list, not {type(value).__name__}")
    return value


def _object(value: Any) -> Json:
    if not isinstance(value, Mapping):
        raise TypeError(f"expected an object, not {type(value).__name__}")
    return value


@contextmanager
def _field(name: str) -> Iterator[None]:
    """Turns a conversion error inside the block into a RequestError for the field `name`."""
    try:
        yield
    except KeyError as error:
        raise RequestError(f"{name}: has no {error}", field=name) from None
    except UnicodeError:
        raise RequestError(f"{name}: is not valid Unicode (it has a lone surrogate)", field=name) from None
    except (TypeError, ValueError, OverflowError) as error:
        raise RequestError(f"{name}: {error}", field=name) from None
