"""Writing calls as the model does. The history, the tools prompt, call prefixes and grammars all use one layout."""

import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from parsers.declaration import Between, CallBody, EnvelopeBody, Format, LiteralBody, PythonBody, TagsBody
from parsers.delimiter import HOLE
from parsers.schema.types import kind_of

WrittenCall = tuple[str, Mapping[str, Any]]
"""A tool's name and its arguments."""


@dataclass(frozen=True)
class Layout:
    """A section, flattened: `opening`, then `before`, the arguments and `after` for each call, then `closing`."""

    opening: str
    before: str
    after: str
    separator: str | None
    closing: str


def layouts(format: Format) -> Iterator[Layout]:
    """The ways of writing the format's first spelling. The first is the one that models prefer."""
    section = format.calls[0]
    call, body = section.call, section.call.body
    before, after, array = "", "", None
    if isinstance(body, EnvelopeBody):
        before, after, array = body.before, body.after, body.array
    elif isinstance(body, PythonBody):
        before, after, array = "{name}(", ")", Between("[", "]") if body.listed else None
    if array:
        opening, closing = section.opener + call.opener + array.opener, array.closer + call.closer + section.closer
        yield Layout(opening, before, after, section.separator, closing)
        return
    before, after = call.opener + before, after + call.closer
    if not (messages := format.messages):
        yield Layout(section.opener, before, after, section.separator, section.closer)
        return
    separator = None if section.separator is None else messages.end + messages.start
    for header in messages.calls:
        yield Layout("", header + messages.body + section.opener + before, after + section.closer, separator, "")


def fill_holes(text: str, **holes: str) -> str:
    return HOLE.sub(lambda hole: holes[hole[1]], text)


def write_calls(format: Format, calls: Sequence[WrittenCall]) -> str:
    layout = next(layouts(format))
    return layout.opening + _join(format, layout, calls) + layout.closing


def write_lead(format: Format, earlier: Sequence[WrittenCall]) -> str:
    """A section's text up to where the call that follows `earlier` begins."""
    layout = next(layouts(format))
    if not earlier or layout.separator is None:
        return layout.opening
    return layout.opening + _join(format, layout, earlier) + layout.separator


def write_part(format: Format, part: str, name: str, index: int) -> str:
    """Fill the holes of a layout's `before` or `after`, for the call at `index`."""
    return fill_holes(part, name=name, index=str(index + format.first_index), id=f"call{index:05d}")


def write_arguments(body: CallBody, arguments: Mapping[str, Any]) -> str:
    if isinstance(body, TagsBody):
        return body.separator.join(_write_parameter(body, key, value) for key, value in arguments.items())
    if isinstance(body, LiteralBody):
        return write_literal(arguments, body.quote)
    if isinstance(body, PythonBody):
        return ", ".join(f"{key}={value!r}" for key, value in arguments.items())
    return json.dumps(arguments, ensure_ascii=False)


def stated_type(body: TagsBody, kind: str) -> str:
    """What the `{type}` hole says of a value of this JSON type."""
    return body.string_type if kind == "string" else body.other_type or kind.replace("integer", "number")


def reasoning_span(format: Format) -> Between | None:
    """What opens reasoning, and what closes it so that an answer or a call can follow."""
    if messages := format.messages:
        return Between(messages.reasoning + messages.body, messages.end + messages.start)
    return format.reasoning[0] if format.reasoning else None


def answer_span(format: Format) -> Between:
    """What opens and closes the answer. Either may be empty."""
    if messages := format.messages:
        return Between(messages.answer + messages.body, "")
    return format.answer or Between("", "")


def prompt_in_reasoning(format: Format) -> str:
    """The shortest end of a prompt that leaves the model inside its reasoning."""
    span = reasoning_span(format)
    return (format.messages.start if format.messages else "") + span.opener if span else ""


def prompt_after_reasoning(format: Format) -> str:
    """The shortest end of a prompt that closes reasoning and opens the answer."""
    span = reasoning_span(format)
    return (span.closer if span else "") + answer_span(format).opener


def prompt_in_answer(format: Format) -> str:
    """The shortest end of a prompt that opens the answer, with no reasoning before it."""
    return (format.messages.start if format.messages else "") + answer_span(format).opener


def _join(format: Format, layout: Layout, calls: Sequence[WrittenCall]) -> str:
    body, written = format.calls[0].call.body, []
    for index, (name, arguments) in enumerate(calls):
        before, after = (write_part(format, part, name, index) for part in (layout.before, layout.after))
        written.append(before + write_arguments(body, arguments) + after)
    lone = format.messages.start if format.messages else "\n"
    return (lone if layout.separator is None else layout.separator).join(written)


def _write_parameter(body: TagsBody, key: str, value: Any) -> str:
    text = value if isinstance(value, str) and not body.json_values else json.dumps(value, ensure_ascii=False)
    if body.quote and isinstance(value, str) and "<" in text:
        text = body.quote.opener + text + body.quote.closer
    return (
        fill_holes(body.opener, key=key, type=stated_type(body, kind_of(value)))
        + text
        + fill_holes(body.closer, key=key)
    )


def write_literal(value: Any, quote: str) -> str:
    """Write a value for a `LiteralBody`. Keys are sorted, as Gemma's template sorts them."""
    if isinstance(value, str):
        return quote + value + quote
    if isinstance(value, Mapping):
        members = (f"{key}:{write_literal(value[key], quote)}" for key in sorted(value, key=str.lower))
        return "{" + ",".join(members) + "}"
    if isinstance(value, list):
        return "[" + ",".join(write_literal(item, quote) for item in value) + "]"
    return json.dumps(value)
