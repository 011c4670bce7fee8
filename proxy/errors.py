"""The errors that the proxy itself raises. Each dialect gives them its own shape."""

from engine_adapter import CONTEXT_LENGTH_EXCEEDED, ApiError

__all__ = ["CONTEXT_LENGTH_EXCEEDED", "ApiError"]

REQUIRED_CALL_MISSING = "required_tool_call_missing"
INVALID_CALL = "invalid_tool_call"
INVALID_OUTPUT = "invalid_structured_output"


class TurnFailure(ApiError):
    """The model did not do what the request requires. We have retried already, so the client should not."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(422, message, code=code)


class OverBudget(ApiError):
    """There is no room for the request. That says nothing of the model or the server."""


def too_long(tokens: int | str, most: int) -> ApiError:
    # Agents recognise this wording, and shorten their history.
    message = f"prompt is too long: {tokens} tokens > {most} maximum"
    return ApiError(400, message, code=CONTEXT_LENGTH_EXCEEDED, param="messages")
