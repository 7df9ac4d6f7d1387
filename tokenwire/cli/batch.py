"""`tokenwire batch`. The work is in tokenwire.batch, which may not import the frontend: this module passes it in."""

import argparse
import contextlib
import dataclasses
import functools
import signal
import sys
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Any, cast

from tokenwire._common import checkpoint
from tokenwire._common.flags import add_flags, read_flags
from tokenwire._common.notes import Notes
from tokenwire._common.terminal import printable
from tokenwire.batch.dataset import open_dataset
from tokenwire.batch.job import BatchModel, RemoteModel, run_job
from tokenwire.batch.options import BatchOptions
from tokenwire.batch.rows import (
    CHAT_URL,
    EMBEDDINGS_URL,
    RESPONSES_URL,
    RETRIEVAL_URLS,
    RowRequest,
    RowResponse,
    Translation,
)
from tokenwire.batch.summary import say
from tokenwire.cli import serve
from tokenwire.cli.model_arguments import MODEL_ARGUMENTS, chosen_model
from tokenwire.client._flags import ConnectionOptions, SamplingOptions
from tokenwire.errors import RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb
from tokenwire_backend.options import BackendOptions
from tokenwire_backend.weights.served_files import read_served_files
from tokenwire_frontend.api.openai import completions, replies, requests
from tokenwire_frontend.api.responses.replies import ResponseWriter
from tokenwire_frontend.api.responses.requests import ResponsesRequest, read_responses
from tokenwire_frontend.api.retrieval.calls import READERS, RetrievalCall
from tokenwire_frontend.options import FrontendOptions

if TYPE_CHECKING:
    from tokenwire_frontend.core.served_model import ServedModel

_LISTENING_FLAGS = (
    *("host", "port", "grpc_port", "root_path", "api_key", "allowed_origins"),
    *("ssl_certfile", "ssl_keyfile", "ssl_ca_certs", "ssl_cert_reqs", "enable_ssl_refresh"),
)
_TLS_FLAGS = ("tls", "tls_ca_certs", "tls_certfile", "tls_keyfile")
# Flags that change replies and that the model's digest does not cover. A resumed run must keep them.
_REPLY_SETTINGS = (
    *("tool_call_parser", "reasoning_parser", "allow_control_tokens"),
    *("default_chat_template_kwargs", "generation_config", "override_generation_config"),
)


