"""The grammar of what may follow reasoning, in the model's own syntax."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

from llguidance import LLMatcher, regex_to_lark

from parsers.declaration import EnvelopeBody, Format, JsonBody
from parsers.header import HOLE, header
from parsers.writing.argument_rules import arguments_rule
from parsers.writing.lark import ANY_TEXT, Lark
from parsers.writing.layout import Layout, answer_span, layouts, reasoning_span
from parsers.writing.rules import either
from parsers.writing.schemas import Json, expressible_arguments, expressible_schema, has_grammar, without_grammars

_SPACE = r"/[ \n]{0,3}\n| {1,3}/?"
"""Four spaces before a call would make it a block of code."""
# A model that would go on in prose must be able to begin to. Else its newline commits it to one more call, for ever.
_FIRST_WORD_OF_PROSE = r"/[ \n]{0,4}([A-Za-z`#*-]{1,8})?/"
MOST_CALLS = 32
_CHARACTERS_A_TOOL = 1_000_000
_HOLES = {"index": "/[0-9]{1,4}/", "id": "/[A-Za-z0-9]{9}/"}


@dataclass(frozen=True)
class GrammarSpec:
    """What a turn may say. With neither `prose` nor `answer_schema`, it must call."""

    tools: Mapping[str, Json] = field(default_factory=dict)
    """Each permitted tool, with the schema of its arguments."""
    parallel: bool = True
    prose: bool = False
    answer_schema: Json | None = None


def announces_calls(format: Format) -> bool:
    """Whether a marker opens every call, so that a grammar can wait for it while prose goes by."""
    layout = next(layouts(format))
    return bool(format.messages or header(layout.opening + layout.before).tags)


def build_grammar(
    format: Format, demand: GrammarSpec, marker_ids: Mapping[str, int], answer_open: bool = False, begun: str = ""
) -> str:
    """`marker_ids` are the markers that are single tokens. `answer_open` says that the answer starts at once.

    `begun` is what the prompt holds of the first marker.
    """
    demand = replace(demand, tools=expressible_arguments(demand.tools))
    grammar = _build(format, demand, marker_ids, answer_open, begun)
    # JSON bodies hold the very schemas that were just compiled, unless a string has a grammar of its own.
    is_json = bool(demand.tools) and isinstance(format.calls[0].call.body, JsonBody | EnvelopeBody)
    is_checked = not demand.tools or (is_json and not any(map(has_grammar, demand.tools.values())))
    if is_checked or not LLMatcher.validate_grammar(grammar):
        return grammar

    def held(name: str, schema: Json) -> Json:
        for attempt in (schema, without_grammars(schema)):
            if not LLMatcher.validate_grammar(_build(format, GrammarSpec({name: attempt}), marker_ids, answer_open)):
                return attempt
        return {"type": "object"}

    # One schema that cannot be expressed in this syntax must not take the other tools' with it.
    tools = {name: held(name, schema) for name, schema in demand.tools.items()}
    return _build(format, replace(demand, tools=tools), marker_ids, answer_open, begun)


def _build(
    format: Format, demand: GrammarSpec, marker_ids: Mapping[str, int], answer_open: bool, begun: str = ""
) -> str:
    lark, answer = Lark(marker_ids), answer_span(format)
    opener = "" if answer_open else lark.markup(answer.opener.removeprefix(begun))
    options = []
    if demand.answer_schema is not None:
        options.append(
            f"{opener} {lark.json(without_grammars(expressible_schema(demand.answer_schema)))} "
            f"{lark.markup(answer.closer)}"
        )
    if demand.tools:
        empty_answer = f"{opener} {lark.markup(answer.closer)}" if format.always_answers else ""
        body = format.calls[0].call.body
        arguments = {
            name: arguments_rule(lark, body, schema, _CHARACTERS_A_TOOL) for name, schema in demand.tools.items()
        }
        runs = [_Run(lark, format, layout, arguments, demand.parallel) for layout in layouts(format)]
        calls = either(run.rule() for run in runs)
        if not demand.prose or format.messages or format.answer:
            trails = demand.parallel and not (demand.prose or format.messages or format.answer)
            first = either(run.rule(begun=begun) for run in runs) if begun else calls
            options.append(f"{empty_answer} {first} {_FIRST_WORD_OF_PROSE if trails else ''}")
        if demand.prose:
            options += _prose(lark, format, opener, calls, runs[0])
    elif demand.prose:
        # With no tool to call, prose is asked for only of a model that has just tried to call one.
        layout = next(layouts(format))
        call_start = regex_to_lark(re.escape((layout.opening + layout.before).lstrip()[0]))
        text = rf"/\s{{0,4}}[^\s{call_start}](?s:.*)/"
        options.append(f"{opener} {lark.up_to(answer.closer, text) if answer.closer else text}")
    spaced = not (format.messages or answer_open or begun or (demand.prose and not format.answer))
    ends = [lark.markup(end) for end in format.ends if format.always_answers and end not in marker_ids]
    return lark.text(f"{_SPACE if spaced else ''} {either(options)} {either([*ends, ''])}")


def _prose(lark: Lark, format: Format, opener: str, calls: str, run: "_Run") -> Sequence[str]:
    """Free text, alone or with calls after it."""
    if messages := format.messages:
        span = reasoning_span(format)
        assert span
        preamble = messages.calls[0].partition(" to=")[0] or messages.answer
        return [f"{opener} {ANY_TEXT}", f"{lark.markup(preamble + messages.body)} {lark.up_to(span.closer)} {calls}"]
    if format.answer:
        return [f"{opener} {lark.up_to(format.answer.closer)} ({_SPACE} {calls})?"]
    return [f"{run.rule(after_prose=True)}* {ANY_TEXT}"]


class _Run:
    def __init__(
        self, lark: Lark, format: Format, layout: Layout, arguments: Mapping[str, str], parallel: bool
    ) -> None:
        """`arguments` has the rule for each tool's."""
        self._lark, self._format, self._layout = lark, format, layout
        self._arguments, self._parallel = arguments, parallel

    def rule(self, after_prose: bool = False, begun: str = "") -> str:
        lark, layout, format = self._lark, self._layout, self._format
        head = layout.opening + layout.before
        head, lead = head if format.messages else head.lstrip().removeprefix(begun), ""
        if after_prose:
            trigger = header(head).tags[0] if head.startswith(header(head).tags[:1]) else header(head).trigger
            head, lead = head.removeprefix(trigger), lark.up_to(trigger)
        more = ""
        # After prose, a call that ends as a run does is a run of its own, so that prose may follow it.
        repeats_itself = after_prose and (layout.separator or "").startswith(layout.closing)
        if self._parallel and layout.separator is not None and not repeats_itself:
            # As one literal, because the lexer cannot back out of the closing when both begin alike.
            more = f"{self._call(layout.separator + layout.before)}{{0,{MOST_CALLS - 1}}}"
        return lark.rule(f"{lead} {self._call(head)} {more} {lark.markup(layout.closing)}")

    def _call(self, before: str) -> str:
        # The engine samples the stop token itself, once the grammar is satisfied.
        after = "" if self._layout.after in self._format.ends else self._layout.after
        calls = (
            f"{self._filled(before, name)} {arguments} {self._filled(after, name)}"
            for name, arguments in self._arguments.items()
        )
        return self._lark.rule(either(calls))

    def _filled(self, text: str, name: str) -> str:
        holes = {**_HOLES, "name": self._lark.quoted(name)}
        return " ".join(holes[part] if at % 2 else self._lark.markup(part) for at, part in enumerate(HOLE.split(text)))
