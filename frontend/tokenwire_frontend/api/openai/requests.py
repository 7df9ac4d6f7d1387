"""OpenAI request bodies, translated to `tokenwire.v1`. These are pure functions, which batch files use too."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import msgspec

from tokenwire._common.json_reader import JsonReader, TokenIds, refuse
from tokenwire.errors import RequestError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_frontend.api.openai import bodies
from tokenwire_frontend.api.openai.chat import to_chat, uses_functions
from tokenwire_frontend.api.openai.sampling import as_int32, to_sampling
from tokenwire_frontend.prompt.limits import MAX_PROMPTS

Body = bytes | Mapping[str, Any]

_MAX_COPIED_BYTES = 16 << 20
_COMPLETION_TOKENS = 16  # OpenAI's default for /v1/completions; a chat has none


@dataclass(frozen=True)
class CompletionRequest:
    """A request to /v1/completions, /v1/chat/completions or its /batch."""

    requests: list[pb.GenerateRequest]
    """One for each prompt or conversation."""
    body: bodies.GenerationFields
    """Has the fields that only shape the reply's JSON."""
    names: Mapping[str, str]
    """For `named_as_sent`."""
    uses_functions: bool = False
    is_chat_batch: bool = False

    @property
    def stream(self) -> bool:
        return self.body.stream

    @property
    def is_chat(self) -> bool:
        return self.requests[0].HasField("chat")


@dataclass(frozen=True)
class EmbeddingsRequest:
    request: pb.EmbedRequest
    body: bodies.EmbeddingsBody


def read_chat_completion(body: Body, reader: JsonReader | None = None) -> CompletionRequest:
    reader = reader or JsonReader()
    chat, fields = reader.read_both(reader.parse(body), bodies.ChatFields, bodies.ChatCompletionBody)
    return chat_completion(reader, chat, fields)


def chat_completion(
    reader: JsonReader, chat: bodies.ChatFields, fields: bodies.ChatCompletionBody
) -> CompletionRequest:
    names: dict[str, str] = {}
    sampling = to_sampling(reader, fields, names)
    if isinstance(chat.reasoning, bodies.ReasoningOptions) and chat.reasoning.exclude:
        sampling.include_reasoning = False
    request = pb.GenerateRequest(chat=to_chat(reader, chat), sampling=sampling, **prompt_settings(fields))
    set_transfer_params(request, fields, reader, names)
    request.notes.extend(reader.notes)
    return CompletionRequest([request], fields, names, uses_functions(chat))


def read_completion(body: Body, reader: JsonReader | None = None) -> CompletionRequest:
    """`reader` may bring notes from an API that translates to this one."""
    reader = reader or JsonReader()
    fields = reader.read(reader.parse(body), bodies.CompletionBody)
    names: dict[str, str] = {}
    prompts = _inputs(fields.prompt, "prompt")
    shared = pb.GenerateRequest(sampling=to_sampling(reader, fields, names), **prompt_settings(fields))
    if not shared.sampling.HasField("max_tokens"):
        shared.sampling.max_tokens = max(_COMPLETION_TOKENS, shared.sampling.min_tokens)
    if fields.echo and fields.truncate_prompt_tokens is not None:
        shared.sampling.return_prompt_text = True  # `text_offset` needs the text that was kept
    set_transfer_params(shared, fields, reader, names)
    check_copies(shared, len(prompts), "prompt")
    requests = [
        pb.GenerateRequest(prompt=prompt) if isinstance(prompt, str) else pb.GenerateRequest(token_ids=prompt)
        for prompt in prompts
    ]
    for request in requests:
        request.MergeFrom(shared)
    requests[0].notes.extend(reader.notes)
    return CompletionRequest(requests, fields, names)


def set_transfer_params(
    request: pb.GenerateRequest, fields: bodies.GenerationFields, reader: JsonReader, names: dict[str, str]
) -> None:
    if not (given := fields.kv_transfer_params):
        return
    params = request.kv_transfer_params
    params.do_remote_decode, params.do_remote_prefill = given.do_remote_decode, given.do_remote_prefill
    params.remote_host, params.remote_port = given.remote_host, given.remote_port
    if request.HasField("chat"):
        request.chat.prompt_token_ids.extend(given.prompt_token_ids)
        names["prompt_token_ids"] = "kv_transfer_params.prompt_token_ids"
    elif given.prompt_token_ids:
        reader.leave_out("kv_transfer_params.prompt_token_ids", "a completion's tokens are those of its prompt")


def check_copies(shared: pb.GenerateRequest, count: int, field: str) -> None:
    """Each prompt gets a copy of the settings, so a small body could otherwise ask for gigabytes."""
    if (count - 1) * shared.ByteSize() > _MAX_COPIED_BYTES:
        refuse(field, f"has too many entries ({count}) for settings this large; send fewer at a time")


def read_chat_or_completion(body: Body) -> CompletionRequest:
    reader = JsonReader()
    value = reader.parse_object(body)
    return (read_chat_completion if _has_messages(value) else read_completion)(value, reader)


