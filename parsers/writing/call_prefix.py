"""Making a model call with no help from its sampler: we write the beginning of the call for it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from parsers.declaration import EnvelopeBody, Format, JsonBody
from parsers.schema.extensions import has_grammar, has_rare_format, without_grammars
from parsers.schema.tidy import tidy_arguments
from parsers.schema.walk import Json
from parsers.writing.argument_rules import arguments_rule
from parsers.writing.gbnf import Gbnf
from parsers.writing.layout import WrittenCall, layouts, write_lead, write_part
from parsers.writing.rules import either
from parsers.writing.schemas import expressible_arguments

_MAX_CHARACTERS_PER_TOOL, _MAX_GRAMMAR_CHARACTERS = 100_000, 600_000


@dataclass(frozen=True)
class CallPrefix:
    lead: str
    """The run up to this call's opener, with the sound calls that came before."""
    alone: str
    """The same for a run with no earlier calls, which leaves a session in the same state."""
    schema: Json | None = None
    """What the model writes next, for a server that can hold it to a schema."""
    closing: str = ""
    """What such a server will then not let the model write."""
    grammar: str | None = None
    """In place of `schema`: GBNF for all that the model writes next, through the closers of the call and its run."""


def force_call(
    format: Format,
    tools: Mapping[str, Json],
    earlier: Sequence[WrittenCall],
    with_schema: bool,
    with_grammar: bool = False,
) -> CallPrefix:
    """Through the name, if there is only one tool.

    A schema is preferred where it says it all, since it asks no grammar engine to match a special token.
    """
    layout, call, index = next(layouts(format)), format.calls[0].call, len(earlier)
    body, opener_has_name = call.body, "{name}" in call.opener
    if with_grammar and any(has_grammar(each) or has_rare_format(each) for each in tools.values()):
        with_schema = False
    schema, closing, name = None, "", ""
    if len(tools) == 1:
        (name,), head = tools, layout.before
        if with_schema and isinstance(body, JsonBody | EnvelopeBody):
            schema = without_grammars(expressible_arguments(tools)[name])
            closing = write_part(format, layout.after, name, index) + layout.closing
    elif isinstance(body, EnvelopeBody) and (with_schema or layout.opening or call.opener) and not opener_has_name:
        head = layout.before.removesuffix(body.before)
        if with_schema:
            schema, closing = (
                _schema_for_any_envelope(body, tools),
                layout.after.removeprefix(body.after) + layout.closing,
            )
    else:
        head = layout.before.partition("{name}")[0]
    opener = write_part(format, head, name, index)
    # A space belongs to the token after it, so a prompt that ends in one is unlike any that the model has seen.
    written = write_lead(format, earlier) + opener
    lead, alone = written.rstrip(" "), (write_lead(format, ()) + opener).rstrip(" ")
    grammar = None
    if with_grammar and schema is None:
        grammar = _grammar_for_rest_of_call(
            format, tools, written[len(lead) :] + layout.before.removeprefix(head), index
        )
    return CallPrefix(lead, alone, schema, closing, grammar)


def _grammar_for_rest_of_call(format: Format, tools: Mapping[str, Json], before: str, index: int) -> str:
    rules, layout, calls = Gbnf(), next(layouts(format)), []
    # The engine samples the stop token itself, once the grammar is satisfied.
    after = "" if layout.after in format.ends else layout.after
    allowance = min(_MAX_CHARACTERS_PER_TOOL, _MAX_GRAMMAR_CHARACTERS // len(tools))
    for name, schema in tools.items():
        arguments = arguments_rule(rules, format.calls[0].call.body, tidy_arguments(schema), allowance)
        start, end = (rules.markup(write_part(format, part, name, index)) for part in (before, after + layout.closing))
        calls.append(f"{start} {arguments} {end}")
    return rules.text(rules.rule(either(calls)))


def is_whole_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _schema_for_any_envelope(body: EnvelopeBody, tools: Mapping[str, Json]) -> Json:
    envelopes, definitions = [], dict[str, Json]()
    for name, arguments in expressible_arguments(tools).items():
        arguments = without_grammars(arguments)
        definitions |= arguments.pop("$defs", {})
        members = {
            key.replace("{name}", name): arguments if role is None else {"const": name}
            for key, role in body.keys.items()
            if role in (None, "{name}")
        }
        envelopes.append(
            {"type": "object", "properties": members, "required": [*members], "additionalProperties": False}
        )
    return {"anyOf": envelopes} | ({"$defs": definitions} if definitions else {})
