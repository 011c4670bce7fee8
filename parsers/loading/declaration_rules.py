"""Checking what the readers and writers take for granted in a declaration."""

import re
from collections.abc import Iterator
from dataclasses import fields, is_dataclass
from typing import Any

from parsers.declaration import (
    Between,
    CallSyntax,
    EnvelopeBody,
    Format,
    LiteralBody,
    Messages,
    PythonBody,
    Section,
    TagsBody,
)
from parsers.delimiter import HOLE, delimiter
from parsers.loading.tables import FormatError, advice, key_in

_CALL_HOLES = ("{name}", "{id}", "{index}")
_HOLES: dict[tuple[type, str], tuple[str, ...]] = {
    (CallSyntax, "opener"): _CALL_HOLES,
    (CallSyntax, "variants"): _CALL_HOLES,
    (CallSyntax, "closer"): _CALL_HOLES,
    (EnvelopeBody, "before"): _CALL_HOLES,
    (EnvelopeBody, "after"): _CALL_HOLES,
    (TagsBody, "opener"): ("{key}", "{type}"),
    (TagsBody, "variants"): ("{key}", "{type}"),
    (TagsBody, "closer"): ("{key}",),
    (Messages, "calls"): ("{name}",),
    (Format, "call_id"): _CALL_HOLES,
    (Format, "schema_prompt"): ("{name}", "{schema}"),
}
"""The holes that each key may have. A key that is not listed takes none."""
_MAY_BE_EMPTY = {
    Format: ("models", "label"),
    Section: ("opener", "closer", "separator"),
    CallSyntax: ("opener", "closer"),
    EnvelopeBody: ("after",),
    TagsBody: ("closer", "separator"),
    Messages: ("namespace",),
}
_PROSE_KEYS = ("models", "schema_prompt")
_LIKE_A_HOLE = re.compile(r"\{\{? *[A-Za-z_]\w* *\}")
_MAX_MARKER_LENGTH = 256


def check_rules(format: Format) -> None:
    """Raise `FormatError` for the first rule that the declaration breaks."""
    for owner, name, key, text in _strings(format, ""):
        _check_string(owner, name, key, text)
    for at, section in enumerate(format.calls):
        _check_call(section.call, f"calls[{at}].call", is_addressed=format.messages is not None)
    if format.messages:
        _check_messages(format, format.messages)
    if format.always_answers and not (format.answer and format.answer.closer.strip()):
        raise FormatError("always_answers", "it needs an [answer] with a closer")
    if format.first_index not in range(1000):
        raise FormatError("first_index", "expected a number from 0 to 999")
    if format.schema_prompt is not None:
        _require_hole("{schema}", format.schema_prompt, "schema_prompt")


def check_line_breaks(format: Format) -> None:
    """Refuse a backslash and an n, which is what a line break's escape gives between TOML's single quotes."""
    for _, _, key, text in _strings(format, ""):
        if "\\n" in text:
            raise FormatError(key, "it holds a backslash and an n. For a line break, write \\n between double quotes")


def _strings(owner: Any, table: str) -> Iterator[tuple[type, str, str, str]]:
    """Every string of a declaration, after its owner's class, its field's name and its full key."""
    for field in fields(owner):
        key, value = key_in(table, field.name), getattr(owner, field.name)
        items = {f"{key}[{at}]": item for at, item in enumerate(value)} if isinstance(value, tuple) else {key: value}
        for key, item in items.items():
            if is_dataclass(item):
                yield from _strings(item, key)
            elif isinstance(item, str):
                yield type(owner), field.name, key, item


def _check_string(owner: type, name: str, key: str, text: str) -> None:
    # An answer with no closer runs to the end of the turn.
    may_be_empty = name in _MAY_BE_EMPTY.get(owner, ()) or (owner, key) == (Between, "answer.closer")
    if not (text.strip() or may_be_empty):
        raise FormatError(key, "it is empty, or only white space")
    holes = _HOLES.get((owner, name), ())
    for hole in _LIKE_A_HOLE.findall(text) if name != "models" else ():
        if hole not in holes:
            problem = f"the hole {hole} has no place here" if HOLE.fullmatch(hole) else f"unknown hole {hole}"
            raise FormatError(key, f"{problem}. {advice(hole, holes) if holes else 'This key takes no holes.'}")
    if name in _PROSE_KEYS:
        return
    if len(text) > _MAX_MARKER_LENGTH:
        raise FormatError(key, f"it is longer than {_MAX_MARKER_LENGTH} characters")


def _check_call(call: CallSyntax, key: str, is_addressed: bool) -> None:
    """`is_addressed` says that a message's header names the tool."""
    body = call.body
    is_named_elsewhere = (is_addressed and not call.opener) or isinstance(body, EnvelopeBody | PythonBody)
    for place, opener in _openers(call, key):
        # An opener that closes itself is a whole call.
        if not is_named_elsewhere or opener.endswith("/>"):
            _require_hole("{name}", opener, place)
        if opener and not delimiter(opener).trigger:
            raise FormatError(place, "it must begin with a marker")
    if call.variants and not call.opener:
        raise FormatError(f"{key}.variants", "a call with no opener has no variants of it")
    if isinstance(body, TagsBody):
        for place, opener in _openers(body, f"{key}.body"):
            _require_hole("{key}", opener, place)
            # Without a marker, the next key could not be told from more of a raw value.
            if not (delimiter(opener).trigger or (body.json_values and HOLE.sub("", opener).strip())):
                raise FormatError(place, "it must begin with a marker")
    elif isinstance(body, EnvelopeBody):
        _check_envelope(body, call.opener, f"{key}.body")
    elif isinstance(body, LiteralBody) and body.quote != body.quote.strip():
        raise FormatError(f"{key}.body.quote", "it cannot begin or end with white space")


def _openers(owner: CallSyntax | TagsBody, key: str) -> list[tuple[str, str]]:
    return [(f"{key}.opener", owner.opener), *((f"{key}.variants[{at}]", v) for at, v in enumerate(owner.variants))]


def _check_envelope(body: EnvelopeBody, opener: str, key: str) -> None:
    try:
        keys = body.keys if body.before.startswith("{") else {}
    except (ValueError, TypeError):
        keys = {}
    if None not in keys.values():
        whole = f"{body.before}…{body.after}"
        raise FormatError(
            key, f"before, the arguments and after must make one JSON object from brace to brace, not {whole!r}"
        )
    if "{name}" not in (*keys, *keys.values()) and "{name}" not in opener:
        raise FormatError(f"{key}.before", 'the envelope needs "{name}", as a key or as a value')


def _check_messages(format: Format, messages: Messages) -> None:
    if not delimiter(messages.start).tags:
        raise FormatError("messages.start", "it needs a marker such as <|start|>")
    if not messages.calls:
        raise FormatError("messages.calls", "it needs the header of a message to a tool")
    if not format.calls:
        raise FormatError("calls", "a format with [messages] needs [[calls]], for the body of a message to a tool")
    for at, header in enumerate(messages.calls):
        _require_hole("{name}", header, f"messages.calls[{at}]")
    for name in ("reasoning", "answer", "label"):
        if getattr(format, name):
            raise FormatError(name, "with [messages], the headers tell reasoning from the answer")


def _require_hole(hole: str, text: str, key: str) -> None:
    if hole not in text:
        raise FormatError(key, f"it needs a {hole} hole")
