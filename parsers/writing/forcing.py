"""Making a model call with no help from its sampler: we write the beginning of the call for it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from parsers.declaration import EnvelopeBody, Format, JsonBody
from parsers.writing.layout import WrittenCall, layouts, write_lead, write_part
from parsers.writing.schemas import Json, expressible_arguments


@dataclass(frozen=True)
class Forcing:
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
) -> Forcing:
    """Through the name, if there is only one tool."""
    layout, call, index = next(layouts(format)), format.calls[0].call, len(earlier)
    body, opener_has_name = call.body, "{name}" in call.opener
    schema, closing = None, ""
    if len(tools) == 1:
        (name,) = tools
        opener = write_part(format, layout.before, name, index)
        if with_schema and isinstance(body, JsonBody | EnvelopeBody):
            schema = expressible_arguments(tools)[name]
            closing = write_part(format, layout.after, name, index) + layout.closing
    elif isinstance(body, EnvelopeBody) and (with_schema or layout.opening or call.opener) and not opener_has_name:
        opener = write_part(format, layout.before.removesuffix(body.before), "", index)
        if with_schema:
            schema, closing = _any_envelope(body, tools), layout.after.removeprefix(body.after) + layout.closing
    else:
        opener = write_part(format, layout.before.partition("{name}")[0], "", index)
    # A space belongs to the token after it, so a prompt that ends in one is unlike any that the model has seen.
    lead, alone = ((write_lead(format, calls) + opener).rstrip(" ") for calls in (earlier, ()))
    return Forcing(lead, alone, schema, closing)


def is_whole_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _any_envelope(body: EnvelopeBody, tools: Mapping[str, Json]) -> Json:
    envelopes, definitions = [], dict[str, Json]()
    for name, arguments in expressible_arguments(tools).items():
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
