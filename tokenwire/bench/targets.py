"""Sends one streaming request to either kind of server, and notes when each piece of output arrives."""

import itertools
import json
import time
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, field
from typing import Any, Protocol
from urllib.parse import urlsplit

import aiohttp

from tokenwire.client import AsyncClient
from tokenwire.client._flags import DEFAULT_SERVER, NO_SERVER_HINT, ConnectionOptions
from tokenwire.client._requests import generate_request
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb

Json = dict[str, Any]

_CONNECTIONS = 8  # so that a frontend's workers all get a share
_ORDINARY_IDS = range(1000, 30_000)  # in any common vocabulary


class RequestFailure(Exception):
    def __init__(self, kind: str, message: str) -> None:
        super().__init__(" ".join(message.split())[:300])
        self.kind = kind


@dataclass
class RequestResult:
    """One request. Times are `time.perf_counter`'s."""

    start: float
    end: float = 0.0
    arrivals: list[float] = field(default_factory=list)
    """Of each piece with output, or of the last piece where there was none."""
    prompt_tokens: int = 0
    output_tokens: int | None = None
    cached_tokens: int | None = None
    failure: RequestFailure | None = None

    def note(self, *, has_output: bool, ends: bool) -> None:
        if has_output or (ends and not self.arrivals):
            self.arrivals.append(time.perf_counter())


class BenchTarget(Protocol):
    about: Json
    """For the report: `api`, `address`, `model`, and whatever else the server tells."""
    ids: Sequence[int]
    """Ordinary tokens of its model."""
    max_model_len: int | None
    """If the server tells."""

    def encode(self, prompt: pb.GenerateRequest, keywords: Json) -> Any:
        """Done ahead of a run, so that it is not timed."""

    async def send(self, encoded: Any, sample: RequestResult) -> None:
        """Raises RequestFailure."""


@asynccontextmanager
async def grpc_target(connection: ConnectionOptions, model: str | None) -> AsyncIterator[BenchTarget]:
    async with AsyncExitStack() as stack:
        clients = [await stack.enter_async_context(connection.connect(AsyncClient)) for _ in range(_CONNECTIONS)]
        try:
            for client in clients:  # connecting is no part of a request's time
                info = await client.model_info(timeout=20)
        except RequestError as error:
            hint = "Give the key with --api-key" if error.code is ErrorCode.UNAUTHENTICATED else NO_SERVER_HINT
            raise SetupError(f"{error}\n{hint}.") from None
        yield _GrpcTarget(clients, info, connection.server or DEFAULT_SERVER, model or info.model)


