"""One run from start to end: check the data, open the output, get a server, run what is missing, sort."""

import asyncio
import time
from collections.abc import Callable
from contextlib import AbstractContextManager, AsyncExitStack, nullcontext
from typing import Any, Protocol, TypeVar

from tokenwire._common.terminal import printable
from tokenwire.batch.check import DatasetScan
from tokenwire.batch.dataset import TABLE_SUFFIXES, Dataset
from tokenwire.batch.options import BatchOptions
from tokenwire.batch.output import OutputFile, output_path
from tokenwire.batch.progress import BatchProgress
from tokenwire.batch.rows import Row, RowRequest, Rows, Translate
from tokenwire.batch.runner import INFO_TIMEOUT, TRANSIENT_ERRORS, BatchRunner, ServerClients
from tokenwire.batch.state import model_identity
from tokenwire.batch.summary import count_of, say
from tokenwire.client import AsyncClient, Client
from tokenwire.client._connection import NoAnswer
from tokenwire.client._flags import ConnectionOptions
from tokenwire.errors import ErrorCode, RequestError, SetupError
from tokenwire.v1 import inference_pb2 as pb

Answer = TypeVar("Answer")

_CONNECTIONS = 8
# An address that has never answered is more likely wrong than restarting, and a private server does not restart.
_SHORT_WAIT, _LONG_WAIT = 15.0, 900.0
# For a data set with no usable row, by words in its summary.
_HINTS = {
    "model_not_found": "Give --request-model to replace the rows' own",
    "needs one of the keys": "Name the prompts' column or key with --prompt-column",
}


class BatchModel(Protocol):
    """What a run knows of its model before any work is sent."""

    is_private: bool
    settings: dict[str, Any]
    """Flags of its server that can change a line, and that its digest does not cover."""

    def info(self) -> pb.GetModelInfoResponse: ...

    def check(self, request: RowRequest) -> pb.RenderResponse | None:
        """Raises the RequestError that the request would get."""

    def serving(self) -> AbstractContextManager[ConnectionOptions]: ...


class RemoteModel:
    """The model behind --server."""

    is_private = False

    def __init__(self, connection: ConnectionOptions, max_wait: float | None) -> None:
        self.settings: dict[str, Any] = {}
        self._connection = connection
        self._client = connection.connect(Client)
        self._max_wait = max_wait
        self._has_answered = False

    def info(self) -> pb.GetModelInfoResponse:
        return self._patiently(lambda: self._client.model_info(timeout=INFO_TIMEOUT), refusals_are_fatal=True)

    def check(self, request: RowRequest) -> pb.RenderResponse | None:
        if not isinstance(request, pb.GenerateRequest):
            return None
        return self._patiently(lambda: self._client.render(request), refusals_are_fatal=False)

    def _patiently(self, call: Callable[[], Answer], *, refusals_are_fatal: bool) -> Answer:
        began, told = time.monotonic(), None
        while True:
            try:
                answer = call()
                self._has_answered = True
                return answer
            except RequestError as error:
                if error.code is ErrorCode.UNAUTHENTICATED:
                    raise SetupError(f"{error}\nGive the server's key with --api-key.") from None
                if error.code not in TRANSIENT_ERRORS and not refusals_are_fatal:
                    raise
                wrong_address = isinstance(error, NoAnswer) or error.code is ErrorCode.DEADLINE
                self._has_answered |= not wrong_address
                default = _LONG_WAIT if self._has_answered else _SHORT_WAIT
                limit = default if self._max_wait is None else self._max_wait
                if error.code not in TRANSIENT_ERRORS or time.monotonic() - began >= limit:
                    advice = "Check that --server is the gRPC address of a running server, or raise --max-wait."
                    raise SetupError(f"{error}\n{advice}") from None
                if told != limit:
                    told = limit
                    say(f"Waiting for the server, for up to {limit:g} s: {error}")
            time.sleep(0.25)

    def serving(self) -> AbstractContextManager[ConnectionOptions]:
        return nullcontext(self._connection)


class _RowChecker:
    """Shows rows to the model, and keeps the first prompt that it accepts."""

    def __init__(self, model: BatchModel | None, *, every_row: bool) -> None:
        self.sample: tuple[Row, pb.RenderResponse] | None = None
        self._model = model
        self._every_row = every_row
        self._info: pb.GetModelInfoResponse | None = None

    def __call__(self, row: Row) -> None:
        if not self._model:
            return
        self._info = self._info or self._model.info()
        if row.is_chat and not self._info.HasField("template"):
            raise SetupError(
                f"row {row.index} ({row.place}) is a conversation, and {self._info.model} has no chat template, as is "
                "usual for a base model. Use an instruct model, or "
                + ("give one with" if self._model.is_private else "restart the server with")
                + " --chat-template FILE"
            )
        if self._every_row or not self.sample:
            for request in row.requests:
                rendered = self._model.check(request)
            if rendered and not self.sample:
                self.sample = row, rendered


