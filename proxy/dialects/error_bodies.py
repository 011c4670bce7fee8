"""An `ApiError` in OpenAI's shape and in Anthropic's. Clients decide what to do next from these exact words."""

from engine_adapter import Json
from proxy.errors import CONTEXT_LENGTH_EXCEEDED, ApiError

THREAD_UNSUPPORTED = "thread_unsupported_request"

_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error", 429: "rate_limit_error"}
_ANTHROPIC_TYPES = _OPENAI_TYPES | {404: "not_found_error", 503: "overloaded_error", 504: "timeout_error"}
_TOO_LONG = "prompt is too long"


def openai_error(error: ApiError) -> Json:
    kind = _OPENAI_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "server_error")
    return {"error": {"message": error.message, "type": kind, "param": error.param, "code": error.code}}


def anthropic_error(error: ApiError) -> Json:
    kind = _ANTHROPIC_TYPES.get(error.status, "invalid_request_error" if error.status < 500 else "api_error")
    body: Json = {"type": kind, "message": error.message}
    if error.code:
        body["code"] = error.code
    if error.code == CONTEXT_LENGTH_EXCEEDED and _TOO_LONG not in error.message:
        body["message"] = f"{_TOO_LONG}: {error.message}"  # These words make Claude Code compact its history.
    if error.code == THREAD_UNSUPPORTED:
        body["details"] = {"error_code": error.code}  # This makes the SDK's tool runner send the whole history.
    return {"type": "error", "error": body}
