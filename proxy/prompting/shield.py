"""Keeping a request's text from turning into control tokens.

Before a template sees a string, each control token in it is broken up by a secret word. The codec takes that word out
again, and spells what it finds there in ordinary tokens.
"""

import secrets
from collections.abc import Callable, Collection
from typing import Any

from parsers import MarkerSet
from proxy.budget import reserve
from proxy.offload import cancellation_point

SEAL = "Z" + secrets.token_hex(8)
"""Letters and digits, which no template escapes."""
_BYTES_A_SEAL = 2048
"""It may come back from a server's renderer as a score of ids, which we decode and tokenise again."""

_WORDS_THAT_TEMPLATES_READ = {"", "function", "name", "description", "parameters", "type", "properties", "text"}

Shield = Callable[[str], str]


def unshielded(text: str) -> str:
    return text


def shield_against(tokens: Collection[str]) -> Shield:
    found = MarkerSet(tokens)
    # A template may put a string between brackets, or next to another, and so complete a token.
    ends = {token[2:] for token in tokens if token.startswith("</")} | {token[1:] for token in tokens}
    tails, insides = MarkerSet({end for end in ends if len(end) > 1}), {end[:-1] for end in ends if end[-1] in ">]"}
    insides -= _WORDS_THAT_TEMPLATES_READ
    longest = max(map(len, tokens), default=0)

    def shield(text: str) -> str:
        text = found.whole.sub(lambda token: _sealed(token[0]), text)
        if text in insides or tails.whole.match(text):
            text = _sealed(text)
        body = text.rstrip()
        if begun := found.whole_or_begun.search(body, max(len(body) - longest, 0)):
            return text[: begun.start()] + _sealed(text[begun.start() :])
        return text

    return shield


def shield_json(value: Any, shield: Shield) -> Any:
    cancellation_point()
    if isinstance(value, str):
        return shield(value)
    if isinstance(value, dict):
        return {shield(key): shield_json(member, shield) for key, member in value.items()}
    return [shield_json(item, shield) for item in value] if isinstance(value, list) else value


def _sealed(text: str) -> str:
    cancellation_point()
    reserve(_BYTES_A_SEAL)
    return text[0] + SEAL + text[1:]
