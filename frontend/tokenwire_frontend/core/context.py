"""One request to a public API, from its arrival to its end.

Leaving a RequestContext's `with` block stops all work that was started for it, and counts, logs and traces it
exactly once, however it ended.
"""

import logging
import os
import re
import time
from collections.abc import Callable
from types import TracebackType
from typing import Self

from tokenwire._common.notes import Notes
from tokenwire._common.tracing import Span
from tokenwire.errors import ErrorCode, RequestError
from tokenwire_frontend.core import metrics

log = logging.getLogger(__name__)

_REQUEST_ID = re.compile(r"[\w.:/+=@-]{1,128}", re.ASCII)
_MAX_REASON_CHARS = 300
_logged_note_kinds: set[str] = set()


def request_id_from(offered: str) -> str:
    """The client's, if it is safe in a log and a header."""
    return offered if _REQUEST_ID.fullmatch(offered) else os.urandom(16).hex()


class RequestContext:
    """`api` is the name of an ApiProtocol. `request_id` is the client's, or empty.

    `deadline` is a time.monotonic value. gRPC enforces it; here it only tells a timeout from a cancellation.
    """

    def __init__(self, api: str, request_id: str = "", deadline: float | None = None, traceparent: str = "") -> None:
        self.api = api
        self.request_id = request_id_from(request_id)
        self._has_clients_id = self.request_id == request_id
        self.deadline = deadline
        self.arrived = time.monotonic()
        self.span = Span("request", traceparent, {"tokenwire.api": api, "tokenwire.request_id": self.request_id})
        self.error: RequestError | None = None
        """Set this when an error is sent to the client without being raised."""
        self.notes = Notes()
        self.aborted = False
        self.key_id = ""
        """Identifies the request's API key, if the server has keys."""
        self.is_bulk = False
        """It has several prompts, each routed on its own."""
        self.admitted_digest = ""
        """Of the model that admitted one of its prompts. The others follow that one."""
        self.reply_digest = ""
        """Of the model whose output it has had."""
        self.prepaid_tokens = 0
        self.prompt_tokens = 0
        self.generated_tokens = 0
        self.on_end: list[Callable[[], None]] = []

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: object, raised: BaseException | None, traceback: TracebackType | None) -> None:
        while self.on_end:
            self.on_end.pop()()
        if isinstance(raised, Exception):
            self.error = self.explain(raised)
        elif raised is not None:
            self.aborted = True
        self._record()

    def offer_id(self, request_id: str) -> None:
        """The first usable id wins, so a header's comes before a body's."""
        if not self._has_clients_id and _REQUEST_ID.fullmatch(request_id):
            self.request_id, self._has_clients_id = request_id, True

    def record_digest(self, digest: str) -> None:
        """No reply is made by two versions of a model."""
        if self.reply_digest not in ("", digest):
            message = "the model changed between this request's prompts: send it again"
            self.error = RequestError(message, code=ErrorCode.UNAVAILABLE)
            raise self.error
        self.reply_digest = digest

    def explain(self, raised: Exception) -> RequestError:
        """Returns the error to send to the client. Anything but a RequestError is our own bug, and is logged once."""
        if isinstance(raised, RequestError):
            self.error = raised
        elif self.error is None or self.error.__cause__ is not raised:
            log.error("internal error", exc_info=raised, extra={"request_id": self.request_id})
            self.error = RequestError(
                f"internal error: the server's log has the cause under {self.request_id}", code=ErrorCode.FAILED
            )
            self.error.__cause__ = raised
        return self.error

    def _outcome(self, now: float) -> str:
        if self.error is not None:
            return self.error.code.value
        if not self.aborted:
            return "success"
        # The client's own timer started a little earlier, so its cancellation can come before our deadline.
        return ErrorCode.DEADLINE.value if self.deadline is not None and now > self.deadline - 0.25 else "aborted"

    def _record(self) -> None:
        now = time.monotonic()
        outcome, seconds = self._outcome(now), now - self.arrived
        metrics.requests.labels(self.api, outcome).inc()
        self._record_notes()
        if self.prompt_tokens:
            metrics.latency.observe(seconds)
            metrics.prompt_tokens.observe(self.prompt_tokens)
            metrics.generation_tokens.observe(self.generated_tokens)
        usage = {"gen_ai.usage.input_tokens": self.prompt_tokens, "gen_ai.usage.output_tokens": self.generated_tokens}
        self.span.end({"tokenwire.outcome": outcome, **usage}, error=outcome if self.error else "")
        if log.isEnabledFor(logging.INFO):
            fields = {
                "request_id": self.request_id,
                "api": self.api,
                "outcome": outcome,
                "prompt_tokens": self.prompt_tokens,
                "generated_tokens": self.generated_tokens,
                "seconds": round(seconds, 4),
            }
            line = (
                "%(api)s %(outcome)s: %(prompt_tokens)d prompt tokens, %(generated_tokens)d generated, %(seconds).3f s"
            )
            if self.error:
                line, fields["reason"] = f"{line}: %(reason)s", self.error.message[:_MAX_REASON_CHARS]
            log.info(line, fields, extra=fields)

    def _record_notes(self) -> None:
        for note in self.notes:
            metrics.notes.labels(note.kind).inc()
            if note.kind not in _logged_note_kinds:
                _logged_note_kinds.add(note.kind)
                line = "Note (%s): %s. Later notes of this kind are only counted"
                log.warning(line, note.kind, note.message, extra={"request_id": self.request_id})
