"""The responses that every HTTP API writes: JSON, and server-sent events."""

from collections.abc import AsyncIterator
from typing import Any

import msgspec
from starlette.responses import Response, StreamingResponse


def json_response(content: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(content), status, media_type="application/json")


def fingerprint_of(digest: str) -> str | None:
    """A reply's `system_fingerprint`. It names the weights, so a seed repeats its tokens while it stays the same."""
    return digest[:16] or None


def event(content: Any) -> bytes:
    return b"data: " + msgspec.json.encode(content) + b"\n\n"


def event_stream(events: AsyncIterator[bytes]) -> Response:
    headers = {"cache-control": "no-cache", "x-accel-buffering": "no"}  # or nginx holds the events back
    return StreamingResponse(events, headers=headers, media_type="text/event-stream")
