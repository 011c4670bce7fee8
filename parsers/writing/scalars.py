"""The strings and the numbers that a schema allows, as regular expressions."""

import math
from contextlib import suppress
from fractions import Fraction

from parsers.schema.special_keywords import LARK_KEYWORD
from parsers.schema.walk import Json
from parsers.writing.custom_grammar import read_lark
from parsers.writing.patterns import read_pattern
from parsers.writing.regex_tree import (
    ANY_TEXT,
    EMPTY,
    NOTHING,
    Chars,
    Regex,
    Repeat,
    alternation,
    chars,
    literal,
    repeat,
    series,
)

_DATE = r"\d{4}-(0[1-9]|1[0-2])-(0[1-9]|[12]\d|3[01])"
_TIME = r"([01]\d|2[0-3]):[0-5]\d:[0-5]\d(\.\d{1,9})?(Z|[+-]([01]\d|2[0-3]):[0-5]\d)"
_OCTET = r"(25[0-5]|2[0-4]\d|1\d\d|[1-9]?\d)"
_HEX, _LABEL = "[0-9a-fA-F]{1,4}", "[A-Za-z0-9]+(-+[A-Za-z0-9]+)*"
_GROUPS = ["", *(f"{_HEX}(:{_HEX}){{0,{more}}}" for more in range(7))]
"""At each index, the pattern for up to that many groups of an IPv6 address."""
_IPV6 = "|".join([f"{_HEX}(:{_HEX}){{7}}", *(f"({_GROUPS[at]})?::({_GROUPS[7 - at]})?" for at in range(8))])
_HOURS = r"T(\d+H(\d+M(\d+S)?)?|\d+M(\d+S)?|\d+S)"
_IN_URI = "[A-Za-z0-9._~!$&'()*+,;=-]|%[0-9A-Fa-f]{2}"
_URI_TEXT = f"({_IN_URI}|[:@/?])*"
_AUTHORITY = rf"//(({_IN_URI}|:)*@)?(({_IN_URI})*|\[({_IPV6})\])(:\d*)?"
STRING_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"{_DATE}T{_TIME}",
    "uuid": r"[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "ipv4": rf"{_OCTET}(\.{_OCTET}){{3}}",
    "ipv6": _IPV6,
    "hostname": rf"{_LABEL}(\.{_LABEL})*",
    "uri": f"[A-Za-z][A-Za-z0-9+.-]*:({_AUTHORITY}([/?]{_URI_TEXT})?|/?(({_IN_URI}|[:@?]){_URI_TEXT})?)(#{_URI_TEXT})?",
    "duration": rf"P(\d+W|{_HOURS}|(\d+Y(\d+M(\d+D)?)?|\d+M(\d+D)?|\d+D)({_HOURS})?)",
    "email": r"[A-Za-z0-9_%+-]+(\.[A-Za-z0-9_%+-]+)*@[A-Za-z0-9]+([.-][A-Za-z0-9]+)*",
}

_DIGIT = chars([(ord("0"), ord("9"))])
_MAX_DIGITS, _DECIMAL_PLACES = 20, 12
_INTEGER = read_pattern(rf"-?(0|[1-9]\d{{0,{_MAX_DIGITS - 1}}})")
_NUMBER = series(_INTEGER, read_pattern(rf"(\.\d{{1,{_MAX_DIGITS}}})?([eE][+-]?\d{{1,2}})?"))


def strings_of(node: Json) -> Regex:
    """The strings that a schema allows. Keywords cannot be intersected here, so the most specific one decides."""
    if "enum" in node:
        return alternation(*map(literal, node["enum"]))
    text = ANY_TEXT
    with suppress(ValueError):
        if LARK_KEYWORD in node:
            text = read_lark(node[LARK_KEYWORD])
        elif "pattern" in node:
            text = read_pattern(node["pattern"], search=True)
        elif node.get("format") in STRING_FORMATS:
            text = read_pattern(STRING_FORMATS[node["format"]])
    if isinstance(text, Repeat) and isinstance(text.part, Chars):
        least = max(text.least, node.get("minLength", 0))
        most = min((count for count in (text.most, node.get("maxLength")) if count is not None), default=None)
        text = repeat(text.part, least, most) if most is None or least <= most else text
    return ANY_TEXT if text is NOTHING else text


def numbers_of(node: Json) -> Regex:
    """The numbers that a schema allows. A number that has bounds is written with no exponent."""
    places, unbounded = (0, _INTEGER) if node["type"] == "integer" else (_DECIMAL_PLACES, _NUMBER)
    # Bounds are counted in units of the last place.
    largest = 10 ** (_MAX_DIGITS + places) - 1
    scaled = {
        keyword: Fraction(str(node[keyword])) * 10**places
        for keyword in ("minimum", "exclusiveMinimum", "maximum", "exclusiveMaximum")
        if keyword in node and abs(node[keyword]) < 10**_MAX_DIGITS
    }
    low = max(math.ceil(scaled.get("minimum", -largest)), math.floor(scaled.get("exclusiveMinimum", -largest - 1)) + 1)
    high = min(math.floor(scaled.get("maximum", largest)), math.ceil(scaled.get("exclusiveMaximum", largest + 1)) - 1)
    if not scaled or low > high:
        return unbounded
    negative = series(literal("-"), _magnitudes(max(-high, 1), -low, places))
    return alternation(_magnitudes(max(low, 0), high, places), negative)


def _magnitudes(low: int, high: int, places: int) -> Regex:
    """The unsigned numbers from `low` to `high`, which are counted in units of the last decimal place."""
    options, whole_lengths = [], []
    for whole in range(1, _MAX_DIGITS + 1):
        width = whole + places
        first, last = 10 ** (width - 1) if whole > 1 else 0, 10**width - 1
        if whole > 1 and low <= first and last <= high:
            whole_lengths.append(whole)
        elif max(low, first) <= min(high, last):
            options.append(_digit_range(f"{max(low, first):0{width}}", f"{min(high, last):0{width}}", places))
    if whole_lengths:
        digits = repeat(_DIGIT, whole_lengths[0] - 1, whole_lengths[-1] - 1)
        options.append(series(_digits(1, 9), digits, _digit_range("0" * places, "9" * places, places)))
    return alternation(*options)


def _digit_range(low: str, high: str, places: int) -> Regex:
    """The digits from `low` to `high`, which are equally long. Their last `places` digits stand after the point."""
    if not low:
        return EMPTY
    left, first, last, digits = len(low) - 1, int(low[0]), int(high[0]), []
    if len(low) <= places and not low.strip("0") and (not high.strip("9") or not high.strip("0")):
        digits.append(repeat(_digits(0, last), 1, len(low)))
    elif first == last:
        digits.append(series(_digits(first, last), _digit_range(low[1:], high[1:], places)))
    else:
        if low[1:].strip("0"):
            digits.append(series(_digits(first, first), _digit_range(low[1:], "9" * left, places)))
            first += 1
        if high[1:].strip("9"):
            digits.append(series(_digits(last, last), _digit_range("0" * left, high[1:], places)))
            last -= 1
        digits.append(series(_digits(first, last), _digit_range("0" * left, "9" * left, places)))
    rest = series(literal("." if len(low) == places else ""), alternation(*digits))
    return repeat(rest, 0, 1) if len(low) <= places and not low.strip("0") else rest


def _digits(first: int, last: int) -> Chars:
    return chars([(ord("0") + first, ord("0") + last)])
