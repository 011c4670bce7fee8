"""The one error that reaches a client. Each dialect gives it its own shape."""

from collections.abc import Iterator
from contextlib import contextmanager

from engine_adapter.contract import EngineError

REQUIRED_CALL_MISSING = "required_tool_call_missing"
INVALID_CALL = "invalid_tool_call"
INVALID_OUTPUT = "invalid_structured_output"
CONTEXT_LENGTH_EXCEEDED = "context_length_exceeded"


class ApiError(Exception):
    def __init__(
        self,
        status: int,
        message: str,
        *,
        code: str | None = None,
        param: str | None = None,
        retry_after: str | None = None,
    ) -> None:
        super().__init__(message)
        self.status, self.message, self.code, self.param, self.retry_after = status, message, code, param, retry_after


class TurnFailure(ApiError):
    """The model did not do what the request demands. We have tried again already, so the client should not."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(422, message, code=code)


def too_long(tokens: int | str, most: int) -> ApiError:
    # Agents recognise this wording, and shorten their history.
    message = f"prompt is too long: {tokens} tokens > {most} maximum"
    return ApiError(400, message, code=CONTEXT_LENGTH_EXCEEDED, param="messages")


@contextmanager
def engine_errors() -> Iterator[None]:
    """Pass an engine's error on with its status, message and `Retry-After`."""
    try:
        yield
    except EngineError as error:
        raise ApiError(
            error.status, error.message, code=error.code, param=error.param, retry_after=error.retry_after
        ) from error
