"""The notations in which models write values, and the scalars of each as JSON text."""

import math
import re
from dataclasses import dataclass

_JSON_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]*)(\.[0-9]+)?([eE][+-]?[0-9]+)?")
_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_KINDS_BY_FIRST_CHARACTER = {"{": "object", "[": "array", '"': "string", "t": "boolean", "f": "boolean", "n": "null"}
_MAX_PYTHON_NUMBER_LENGTH = 1000


@dataclass(frozen=True)
class Notation:
    """A way of writing values that is like JSON."""

    quotes: tuple[str, ...]
    """The texts that open a string. The first is the notation's own."""
    python: bool = False
    bare_keys: bool = False


JSON = Notation(('"', "'"))
PYTHON = Notation(
    tuple(prefix + quote for prefix in ("", *"rRuU") for quote in ('"', "'", '"""', "'''")),
    python=True,
)


def raw_quoted(quote: str) -> Notation:
    """The notation of a `LiteralBody` with this quote."""
    return Notation((quote, '"', "'"), bare_keys=True)


def scalar(word: str, notation: Notation) -> str | None:
    """The JSON for a number or a constant, or None if the word is neither."""
    if _JSON_NUMBER.fullmatch(word):
        return word
    return _CONSTANTS.get(word.lower()) or (_python_number(word) if notation.python else None)


def kind_of_json(value: str) -> str:
    return _KINDS_BY_FIRST_CHARACTER.get(value[0]) or ("integer" if value.lstrip("-").isdigit() else "number")


def _python_number(word: str) -> str | None:
    if len(word) >= _MAX_PYTHON_NUMBER_LENGTH:
        return None
    try:
        # Digits with leading zeros are a code, and a number would lose the zeros. `int` refuses them.
        is_whole = word.lstrip("+-").replace("_", "").isdigit() or word.lstrip("+-")[:2].lower() in ("0x", "0o", "0b")
        number = int(word, 0) if is_whole else float(word)
    except ValueError:
        return None
    return repr(number) if is_whole or math.isfinite(number) else None
