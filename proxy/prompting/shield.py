"""Keeping a request's text from turning into control tokens.

Before a template sees a string, each control token in it is broken up by a secret word. The codec takes that word out
again, and spells what it finds there in ordinary tokens.
"""

import secrets
from collections.abc import Callable, Collection
from typing import Any

from parsers.tape import Markers

SEAL = "Z" + secrets.token_hex(8)
"""Letters and digits, which no template escapes."""

Shield = Callable[[str], str]


def unshielded(text: str) -> str:
    return text


def shield_against(tokens: Collection[str]) -> Shield:
    found = Markers(tokens)
    # A template may put a string between brackets, or next to another, and so complete a token.
    insides = {inside for token in tokens for inside in (token[1:-1], token[1:], token[:-1]) if len(inside) > 1}
    longest = max(map(len, tokens), default=0)

    def shield(text: str) -> str:
        if text in insides:
            return _sealed(text)
        text = found.whole.sub(lambda token: _sealed(token[0]), text)
        body = text.rstrip()
        if begun := found.whole_or_begun.search(body, max(len(body) - longest, 0)):
            return text[: begun.start()] + _sealed(text[begun.start() :])
        return text

    return shield


def shield_json(value: Any, shield: Shield) -> Any:
    if isinstance(value, str):
        return shield(value)
    if isinstance(value, dict):
        return {shield(key): shield_json(member, shield) for key, member in value.items()}
    return [shield_json(item, shield) for item in value] if isinstance(value, list) else value


def _sealed(text: str) -> str:
    return text[0] + SEAL + text[1:]
