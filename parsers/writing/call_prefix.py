"""Forcing a call on a server whose sampler we do not control: we write the call's opening, and the model goes on."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from parsers.declaration import EnvelopeBody, Format, JsonBody
from parsers.schema.special_keywords import has_grammar, has_rare_format, without_grammars
from parsers.schema.tidy import tidy_arguments
from parsers.schema.walk import Json
from parsers.writing.argument_rules import arguments_rule
from parsers.writing.gbnf import Gbnf
from parsers.writing.layout import WrittenCall, layouts, write_lead, write_part
from parsers.writing.rules import either
from parsers.writing.schemas import expressible_arguments

_MAX_CHARACTERS_PER_TOOL = 100_000
_MAX_GRAMMAR_CHARACTERS = 600_000


@dataclass(frozen=True)
class CallPrefix:
    """The opening of a call that we write for the model, and the constraint on what the model writes next."""

    lead: str
    """The text to put after the prompt: the section so far, with its earlier calls, through this call's opening."""
    without_earlier_calls: str
    """`lead` without the earlier calls. Feeding it brings a new session to the same state, and repeats no call."""
    schema: Json | None = None
    """The JSON that the model must write next, for a server that can enforce a schema."""
    closing: str = ""
    """The closers that `schema` keeps the model from writing, which we add afterwards."""
    grammar: str | None = None
    """In place of `schema`, GBNF for the rest of the call, through its closer and its section's."""


def force_call(
    format: Format,
    tools: Mapping[str, Json],
    earlier: Sequence[WrittenCall],
    with_schema: bool,
    with_grammar: bool = False,
) -> CallPrefix:
    """The prefix that makes a model call one of `tools`, after the valid calls in `earlier`.

    With one tool, the prefix includes its name. `with_schema` and `with_grammar` say what the server can enforce. A
    schema is preferred where it can say everything, since it asks no grammar engine to match a special token.
    """
    layout, call = next(layouts(format)), format.calls[0].call
    body, index = call.body, len(earlier)
    has_marker = bool(layout.opening or call.opener)
    if with_grammar and any(has_grammar(each) or has_rare_format(each) for each in tools.values()):
        with_schema = False
    # `head` is as much of the text before the arguments as we write ourselves.
    schema, closing, name = None, "", ""
    if len(tools) == 1:
        (name,) = tools
        head = layout.before
        if with_schema and isinstance(body, JsonBody | EnvelopeBody):
            schema = without_grammars(expressible_arguments(tools)[name])
            closing = write_part(format, layout.after, name, index) + layout.closing
    elif isinstance(body, EnvelopeBody) and "{name}" not in call.opener and (with_schema or has_marker):
        # The model writes the whole envelope, and so chooses the tool.
        head = layout.before.removesuffix(body.before)
        if with_schema:
            schema = _schema_for_any_envelope(body, tools)
            closing = layout.after.removeprefix(body.after) + layout.closing
    else:
        # We stop before the name, so that the model chooses the tool.
        head = layout.before.partition("{name}")[0]
    opener = write_part(format, head, name, index)
    written = write_lead(format, earlier) + opener
    # A space belongs to the token after it, so a prompt that ends in one is unlike any that the model has seen.
    lead = written.rstrip(" ")
    without_earlier_calls = (write_lead(format, ()) + opener).rstrip(" ")
    grammar = None
    if with_grammar and schema is None:
        unwritten = written[len(lead) :] + layout.before.removeprefix(head)
        grammar = _grammar_for_rest_of_call(format, tools, unwritten, index)
    return CallPrefix(lead, without_earlier_calls, schema, closing, grammar)


def _grammar_for_rest_of_call(format: Format, tools: Mapping[str, Json], before: str, index: int) -> str:
    """`before` is the part of the text before the arguments that the prefix leaves to the model."""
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
    """Whether the text is one complete JSON value, as it is once a model has satisfied a schema."""
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _schema_for_any_envelope(body: EnvelopeBody, tools: Mapping[str, Json]) -> Json:
    """The schema of an envelope that names any one of the tools, and holds that tool's arguments."""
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
