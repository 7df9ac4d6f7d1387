"""Logging for both servers: to stderr, as text or JSON.

A message is always one line, whatever a request put into it. Pass `extra={"request_id": ...}` to tie
a line to a request; in JSON, every key of `extra` becomes a field.
"""

import json
import logging
import re
from datetime import UTC, datetime
from typing import Any

from tokenwire._common.service_options import ServiceOptions

_RECORD_ATTRIBUTES = {*vars(logging.makeLogRecord({})), "message", "asctime", "color_message"}
# Control characters, line separators, and the marks that reverse the direction of text.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]")


def configure(options: ServiceOptions, side: str) -> None:
    """`side` is "frontend" or "backend". The level applies to our own loggers; libraries log WARNING and above."""
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(side) if options.log_format == "json" else _TextFormatter(side))
    level = logging.getLevelNamesMapping()[options.log_level.upper()]
    logging.basicConfig(handlers=[handler], level=max(level, logging.WARNING), force=True)
    logging.captureWarnings(True)
    for name in ("tokenwire", "tokenwire_frontend", "tokenwire_backend", "tokenwire_kernels", "__main__"):
        logging.getLogger(name).setLevel(level)


class _TextFormatter(logging.Formatter):
    def __init__(self, side: str) -> None:
        super().__init__()
        self._side = side

    def formatMessage(self, record: logging.LogRecord) -> str:
        request = f"[{record.request_id}] " if hasattr(record, "request_id") else ""
        message = _escape(request + record.message)
        return f"{self.formatTime(record, '%Y-%m-%d %H:%M:%S')} {record.levelname:<7} {self._side:<8} {message}"

    def formatException(self, ei: Any) -> str:
        """Indents every line, so that text in an exception's message cannot pass for a line of the log."""
        return "\n".join(f"    {_escape(line)}" for line in super().formatException(ei).split("\n"))


def _escape(text: str) -> str:
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)


class _JsonFormatter(logging.Formatter):
    def __init__(self, side: str) -> None:
        super().__init__()
        self._side = side

    def format(self, record: logging.LogRecord) -> str:
        fields = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "side": self._side,
            "pid": record.process,
            "message": record.getMessage(),
            **{name: value for name, value in vars(record).items() if name not in _RECORD_ATTRIBUTES},
        }
        if record.exc_info:
            fields["exception"] = self.formatException(record.exc_info)
        return json.dumps(fields, default=str)
