"""The connection and sampling flags of `chat`, `batch` and `bench`."""

import dataclasses
import json
import ssl
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeVar

import grpc

from tokenwire._common.flags import flag
from tokenwire.client import AsyncClient, Client
from tokenwire.client._requests import generate_request
from tokenwire.errors import RequestError, SetupError

AnyClient = TypeVar("AnyClient", Client, AsyncClient)

DEFAULT_SERVER = "127.0.0.1:50051"
NO_SERVER_HINT = "Start one with `tokenwire serve MODEL`, or give its gRPC address with --server HOST:PORT"


@dataclass(frozen=True)
class ConnectionOptions:
    server: str | None = flag(None, "The gRPC address of a running server", metavar="HOST:PORT")
    api_key: str | None = flag(None, "The server's API key", metavar="KEY", secret=True)
    tls: bool = flag(False, "Connect with TLS; any other --tls flag implies it")
    tls_ca_certs: str | None = flag(None, "The authority that signs the server's certificate", metavar="FILE")
    tls_certfile: str | None = flag(None, "A client certificate, for a server that demands one", metavar="FILE")
    tls_keyfile: str | None = flag(None, "The key of --tls-certfile", metavar="FILE")

    def connect(self, kind: type[AnyClient]) -> AnyClient:
        try:
            return kind(self.server or DEFAULT_SERVER, api_key=self.api_key, tls=self._credentials())
        except ValueError as error:
            raise SetupError(str(error)) from None

    def ssl_context(self) -> ssl.SSLContext:
        """The same CAs and client certificate, for HTTPS."""
        if self.tls_keyfile and not self.tls_certfile:
            raise SetupError("--tls-keyfile needs --tls-certfile")
        try:
            context = ssl.create_default_context(cafile=self.tls_ca_certs)
            if self.tls_certfile:
                context.load_cert_chain(self.tls_certfile, self.tls_keyfile, password="")
        except OSError as error:
            files = ", ".join(filter(None, (self.tls_ca_certs, self.tls_certfile, self.tls_keyfile)))
            raise SetupError(f"cannot load the TLS files {files}, which must be PEM: {error}") from None
        return context

    def _credentials(self) -> bool | grpc.ChannelCredentials:
        paths = (self.tls_ca_certs, self.tls_keyfile or self.tls_certfile, self.tls_certfile)
        if not any(paths):
            return self.tls
        self.ssl_context()  # gRPC would report a bad file only as a failed connection
        return grpc.ssl_channel_credentials(*(Path(path).read_bytes() if path else None for path in paths))


@dataclass(frozen=True)
class SamplingOptions:
    """Each flag has the name of a request field. An unset one takes the model's default."""

    max_tokens: int | None = flag(None, "The most tokens in a reply; by default until EOS or a full context", low=1)
    min_tokens: int | None = flag(None, "The fewest tokens in a reply", low=0)
    temperature: float | None = flag(None, "0 takes the likeliest token", low=0)
    top_p: float | None = flag(None, "Keep the likeliest tokens whose probabilities add up to this", low=0, high=1)
    top_k: int | None = flag(None, "Keep this many of the likeliest tokens", low=-1)
    min_p: float | None = flag(None, "Drop tokens less likely than this share of the likeliest", low=0, high=1)
    repetition_penalty: float | None = flag(None, "Above 1, discourage tokens that have been used", low=0)
    presence_penalty: float | None = flag(None, "Subtract this from each token in the reply so far", low=-2, high=2)
    frequency_penalty: float | None = flag(None, "The same, for each time that it is there", low=-2, high=2)
    stop: tuple[str, ...] = flag((), "Strings that end a reply", metavar="TEXT")
    stop_token_ids: tuple[str, ...] = flag((), "Tokens that end a reply, beside EOS", metavar="ID")
    bad_words: tuple[str, ...] = flag((), "Words that a reply may not contain", metavar="WORD")
    ignore_eos: bool | None = flag(None, "Go on past EOS")
    include_stop_str_in_output: bool | None = flag(None, "Keep the matched stop in the text")
    skip_special_tokens: bool | None = flag(None, "Leave special tokens out of the text, which is the default")
    logit_bias: str | None = flag(None, 'Numbers to add to logits, by token id: {"7042": 5}', metavar="JSON")
    structured_outputs: str | None = flag(None, 'A form for the answer: {"choice": ["yes", "no"]}', metavar="JSON")
    logits_processor_args: str | None = flag(None, 'Turn on loaded processors: {"ClassName": {}}', metavar="JSON")
    chat_template_kwargs: str | None = flag(None, 'Template variables: {"enable_thinking": false}', metavar="JSON")

    def keywords(self) -> dict[str, Any]:
        """The flags that were given, as keywords for the client."""
        keywords = {}
        for name, value in dataclasses.asdict(self).items():
            if value is None or value == ():
                continue
            key = "logits_processors" if name == "logits_processor_args" else name  # serve has --logits-processors
            try:
                keywords[key] = _parse(key, value)
                generate_request([{"role": "user"}], {key: keywords[key]})
            except (ValueError, RequestError) as error:
                reason = str(error).removeprefix(f"{key}: ")
                raise SetupError(f"--{name.replace('_', '-')} cannot be {value!r}: {reason}") from None
        return keywords


def _parse(name: str, value: Any) -> Any:
    if name == "stop_token_ids":
        return [int(each) for each in value]
    if name not in ("logit_bias", "structured_outputs", "logits_processors", "chat_template_kwargs"):
        return list(value) if isinstance(value, tuple) else value
    parsed = json.loads(value)
    if not isinstance(parsed, dict):
        raise ValueError("expected a JSON object")
    return {int(token): bias for token, bias in parsed.items()} if name == "logit_bias" else parsed
