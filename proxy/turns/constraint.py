"""The constraint for the bundled engine: which grammar the policy needs, and where reasoning ends and it begins."""

import hashlib
import json
from dataclasses import replace
from functools import partial

from cachetools import LRUCache

from engine_adapter import Constraint
from parsers import (
    Format,
    GrammarSpec,
    Position,
    announces_calls,
    answer_span,
    begun_call,
    build_grammar,
    position_after,
    reasoning_span,
)
from proxy.model import Model
from proxy.offload import in_thread
from proxy.turns.policy import Policy

_ANY_ARGUMENTS = {"type": "object"}
_CACHED_CHARACTERS = 16_000_000
_grammars = LRUCache[object, str](_CACHED_CHARACTERS, lambda grammar: min(len(grammar) + 4096, _CACHED_CHARACTERS))


def first_grammar_spec(policy: Policy, format: Format) -> GrammarSpec | None:
    """The grammar for the first generation. None if the model may write anything."""
    tools = {name: policy.schemas[name] for name in policy.permitted} if format.calls else {}
    if policy.required:
        return GrammarSpec(tools, policy.parallel)
    # With both tools and an output schema, the model starts free. Otherwise one that wants prose makes up a call.
    if policy.answers_only_in_json:
        return GrammarSpec(answer_schema=policy.answer_schema)
    if policy.strict.keys() & tools.keys() and announces_calls(format):
        # Prose is free, but once the model opens a call to a strict tool, the grammar enforces its schema.
        schemas = {name: schema if name in policy.strict else _ANY_ARGUMENTS for name, schema in tools.items()}
        return GrammarSpec(schemas, policy.parallel, prose=True)
    return None


async def constraint_for(
    model: Model, spec: GrammarSpec, prompt: str, may_reason: bool, budget: int | None
) -> Constraint:
    """`budget` is the most tokens of reasoning."""
    format = model.format
    span, position = reasoning_span(format), position_after(format, prompt)
    if position is Position.AFTER_ANSWER:
        format = replace(format, always_answers=False)
    starts_json = spec.answer_schema is not None and not (may_reason or answer_span(format).opener)
    begun = begun_call(format, prompt)
    grammar = await _grammar(model, format, spec, starts_json or position is Position.ANSWER, begun)
    if span is None or not may_reason:
        return Constraint(grammar)

    async def ids(*texts: str) -> list[list[int]]:
        return [list(await model.codec.encode(text, {}, continues=True)) for text in dict.fromkeys(texts)]  # type: ignore[arg-type]

    if format.messages:
        openers, closers = await ids(span.opener), await ids(span.closer)
    else:
        # A model may write a line break before its opener. The first closer is the one that the engine can write.
        openers = await ids(*(lead + each.opener.strip() for each in format.reasoning for lead in ("", "\n")))
        closers = await ids(span.closer.rstrip(), *(each.closer.strip() for each in format.reasoning))
    return Constraint(grammar, "reasoning" if position is Position.REASONING else "undecided", openers, closers, budget)


async def _grammar(model: Model, format: Format, spec: GrammarSpec, answer_open: bool, begun: str) -> str:
    markers = model.codec.vocabulary.markers
    key = format, tuple(markers), hashlib.sha256(json.dumps(vars(spec)).encode()).digest(), answer_open, begun
    if (grammar := _grammars.get(key)) is None:
        ids = {text: id for id, text in markers.items()}
        grammar = _grammars[key] = await in_thread(partial(build_grammar, format, spec, ids, answer_open, begun))
    return grammar
