"""The bundled engine's grammar for what may follow reasoning, in the model's own syntax."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from parsers.declaration import EnvelopeBody, Format, JsonBody
from parsers.delimiter import HOLE, delimiter
from parsers.schema.special_keywords import has_grammar, without_grammars
from parsers.schema.walk import Json
from parsers.writing.argument_rules import arguments_rule
from parsers.writing.lark import ANY_TEXT, Lark, lark_regex
from parsers.writing.layout import Layout, answer_span, layouts, reasoning_span
from parsers.writing.rules import either
from parsers.writing.schemas import expressible_arguments, expressible_schema, grammar_error

_SPACE = r"/[ \n]{0,3}\n| {1,3}/?"
"""The whitespace that may come before a call. Four spaces would make the call a block of code."""
# After a call, a model must be able to begin a word of prose and then stop. Otherwise the newline that it writes first
# commits it to one more call, again and again.
_FIRST_WORD_OF_PROSE = r"/[ \n]{0,4}([A-Za-z`#*-]{1,8})?/"
MAX_CALLS = 32
_MAX_CHARACTERS_PER_TOOL = 1_000_000
_HOLES = {"index": "/[0-9]{1,4}/", "id": "/[A-Za-z0-9]{9}/"}


@dataclass(frozen=True)
class GrammarSpec:
    """What a turn may say. With neither `prose` nor `answer_schema`, it must call a tool."""

    tools: Mapping[str, Json] = field(default_factory=dict)
    """Each permitted tool, with the schema of its arguments."""
    parallel: bool = True
    """Whether there may be more than one call."""
    prose: bool = False
    """Whether the turn may be free text, alone or before its calls."""
    answer_schema: Json | None = None
    """The schema of a JSON answer, which the turn may give in place of calls."""


def announces_calls(format: Format) -> bool:
    """Whether a marker opens every call, so that a grammar can wait for it while prose goes by."""
    layout = next(layouts(format))
    return bool(format.messages or delimiter(layout.opening + layout.before).tags)


def build_grammar(
    format: Format, spec: GrammarSpec, marker_ids: Mapping[str, int], answer_open: bool = False, begun: str = ""
) -> str:
    """A Lark grammar for llguidance.

    `marker_ids` are the markers that are single tokens. `answer_open` says that the prompt has opened the answer, and
    `begun` is as much of the first marker as the prompt holds.
    """
    spec = replace(spec, tools=expressible_arguments(spec.tools))
    grammar = _build(format, spec, marker_ids, answer_open, begun)
    # A JSON body embeds the very schemas that were just compiled, unless a string has a grammar of its own.
    is_json = bool(spec.tools) and isinstance(format.calls[0].call.body, JsonBody | EnvelopeBody)
    is_checked = not spec.tools or (is_json and not any(map(has_grammar, spec.tools.values())))
    if is_checked or not grammar_error(grammar):
        return grammar

    def compilable(name: str, schema: Json) -> Json:
        for candidate in (schema, without_grammars(schema)):
            if not grammar_error(_build(format, GrammarSpec({name: candidate}), marker_ids, answer_open)):
                return candidate
        return {"type": "object"}

    # One schema that cannot be expressed in this syntax must not take the other tools' with it.
    tools = {name: compilable(name, schema) for name, schema in spec.tools.items()}
    return _build(format, replace(spec, tools=tools), marker_ids, answer_open, begun)


def _build(format: Format, spec: GrammarSpec, marker_ids: Mapping[str, int], answer_open: bool, begun: str = "") -> str:
    lark, answer = Lark(marker_ids), answer_span(format)
    opener = "" if answer_open else lark.markup(answer.opener.removeprefix(begun))
    options = []
    if spec.answer_schema is not None:
        options.append(
            f"{opener} {lark.json(without_grammars(expressible_schema(spec.answer_schema)))} "
            f"{lark.markup(answer.closer)}"
        )
    if spec.tools:
        empty_answer = f"{opener} {lark.markup(answer.closer)}" if format.always_answers else ""
        body = format.calls[0].call.body
        arguments = {
            name: arguments_rule(lark, body, schema, _MAX_CHARACTERS_PER_TOOL) for name, schema in spec.tools.items()
        }
        sections = [_SectionRules(lark, format, layout, arguments, spec.parallel) for layout in layouts(format)]
        calls = either(section.rule() for section in sections)
        if not spec.prose or format.messages or format.answer:
            prose_may_follow = spec.parallel and not (spec.prose or format.messages or format.answer)
            first = either(section.rule(begun=begun) for section in sections) if begun else calls
            options.append(f"{empty_answer} {first} {_FIRST_WORD_OF_PROSE if prose_may_follow else ''}")
        if spec.prose:
            options += _prose_options(lark, format, opener, calls, sections[0])
    elif spec.prose:
        # With no tool to call, prose is asked for only of a model that has just tried to call one.
        layout = next(layouts(format))
        call_start = lark_regex(re.escape((layout.opening + layout.before).lstrip()[0]))
        text = rf"/\s{{0,4}}[^\s{call_start}](?s:.*)/"
        options.append(f"{opener} {lark.up_to(answer.closer, text) if answer.closer else text}")
    spaced = not (format.messages or answer_open or begun or (spec.prose and not format.answer))
    ends = [lark.markup(end) for end in format.ends if format.always_answers and end not in marker_ids]
    return lark.text(f"{_SPACE if spaced else ''} {either(options)} {either([*ends, ''])}")


def _prose_options(lark: Lark, format: Format, opener: str, calls: str, section: "_SectionRules") -> Sequence[str]:
    """The options for free text, alone or with calls after it."""
    if messages := format.messages:
        span = reasoning_span(format)
        assert span
        preamble = messages.calls[0].partition(" to=")[0] or messages.answer
        return [f"{opener} {ANY_TEXT}", f"{lark.markup(preamble + messages.body)} {lark.up_to(span.closer)} {calls}"]
    if format.answer:
        return [f"{opener} {lark.up_to(format.answer.closer)} ({_SPACE} {calls})?"]
    return [f"{section.rule(after_prose=True)}* {ANY_TEXT}"]


class _SectionRules:
    """Builds the rule for a section of calls in one layout."""

    def __init__(
        self, lark: Lark, format: Format, layout: Layout, arguments: Mapping[str, str], parallel: bool
    ) -> None:
        """`arguments` has the rule for each tool's arguments."""
        self._lark, self._format, self._layout = lark, format, layout
        self._arguments, self._parallel = arguments, parallel

    def rule(self, after_prose: bool = False, begun: str = "") -> str:
        """With `after_prose`, the rule begins with any text up to the section's first marker."""
        lark, layout, format = self._lark, self._layout, self._format
        head = layout.opening + layout.before
        if not format.messages:
            head = head.lstrip().removeprefix(begun)
        lead = ""
        if after_prose:
            trigger = delimiter(head).tags[0] if head.startswith(delimiter(head).tags[:1]) else delimiter(head).trigger
            head, lead = head.removeprefix(trigger), lark.up_to(trigger)
        more = ""
        # If the separator begins with the section's closing, each call is a section, so that prose may follow any.
        repeats_itself = after_prose and (layout.separator or "").startswith(layout.closing)
        if self._parallel and layout.separator is not None and not repeats_itself:
            # The separator and the opener are one literal, since the lexer could not back out of a closing that begins
            # alike.
            more = f"{self._call(layout.separator + layout.before)}{{0,{MAX_CALLS - 1}}}"
        return lark.rule(f"{lead} {self._call(head)} {more} {lark.markup(layout.closing)}")

    def _call(self, before: str) -> str:
        # The engine samples the stop token itself, once the grammar is satisfied.
        after = "" if self._layout.after in self._format.ends else self._layout.after
        calls = (
            f"{self._with_holes_filled(before, name)} {arguments} {self._with_holes_filled(after, name)}"
            for name, arguments in self._arguments.items()
        )
        return self._lark.rule(either(calls))

    def _with_holes_filled(self, text: str, name: str) -> str:
        holes = {**_HOLES, "name": self._lark.quoted(name)}
        return " ".join(holes[part] if at % 2 else self._lark.markup(part) for at, part in enumerate(HOLE.split(text)))
