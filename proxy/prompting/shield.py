"""Keeping a request's text from turning into control tokens.

Before a template sees a string, the shield breaks up each control token in it with a secret word, the seal. After
rendering, the codec takes the seal out again, and spells that stretch in ordinary tokens.
"""

import secrets
from collections.abc import Callable, Collection
from typing import Any

from parsers import MarkerSet
from proxy.budget import reserve
from proxy.offload import cancellation_point

SEAL = "Z" + secrets.token_hex(8)
"""It has only letters and digits, which no template escapes."""
_BYTES_PER_SEAL = 2048
"""The memory to reserve for a seal. A server's renderer returns it as some 20 ids, which we decode and encode."""

_WORDS_THAT_TEMPLATES_READ = {"", "function", "name", "description", "parameters", "type", "properties", "text"}
"""Keys and values that templates look for. They must stay as they are, even if `<name>` is a token."""

Shield = Callable[[str], str]


def unshielded(text: str) -> str:
    return text


def shield_against(tokens: Collection[str]) -> Shield:
    """A shield that seals each of these tokens, and each part of one that a template could complete."""
    found = MarkerSet(tokens)
    # A template may put a string next to another, or between brackets, and so complete a token. So a string is also
    # sealed if it starts with a token's tail, is the inside of a token, or ends with a token's start.
    ends = {token[2:] for token in tokens if token.startswith("</")} | {token[1:] for token in tokens}
    tails = MarkerSet({end for end in ends if len(end) > 1})
    insides = {end[:-1] for end in ends if end[-1] in ">]"} - _WORDS_THAT_TEMPLATES_READ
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
    """Shield every string in a JSON value, keys included."""
    cancellation_point()
    if isinstance(value, str):
        return shield(value)
    if isinstance(value, dict):
        return {shield(key): shield_json(member, shield) for key, member in value.items()}
    return [shield_json(item, shield) for item in value] if isinstance(value, list) else value


def _sealed(text: str) -> str:
    cancellation_point()
    reserve(_BYTES_PER_SEAL)
    return text[0] + SEAL + text[1:]