def configure(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s INPUT --output FILE (--model MODEL | --server HOST:PORT) [flags]"
    parser.add_argument(
        "input", nargs="?", metavar="INPUT", help="JSON, JSON Lines, CSV, TSV or Parquet; a folder; or -"
    )
    parser.add_argument("-i", "--input-file", metavar="INPUT", help="The same, as `vllm run-batch` takes it")
    add_flags(parser, BatchOptions)
    parser.add_argument("-o", dest="output", metavar="FILE", help="The same as --output")
    for title, options in (("sampling", SamplingOptions), ("with --server", ConnectionOptions)):
        add_flags(cast(argparse.ArgumentParser, parser.add_argument_group(title)), options)
    own = len(parser._actions)
    serve.configure(cast(argparse.ArgumentParser, parser.add_argument_group("with --model, the flags of `serve`")))
    parser.set_defaults(serve_flags=[action.dest for action in parser._actions[own:]])


def run(args: argparse.Namespace) -> int:
    options = read_flags(args, BatchOptions)
    if bool(args.input) == bool(args.input_file):
        raise SetupError("give one INPUT, alone or after -i")
    if not options.output and not options.dry_run:
        raise SetupError("give --output FILE, or --dry-run to check the data only")
    own = {name: getattr(options, name) for name in ("seed", "n", "logprobs", "return_token_ids", "priority")}
    keywords = {name: value for name, value in {**own, "model": options.request_model}.items() if value is not None}
    keywords |= read_flags(args, SamplingOptions).keywords()
    model = _choose_model(args, options)
    # SIGTERM raises SystemExit, so that the private server stops and the progress so far is reported.
    handler = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    try:
        with open_dataset(args.input or args.input_file, options.prompt_column) as dataset:
            return run_job(dataset, options, keywords, translate, model)
    except SetupError as error:
        raise SetupError(printable(str(error))) from None
    finally:
        signal.signal(signal.SIGTERM, handler)


def _choose_model(args: argparse.Namespace, options: BatchOptions) -> BatchModel | None:
    def given(names: Sequence[str]) -> str:
        return ", ".join(f"--{name.replace('_', '-')}" for name in names if getattr(args, name) is not None)

    connection = read_flags(args, ConnectionOptions)
    if given(MODEL_ARGUMENTS) and args.server:
        raise SetupError("give one INPUT, and --model or --server but not both. --request-model picks an adapter")
    if connection.server and not given(MODEL_ARGUMENTS):
        if flags := given(args.serve_flags):
            raise SetupError(f"{flags} cannot change a running server: restart it so, or use --model")
        return RemoteModel(connection, options.max_wait)
    try:
        chosen_model(args)
    except SetupError:
        if given(MODEL_ARGUMENTS):
            raise
        if options.dry_run and not given(args.serve_flags):
            return None
        raise SetupError("give --model MODEL to start one for this run, or --server HOST:PORT") from None
    if args.return_tokens_as_token_ids:
        raise SetupError("--return-tokens-as-token-ids is for a server: put that field in the rows")
    frontend, backend = serve.read_options(args)
    if flags := given((*_LISTENING_FLAGS, *_TLS_FLAGS)):
        say(f"Ignoring {flags}: the server of --model is private to this run.")
    return _PrivateModel(frontend, backend)


class _PrivateModel:
    """The model of --model. Rows are checked by the frontend's own code, with only the tokenizer loaded."""

    is_private = True

    def __init__(self, frontend: FrontendOptions, backend: BackendOptions) -> None:
        self._frontend = frontend
        self._backend = backend
        self.settings: dict[str, Any] = {
            name: getattr(frontend, name)
            for name in _REPLY_SETTINGS
            if getattr(frontend, name) != getattr(FrontendOptions, name)
        }
        if backend.max_model_len:
            self.settings["max_model_len"] = backend.max_model_len

    @functools.cached_property
    def _served(self) -> "ServedModel":
        from tokenwire_frontend.core.served_model import ServedModel

        backend, frontend = self._backend, self._frontend
        if frontend.model_name:
            frontend = dataclasses.replace(
                frontend, served_model_name=(frontend.model_name, *frontend.served_model_name)
            )
        folder = checkpoint.locate(backend.model, backend.revision)
        config = checkpoint.read_config_json(folder) | (backend.hf_overrides or {})
        return ServedModel.without_backend(
            backend.model,
            read_served_files(backend, folder),
            config,
            frontend,
            max_model_len=backend.max_model_len or _config_max_model_len(config),
            adapters=[module.partition("=")[0] for module in backend.lora_modules],
            logits_processors=[path.rpartition(":")[2] for path in backend.logits_processors],
        )

    def info(self) -> pb.GetModelInfoResponse:
        return self._served.model_info()

    def check(self, request: RowRequest) -> pb.RenderResponse | None:
        if isinstance(request, pb.GenerateRequest):
            return self._served.prepare(request, seed=0).render()
        self._served.prepare_pooling(request, Notes(request.notes))
        return None

    @contextlib.contextmanager
    def serving(self) -> Iterator[ConnectionOptions]:
        with serve.private_server(self._frontend, self._backend) as address:
            yield ConnectionOptions(server=address)


def _config_max_model_len(config: dict[str, Any]) -> int | None:
    """The config's context length, or None if RoPE scaling may extend it. The server checks each row again."""
    scaling = config.get("rope_scaling") or config.get("rope_parameters")
    positions = config.get("max_position_embeddings")
    stretched = isinstance(scaling, dict) and "factor" in scaling
    return positions if isinstance(positions, int) and 0 < positions < 2**31 and not stretched else None


def translate(url: str, body: dict[str, Any]) -> Translation:
    if url == EMBEDDINGS_URL:
        return _EmbeddingsTranslation(requests.read_embeddings(body))
    if url in RETRIEVAL_URLS:
        return _RetrievalTranslation(READERS[url](body))
    if url == RESPONSES_URL:
        responses = read_responses(body)
        _refuse_stream(responses.agent.fields.stream)
        return _ResponsesTranslation(responses)
    completion = requests.read_chat_completion(body) if url == CHAT_URL else requests.read_completion(body)
    _refuse_stream(completion.stream)
    return _CompletionTranslation(completion)


def _refuse_stream(stream: bool) -> None:
    if stream:
        raise RequestError("stream must be false in a batch, where each reply is one line", field="stream")


class _CompletionTranslation:
    def __init__(self, completion: requests.CompletionRequest) -> None:
        self.requests = completion.requests
        self._completion = completion

    def reply(self, responses: Sequence[RowResponse]) -> dict[str, Any]:
        return completions.completion_reply(self._completion, cast(Sequence[pb.GenerateResponse], responses))

    def as_sent(self, error: RequestError) -> RequestError:
        return requests.as_sent(error, self._completion.names)


class _ResponsesTranslation:
    def __init__(self, responses: ResponsesRequest) -> None:
        self.requests = [responses.agent.request]
        self._responses = responses

    def reply(self, responses: Sequence[RowResponse]) -> dict[str, Any]:
        return ResponseWriter(self._responses).reply(cast(Sequence[pb.GenerateResponse], responses))

    def as_sent(self, error: RequestError) -> RequestError:
        return self._responses.agent.as_sent(error)


class _EmbeddingsTranslation:
    def __init__(self, embeddings: requests.EmbeddingsRequest) -> None:
        self.requests = [embeddings.request]
        self._embeddings = embeddings

    def reply(self, responses: Sequence[RowResponse]) -> dict[str, Any]:
        return replies.embeddings_reply(self._embeddings, cast(pb.EmbedResponse, responses[0]))

    def as_sent(self, error: RequestError) -> RequestError:
        return error


class _RetrievalTranslation:
    def __init__(self, call: RetrievalCall) -> None:
        self.requests = [call.request]
        self._call = call

    def reply(self, responses: Sequence[RowResponse]) -> dict[str, Any]:
        return self._call.reply(responses[0], "")

    def as_sent(self, error: RequestError) -> RequestError:
        return requests.as_sent(error, self._call.names)