class _GrpcTarget:
    def __init__(self, clients: list[AsyncClient], info: pb.GetModelInfoResponse, address: str, model: str) -> None:
        details = {key: getattr(info, key) for key in ("dtype", "quantization", "device", "kernels", "version")}
        self.about: Json = {"api": "grpc", "address": address, "model": model, **details}
        fits = info.vocab_size >= _ORDINARY_IDS.stop
        self.ids: Sequence[int] = _ORDINARY_IDS if fits else range(info.vocab_size // 8, info.vocab_size * 7 // 8)
        self.max_model_len: int | None = info.max_model_len
        self._clients = itertools.cycle(clients)

    def encode(self, prompt: pb.GenerateRequest, keywords: Json) -> pb.GenerateRequest:
        return generate_request(prompt, {**keywords, "model": self.about["model"]})

    async def send(self, encoded: pb.GenerateRequest, sample: RequestResult) -> None:
        try:
            async with next(self._clients).stream(encoded) as stream:
                async for chunk in stream:
                    for choice in chunk.choices:
                        has_output = bool(choice.text or choice.reasoning_content or choice.tool_calls)
                        sample.note(has_output=has_output, ends=bool(choice.finish_reason))
                    if chunk.HasField("usage"):
                        sample.prompt_tokens = chunk.usage.prompt_tokens
                        sample.output_tokens = chunk.usage.completion_tokens
                        sample.cached_tokens = chunk.usage.cached_tokens
        except RequestError as error:
            raise RequestFailure(error.code.value, error.message) from None


@asynccontextmanager
async def openai_target(url: str, connection: ConnectionOptions, model: str | None) -> AsyncIterator[BenchTarget]:
    base = _api_base(url)
    secure = base.startswith("https")
    if not secure and (connection.tls or connection.tls_ca_certs or connection.tls_certfile or connection.tls_keyfile):
        raise SetupError("the --tls flags need a --url that starts with https://")
    if connection.api_key and not (connection.api_key.isascii() and connection.api_key.isprintable()):
        raise SetupError("--api-key must be printable ASCII: look for a line break at its end")
    # Some servers drop a connection after a stream, which would count as a failure. A new one is cheap without TLS.
    connector = aiohttp.TCPConnector(limit=0, force_close=not secure, ssl=connection.ssl_context() if secure else True)
    headers = {"Authorization": f"Bearer {connection.api_key}"} if connection.api_key else {}
    timeout = aiohttp.ClientTimeout()  # the load's own applies
    async with aiohttp.ClientSession(
        connector=connector, headers=headers, timeout=timeout, read_bufsize=1 << 22
    ) as http:
        card = {"id": model} if model else await _first_model(http, base)
        context = card.get("max_model_len")
        yield _OpenAITarget(http, base, str(card["id"]), context if isinstance(context, int) else None)


def _api_base(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        sound = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        sound = False
    if not sound or parts.username or parts.query:
        raise SetupError("--url must look like http://HOST:PORT, with no password or query: keys go in --api-key")
    path = parts.path.rstrip("/").removesuffix("/completions").removesuffix("/chat").removesuffix("/v1")
    return f"{parts.scheme}://{parts.netloc}{path}/v1"


async def _first_model(http: aiohttp.ClientSession, base: str) -> Json:
    try:
        async with http.get(f"{base}/models", timeout=aiohttp.ClientTimeout(20), allow_redirects=False) as response:
            await _check_status(response)
            card = json.loads(await response.read())["data"][0]
            return {"id": card["id"], "max_model_len": card.get("max_model_len")}
    except (aiohttp.ClientError, TimeoutError) as error:
        raise SetupError(f"no answer from {base}/models: check --url ({error or 'timed out'})") from None
    except (RequestFailure, ValueError, LookupError, TypeError) as error:
        raise SetupError(
            f"{base}/models names no model: check --url and --api-key, or give --model ({error})"
        ) from None


async def _check_status(response: aiohttp.ClientResponse) -> None:
    if response.status != 200:
        text = (await response.content.read(1 << 16)).decode(errors="replace")
        try:
            text = _error_message(json.loads(text)["error"])
        except (ValueError, LookupError, TypeError):
            text = text or response.reason or ""
        raise RequestFailure(f"http_{response.status}", text)


def _error_message(error: Any) -> str:
    return str(error.get("message", error) if isinstance(error, dict) else error)


class _OpenAITarget:
    ids: Sequence[int] = _ORDINARY_IDS

    def __init__(self, http: aiohttp.ClientSession, base: str, model: str, max_model_len: int | None) -> None:
        self.about: Json = {"api": "openai", "address": base, "model": model}
        self.max_model_len = max_model_len
        self._http = http

    def encode(self, prompt: pb.GenerateRequest, keywords: Json) -> tuple[str, bytes]:
        body = {"model": self.about["model"], "stream": True, "stream_options": {"include_usage": True}, **keywords}
        if prompt.HasField("chat"):
            route, body = "chat/completions", _chat_body(prompt.chat) | body
        else:
            route, body["prompt"] = "completions", prompt.prompt or list(prompt.token_ids.ids)
        return f"{self.about['address']}/{route}", json.dumps(body).encode()

    async def send(self, encoded: tuple[str, bytes], sample: RequestResult) -> None:
        url, body = encoded
        headers = {"Content-Type": "application/json"}
        ended = False
        try:
            async with self._http.post(url, data=body, headers=headers, allow_redirects=False) as response:
                await _check_status(response)
                async for line in response.content:
                    if line.startswith(b"data:") and (data := line[5:].strip()) not in (b"", b"[DONE]"):
                        ended |= _read_event(json.loads(data), sample)
        except aiohttp.ClientError as error:
            raise RequestFailure("connection", str(error) or type(error).__name__) from None
        except (ValueError, TypeError, AttributeError, aiohttp.http.HttpProcessingError) as error:
            raise RequestFailure("bad_stream", f"an event is not in OpenAI's form: {error}") from None
        if not ended:
            raise RequestFailure("bad_stream", "the stream ended with no finish_reason")


def _read_event(event: Json, sample: RequestResult) -> bool:
    """Whether it ends the reply."""
    if event.get("error"):
        raise RequestFailure("stream_error", _error_message(event["error"]))
    if usage := event.get("usage"):
        sample.prompt_tokens = int(usage.get("prompt_tokens") or 0)
        sample.output_tokens = int(usage.get("completion_tokens") or 0)
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
        sample.cached_tokens = None if cached is None else int(cached)
    ends = False
    for choice in event.get("choices") or ():
        delta = choice.get("delta") or {}
        outputs = (choice.get("text"), *map(delta.get, ("content", "reasoning_content", "reasoning", "tool_calls")))
        ends = bool(choice.get("finish_reason"))
        sample.note(has_output=any(outputs), ends=ends)
    return ends


def _chat_body(chat: pb.Chat) -> Json:
    body: Json = {"messages": [_message(message) for message in chat.messages]}
    if chat.tools:
        body["tools"] = [json.loads(tool) for tool in chat.tools]
    if chat.tool_choice.name:
        body["tool_choice"] = {"type": "function", "function": {"name": chat.tool_choice.name}}
    elif chat.tool_choice.mode:
        body["tool_choice"] = pb.ToolMode.Name(chat.tool_choice.mode).removeprefix("TOOL_MODE_").lower()
    for described, value in chat.ListFields():
        if isinstance(value, bool):
            body[described.name] = value
    if chat.chat_template_kwargs:
        body["chat_template_kwargs"] = json.loads(chat.chat_template_kwargs)
    return body


def _message(message: pb.Message) -> Json:
    result: Json = {described.name: value for described, value in message.ListFields() if isinstance(value, str)}
    if message.content_parts:
        result["content"] = [{"type": "text", "text": part.text} for part in message.content_parts]
    if message.tool_calls:
        result["tool_calls"] = [
            {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}
            for call in message.tool_calls
        ]
    return result