def read_render(body: Body) -> CompletionRequest:
    completion = read_chat_or_completion(body)
    if len(completion.requests) > 1:
        refuse("prompt", "must be a single prompt here; /v1/completions/render takes several")
    return completion


def read_embeddings(body: Body) -> EmbeddingsRequest:
    reader = JsonReader()
    fields = reader.read(reader.parse(body), bodies.EmbeddingsBody)
    request = pb.EmbedRequest(
        inputs=embed_inputs(fields.input),
        dimensions=fields.dimensions,
        prompt_name=fields.prompt_name,
        normalize=fields.normalize,
        notes=reader.notes,
        **prompt_settings(fields),
    )
    return EmbeddingsRequest(request, fields)


def embed_inputs(given: str | list[Any]) -> list[pb.EmbedInput]:
    inputs = _inputs(given, "input")
    return [pb.EmbedInput(text=each) if isinstance(each, str) else pb.EmbedInput(token_ids=each) for each in inputs]


def read_tokenize(body: Body) -> pb.TokenizeRequest:
    reader = JsonReader()
    value = reader.parse_object(body)
    if _has_messages(value):
        chat, fields = reader.read_both(value, bodies.ChatFields, bodies.TokenizeBody)
        request = pb.TokenizeRequest(chat=to_chat(reader, chat))
    else:
        fields = reader.read(value, bodies.TokenizeBody)
        request = pb.TokenizeRequest(prompt=fields.prompt or "")
    if fields.add_special_tokens is not None:
        request.add_special_tokens = fields.add_special_tokens
    request.model, request.return_token_strs = fields.model, fields.return_token_strs
    request.notes.extend(reader.notes)
    return request


def read_detokenize(body: Body) -> pb.DetokenizeRequest:
    reader = JsonReader()
    fields = reader.read(reader.parse(body), bodies.DetokenizeBody)
    return pb.DetokenizeRequest(
        model=fields.model, token_ids=fields.tokens, skip_special_tokens=fields.skip_special_tokens, notes=reader.notes
    )


def read_chat(body: Body, reader: JsonReader | None = None) -> pb.Chat:
    """The conversation in a body, whatever else the body holds."""
    reader = reader or JsonReader()
    names = {*bodies.ChatFields.__struct_fields__, *bodies.ChatFields.other_fields}
    fields = {key: value for key, value in reader.parse_object(body).items() if key in names}
    return to_chat(reader, reader.read(fields, bodies.ChatFields))


def as_sent(error: RequestError, names: Mapping[str, str]) -> RequestError:
    """The service's errors name protobuf fields. This renames those for which the request used another name."""
    for inner, outer in names.items():
        if found := re.match(rf"{inner}(\.\w+)?\b", error.field):
            message, count = re.subn(rf"\b{inner}(\.\w+)?\b", outer, error.message, count=1)
            message = message if count else f"{outer}: {message}"
            return RequestError(message, field=outer + error.field[found.end() :], code=error.code)
    return error


def notes_as_sent(response: pb.RenderResponse, names: Mapping[str, str]) -> pb.RenderResponse:
    """Renames the fields of its notes in place, as `as_sent` does an error's."""
    for note in response.notes:
        renamed = as_sent(RequestError(note.message, field=note.field), names)
        note.field, note.message = renamed.field, renamed.message
    return response


@contextmanager
def named_as_sent(names: Mapping[str, str]) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise as_sent(error, names) from None


def _has_messages(body: Mapping[str, Any]) -> bool:
    has_messages = body.get("messages") is not None
    if has_messages == (body.get("prompt", body.get("content")) is not None):
        refuse("prompt", "or messages must be given, but not both")
    return has_messages


def prompt_settings(fields: bodies.PromptFields) -> dict[str, Any]:
    """The fields that GenerateRequest and EmbedRequest share."""
    names = ("model", "priority", "cache_salt", "add_special_tokens", "truncation_side")
    limit = as_int32(fields.truncate_prompt_tokens)
    user = str(fields.user or fields.safety_identifier or "")
    return {name: getattr(fields, name) for name in names} | {"truncate_prompt_tokens": limit, "user": user}


def _inputs(given: str | list[Any], field: str) -> list[str | pb.TokenIds]:
    if isinstance(given, str):
        return [given]
    if not given:
        refuse(field, "is an empty list; give at least one input")
    try:
        if not isinstance(given[0], str | list):
            return [pb.TokenIds(ids=msgspec.convert(given, TokenIds))]
        if len(given) > MAX_PROMPTS:
            refuse(field, f"has {len(given)} entries; send at most {MAX_PROMPTS} at a time")
        entries = msgspec.convert(given, list[str | TokenIds])
    except msgspec.ValidationError as error:
        item = str(error).rpartition("`$")[2].rstrip("`")
        refuse(field, f"must be {bodies.INPUTS}; {field}{item} does not fit")
    return [each if isinstance(each, str) else pb.TokenIds(ids=each) for each in entries]
