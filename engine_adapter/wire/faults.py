"""Every way that a server reports a failure becomes one `EngineError`, with its status and its own words."""

import re
from collections.abc import Mapping
from typing import Any

from engine_adapter.errors import CONTEXT_LENGTH_EXCEEDED, UPSTREAM_ERROR, EngineError
from engine_adapter.json_text import dumps_for_server, loads

_OVERFLOW_WORDS = re.compile(
    r"maximum (?:context|model) length|context length of|(?:(?:longer|greater) than|exceeds?) [^.]{0,40}context"
    r"|max_model_len|max(?:imum)? model length|model max length|model takes at most|prompt is too long"
    r"|exceeds (?:the maximum allowed length|pipeline capabilities)|max_completion_tokens is too large"
    r"|should not exceed max_(?:num_tokens|input_len|seq_len)"
    r"|`inputs` (?:must have less than \d+ tokens|tokens \+ `max_new_tokens` must be)",
    re.IGNORECASE,
)
_LONGEST_PAGE = 200


def broken(message: str) -> EngineError:
    return EngineError(502, message, code=UPSTREAM_ERROR)


def unsupported(field: str, server: str) -> EngineError:
    return EngineError(400, f"`{field}` is not supported by {server}.", code="unsupported_parameter", param=field)


def error_from_response(status: int, headers: Mapping[str, str], body: bytes) -> EngineError:
    """For any answer that is not the success we asked for."""
    if 300 <= status < 400:
        return broken(f"The upstream answered with a redirect ({status}). Give --upstream the final address.")
    try:
        error = error_from_json(loads(body), status)
    except ValueError:
        page = body.decode(errors="replace").strip()
        if page.startswith("<"):
            title = re.search(r"<(?:title|h1)>([^<]*)", page, re.IGNORECASE)
            page = f"a web page ({title[1].strip()})" if title else "a web page"
        message = f"The upstream answered {status} with: {page[:_LONGEST_PAGE] or 'an empty body'}"
        error = EngineError(status, message) if status >= 400 else broken(message)
    error.retry_after = headers.get("Retry-After")
    return error


def error_from_json(value: Any, status: int = 200) -> EngineError:
    """Inside a stream the status line has gone, and the error's own code stands for it."""
    fields = _innermost(value)
    message = fields.get("message") or fields.get("detail") or value
    message = message if isinstance(message, str) else dumps_for_server(message).decode()
    code, param = fields.get("code"), fields.get("param")
    if status < 400:
        status = code if isinstance(code, int) and 400 <= code < 600 else 502
    if status not in (401, 403, 429) and (code == CONTEXT_LENGTH_EXCEEDED or _OVERFLOW_WORDS.search(message[:500])):
        return EngineError(400, message, code=CONTEXT_LENGTH_EXCEEDED, param="messages")
    return EngineError(
        status, message, code=code if isinstance(code, str) else None, param=param if isinstance(param, str) else None
    )


def _innermost(value: Any) -> Mapping[str, Any]:
    """Errors come flat, inside `error`, as text, or as the JSON text of a server further back."""
    if isinstance(value, dict):
        return _innermost(value["error"]) if value.get("error") and not value.get("message") else value
    if isinstance(value, str) and value.startswith("{"):
        try:
            return _innermost(loads(value.encode(errors="replace")))
        except ValueError:
            pass
    return {"message": value}
