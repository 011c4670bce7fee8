"""The model's name in a request's bytes. It is found and replaced in place, so that no other byte changes."""

import json
import re
from contextlib import suppress

from engine_adapter import dumps
from proxy.offload import cancellation_point

_STRING = rb'"(?:[^"\\]++|\\.)*+"'
# A string that never closes is taken whole, or the search would begin again at each of its escaped quotes.
_TOKEN = re.compile(_STRING + rb"?|[\[\]{}]", re.DOTALL)
_VALUE = re.compile(rb"\s*+:\s*+(" + _STRING + rb")", re.DOTALL)
_MAX_KEY_BYTES = len('"model"') * len(r"\u0000")
"""Any character of the key may be written as an escape."""
_MAX_REPEATS = 8


class ModelName:
    """The top-level `model` field of a JSON body. If the key is repeated, the last one counts, as on a server."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._spans: list[tuple[int, int]] = []
        depth = 0
        for token in _TOKEN.finditer(body):
            start, end = token.span()
            if body[start] != ord('"'):
                depth += 1 if body[start] in b"[{" else -1
                cancellation_point()
                continue
            is_model_key = depth == 1 and end - start <= _MAX_KEY_BYTES and _decode_string(token[0]) == "model"
            if is_model_key and (value := _VALUE.match(body, end)):
                self._spans = [*self._spans[-_MAX_REPEATS:], value.span(1)]
        self.given = _decode_string(body[slice(*self._spans[-1])]) if self._spans else None

    def replaced_by(self, name: str) -> bytes:
        body = self._body
        for start, end in reversed(self._spans):
            if _decode_string(body[start:end]) != name:
                body = body[:start] + dumps(name) + body[end:]
        return body


def _decode_string(string: bytes) -> str | None:
    with suppress(ValueError):
        return str(json.loads(string))
    return None
