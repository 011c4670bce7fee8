"""What we ask of an engine that can hold a model to a grammar."""

import asyncio
import hashlib
import json
from dataclasses import replace

from cachetools import LRUCache

from engine_adapter.contract import Constraint
from parsers import Format
from parsers.lexicon import lexicon
from parsers.writing.grammar import Demand, announces_calls, build_grammar
from parsers.writing.layout import answer_span, reasoning_span
from proxy.model import Model
from proxy.prompting.prompt import leaves_reasoning_open
from proxy.turns.policy import Policy

_CACHED_CHARACTERS = 16_000_000
_grammars = LRUCache[object, str](_CACHED_CHARACTERS, lambda grammar: min(len(grammar) + 4096, _CACHED_CHARACTERS))


def demand_of(policy: Policy, format: Format) -> Demand | None:
    """None if the model may say anything."""
    tools = {name: policy.schemas[name] for name in policy.permitted} if format.calls else {}
    if policy.required or policy.answer_schema is not None:
        return Demand(tools, policy.parallel, answer_schema=policy.answer_schema)
    if policy.strict.keys() & tools.keys() and announces_calls(format):
        return Demand(tools, policy.parallel, prose=True)
    return None


async def constraint_for(model: Model, demand: Demand, prompt: str, may_reason: bool, budget: int | None) -> Constraint:
    format, span, answer = model.format, reasoning_span(model.format), answer_span(model.format)
    if format.always_answers and prompt.endswith(answer.closer):
        format = replace(format, always_answers=False)
    answer_open = bool(answer.opener) and prompt.endswith(answer.opener)
    grammar = await _grammar(model, format, demand, answer_open)
    closed = prompt.rstrip().endswith(tuple(lexicon(format).reasoning_closers)) or answer_open
    reasoning = leaves_reasoning_open(model, prompt)
    if span is None or not (reasoning or (may_reason and not closed)):
        return Constraint(grammar)

    async def ids(*texts: str) -> list[list[int]]:
        return [list(await model.codec.encode(text, {}, continues=True)) for text in dict.fromkeys(texts)]  # type: ignore[arg-type]

    if format.messages:
        openers, closers = await ids(span.opener), await ids(span.closer)
    else:
        openers = await ids(*(lead + each.opener.strip() for each in format.reasoning for lead in ("", "\n")))
        closers = await ids(span.closer.rstrip(), *(each.closer.strip() for each in format.reasoning))
    return Constraint(grammar, "reasoning" if reasoning else "undecided", openers, closers, budget)


async def _grammar(model: Model, format: Format, demand: Demand, answer_open: bool) -> str:
    markers = model.codec.vocabulary.markers
    key = format, tuple(markers), hashlib.sha256(json.dumps(vars(demand)).encode()).digest(), answer_open
    if (grammar := _grammars.get(key)) is None:
        ids = {text: id for id, text in markers.items()}
        grammar = _grammars[key] = await asyncio.to_thread(build_grammar, format, demand, ids, answer_open)
    return grammar