def run_job(
    dataset: Dataset, options: BatchOptions, keywords: dict[str, Any], translate: Translate, model: BatchModel | None
) -> int:
    """`keywords` are the client's, for every row. Only a dry run may have no model. Returns the exit code."""
    path = output_path(options.output, dataset) if options.output else None
    rows = Rows(dataset, keywords, translate, options)
    if rows.is_openai and (options.last_turn != "regenerate" or options.as_chat):
        flag = "--as-chat" if options.as_chat else "--last-turn"
        raise SetupError(f"{flag} is not for OpenAI Batch input, whose bodies are sent as they are")
    # A running server checks each row as it comes. Asking it twice would only slow the run.
    checker = _RowChecker(model, every_row=options.dry_run or bool(model and model.is_private))
    scan = DatasetScan(rows, options.last_turn, checker)
    if options.dry_run:
        print(printable(scan.summary()), flush=True)
    else:
        say(scan.summary())
    if not scan.ready.total:
        hints = [hint for cause, hint in _HINTS.items() if cause in scan.summary()]
        raise SetupError(". ".join([f"{dataset.name} has no usable row", *hints]))
    if "chat_template_kwargs" in keywords and not scan.has_chats:
        raise SetupError(f"--chat-template-kwargs is for conversations, and {dataset.name} has none")
    if options.dry_run:
        _show(checker.sample, has_model=model is not None)
        return int(scan.failed.total > 0)

    assert path and model
    settings = {name: value for name, value in keywords.items() if name not in ("priority", "model")}
    if options.request_model:
        settings["request_model"] = options.request_model
    settings |= options.given()
    if path.suffix.lower() in TABLE_SUFFIXES:
        say(f"{options.output} will be JSON Lines, whatever its name.")
    with OutputFile(path, scan, settings | model.settings, retry_failed=options.retry_failed) as output:
        try:
            speed = _fill(output, scan, model, options)
        except (SetupError, KeyboardInterrupt, SystemExit):
            if output.done and output.can_resume():
                say(f"{output.done:,} of {count_of(len(scan))} are saved in {path}. The same command resumes the run.")
            raise
    failed = output.failures.total
    say(f"{options.output}: {count_of(len(scan))}, {len(scan) - failed:,} answered, {failed:,} failed ({speed})")
    if failed != scan.failed.total:
        say("\n".join(output.failures.lines("error, ")))
    return int(failed > 0)


def _show(sample: tuple[Row, pb.RenderResponse] | None, *, has_model: bool) -> None:
    if sample:
        row, rendered = sample
        template = f", template from {rendered.template.source}" if rendered.HasField("template") else ""
        size = count_of(len(rendered.token_ids), "token")
        print(printable(f"\nThe prompt of row {row.index} ({size}{template}):\n{rendered.prompt}"))
    elif not has_model:
        print("\nAdd --model or --server to check the rows against a model, and to see a rendered prompt.")


def _fill(output: OutputFile, scan: DatasetScan, model: BatchModel, options: BatchOptions) -> str:
    async def run(connection: ConnectionOptions, info: pb.GetModelInfoResponse, progress: BatchProgress) -> None:
        default_wait = _SHORT_WAIT if model.is_private else _LONG_WAIT
        max_wait = default_wait if options.max_wait is None else options.max_wait
        async with AsyncExitStack() as stack:
            clients = [await stack.enter_async_context(connection.connect(AsyncClient)) for _ in range(_CONNECTIONS)]
            await BatchRunner(scan, output, ServerClients(clients, info, max_wait), progress, options.concurrency).run()

    with model.serving() as connection:
        info = RemoteModel(connection, options.max_wait).info()
        output.begin(model_identity(info, chats=scan.has_chats))
        if output.done:
            say(f"Resuming: {output.done:,} of {count_of(len(scan))} are already in {options.output}")
        progress = BatchProgress(len(scan), output.done)
        try:
            asyncio.run(run(connection, info, progress))
        finally:
            progress.close()
        speed = progress.speed()
        output.finish()
    return speed
