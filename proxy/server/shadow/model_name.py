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
_LONGEST_KEY = len('"model"') * len(r"\u0000")
_MOST_NAMES = 8


class ModelName:
    """If the key is repeated, the last counts, as on a server."""

    def __init__(self, body: bytes) -> None:
        self._body = body
        self._spans: list[tuple[int, int]] = []
        depth = 0
        for token in _TOKEN.finditer(body):
            start, end = token.span()
            if body[start] != ord('"'):
                depth += 1 if body[start] in b"[{" else -1
                cancellation_point()
            elif depth == 1 and end - start <= _LONGEST_KEY and _text(token[0]) == "model":
                value = _VALUE.match(body, end)
                self._spans = [*self._spans[-_MOST_NAMES:], value.span(1)] if value else self._spans
        self.given = _text(body[slice(*self._spans[-1])]) if self._spans else None

    def replaced_by(self, name: str) -> bytes:
        body = self._body
        for start, end in reversed(self._spans):
            if _text(body[start:end]) != name:
                body = body[:start] + dumps(name) + body[end:]
        return body


def _text(string: bytes) -> str | None:
    with suppress(ValueError):
        return str(json.loads(string))
    return None
