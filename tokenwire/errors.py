"""The errors that users see: `SetupError` for a command, and `RequestError` for one request."""

from enum import StrEnum


class SetupError(Exception):
    """A command cannot do its job. The message names the cause and the fix, and is shown with no traceback."""


class ErrorCode(StrEnum):
    """Why a request failed. Each API maps these to its own statuses."""

    INVALID = "invalid_request"
    TOO_LARGE = "request_too_large"
    NOT_FOUND = "model_not_found"
    UNAUTHENTICATED = "invalid_api_key"
    OVERLOADED = "overloaded"
    UNAVAILABLE = "unavailable"
    DEADLINE = "deadline_exceeded"
    FAILED = "generation_failed"


class RequestError(Exception):
    """One request was refused or failed. `message` names the cause, and `field` the part at fault, if any."""

    def __init__(
        self, message: str, *, field: str = "", code: ErrorCode = ErrorCode.INVALID, retry_after: int | None = None
    ) -> None:
        super().__init__(message)
        self.message = message
        self.field = field
        self.code = code
        self.retry_after = retry_after
        """Seconds until another try may succeed, where the server knows."""
