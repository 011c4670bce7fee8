"""The two-phase constraint, mostly with a model that wants to stop at every position."""

import asyncio
import json
import random
import threading

import pytest
import torch

from engine_adapter.contract import Constraint
from engine_adapter.local import sampler
from engine_adapter.local.constraints import grammars
from engine_adapter.local.constraints.guide import MAX_MASKED_STOPS, GrammarError, Guide
from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.drafters.grammar_drafter import GrammarDrafter
from engine_adapter.local.engine import Engine
from engine_adapter.local.runners.base import Runner, RunnerOutput, StepLimits
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import tiny
from tests.engine_adapter.local.tiny import CALL, CALL_END, EOS, THINK, UNTHINK, WIDTH

TOKENIZER = tiny.tokenizer()
VOCABULARY = ModelVocabulary(TOKENIZER.backend_tokenizer, WIDTH)
STOPS = frozenset({EOS, CALL_END})
SCHEMA = {
    "type": "object",
    "properties": {"weather": {"enum": ["calm", "wind"]}, "boats": {"type": "integer", "minimum": 0, "maximum": 99}},
    "required": ["weather", "boats"],
    "additionalProperties": False,
    "x-guidance": {"whitespace_flexible": False},
}
GRAMMAR = f"start: <[{CALL}]> %json {json.dumps(SCHEMA)}"


def ids(text):
    return TOKENIZER.encode(text)


THOUGHT = ids("The keeper lit the lamp")
ANSWER = [CALL, *(id for piece in ('{"', "weather", '":"', "calm", '","', "boats", '":3}') for id in ids(piece))]


class Spy:
    """A real matcher that remembers every token that it was ever given, and those that it still holds."""

    def __init__(self, grammar):
        self.matcher, self.given, self.held = grammars.compile_grammar(grammar, VOCABULARY.for_grammars), [], []

    def consume_tokens(self, tokens):
        self.given += tokens
        self.held += tokens
        return self.matcher.consume_tokens(tokens)

    def rollback(self, count):
        del self.held[-count:]
        return self.matcher.rollback(count)

    def __getattr__(self, name):
        return getattr(self.matcher, name)


def guided(grammar=GRAMMAR, phase="reasoning", stops=STOPS, **fields):
    constraint = Constraint(grammar, phase, **{"openers": [[THINK]], "closers": [[UNTHINK]]} | fields)
    spy = Spy(grammar)
    return Guide(constraint, spy, VOCABULARY, stops), spy


def allowed(guide):
    (mask,) = guide.masks([])
    return {id for id in range(WIDTH) if mask >> id & 1}


class Quitter(Runner):
    """Prefers a stop id from `eager_from` on. Its second choice at each position is the script's token."""

    paged, can_rewind, limits = False, True, StepLimits(256, 128, 256)

    def __init__(self, script, eager_from=0):
        self.script, self.eager_from, self.device = script, eager_from, torch.device("cpu")

    def logits(self, position):
        logits = torch.randn(WIDTH, generator=torch.Generator().manual_seed(position))
        logits[self.script[position : position + 1]] = 30.0
        logits[sorted(STOPS)] = 60.0 if position >= self.eager_from else 0.0
        return logits

    def run(self, chunks):
        return RunnerOutput(torch.stack([self.logits(at) for c in chunks for at in range(c.end - c.rows, c.end)]))


class Oracle(Drafter):
    name, prior = "oracle", 1.0

    def __init__(self, script):
        self.script = script

    def propose(self, wanted):
        return {each: self.script[len(tiny.output(each)) :][:count] for each, count in wanted.items()}


def engine_for(runner, *drafters, longest=31):
    return Engine(runner, 64, 8, drafters, longest)


def sequence_for(guide, **settings):
    return Sequence([9], SamplingParams(100, STOPS, **settings), guide)


@pytest.fixture
def patient(monkeypatch):
    monkeypatch.setattr("engine_adapter.local.constraints.guide.MAX_MASKED_STOPS", 1000)


@pytest.mark.usefixtures("patient")
@pytest.mark.parametrize("longest", range(12))
def test_no_row_stops_before_the_call_is_complete(longest):
    """Drafts of every length put each position in a plain row, a draft row and the bonus row."""
    script = [*THOUGHT, UNTHINK, *ANSWER]
    engine = engine_for(Quitter(script), Oracle(script), longest=longest)
    guides = [guided() for _ in range(3)]
    choices = [sequence_for(guide, temperature=1, seed=seed) for seed, (guide, _) in enumerate(guides)]
    free = sequence_for(None)
    *steps, free_steps = tiny.finish(engine, [*choices, free])

    for choice, (_, spy), own_steps in zip(choices, guides, steps, strict=True):
        *tokens, last = tiny.output(choice)
        assert tokens == script and last in STOPS
        assert all(len(step) == longest + 1 for step in own_steps[:-1]), "drafting stays on, inside the call too"
        assert spy.held == ANSWER
        assert set(spy.given) == set(ANSWER)
    assert free_steps == [[EOS]]


@pytest.mark.usefixtures("patient")
def test_reasoning_masks_only_the_stop_ids_and_a_draft_is_constrained_from_the_token_after_it(monkeypatch):
    seen, draw = [], sampler._draw
    monkeypatch.setattr(sampler, "_draw", lambda scores, *rest: seen.append(scores.clone()) or draw(scores, *rest))
    script = [*THOUGHT, UNTHINK, *THOUGHT]
    model = Quitter(script)
    engine = engine_for(model, Oracle(script))
    engine.add(sequence_for(guided()[0]))
    (update,) = engine.step()

    assert update.tokens == [*THOUGHT, UNTHINK, CALL]
    for position in range(len(THOUGHT) + 1):
        assert torch.equal(seen[0][position], model.logits(position).index_fill(0, torch.tensor([*STOPS]), -torch.inf))
    assert seen[0][len(THOUGHT) + 1].isfinite().nonzero().tolist() == [[CALL]]


@pytest.mark.parametrize("longest", [0, 1, 2, 31])
def test_reasoning_is_closed_for_a_model_that_keeps_trying_to_stop(longest):
    script, closer = THOUGHT * 9, [*ids("\n"), UNTHINK]
    engine = engine_for(Quitter(script, eager_from=2), GrammarDrafter(), Oracle(script), longest=longest)
    sequence = sequence_for(guided(closers=[closer, [UNTHINK]])[0])
    tiny.finish(engine, [sequence])
    output, thought = tiny.output(sequence), 2 + MAX_MASKED_STOPS
    assert output[: thought + 3] == [*script[:thought], *closer, CALL]
    assert json.loads(TOKENIZER.decode(output[thought + 3 : -1])).keys() == {"weather", "boats"}


@pytest.mark.parametrize("longest", [0, 2, 31])
@pytest.mark.parametrize("budget", [0, 1, 4])
def test_reasoning_is_closed_when_its_budget_is_spent(budget, longest):
    script = [THINK, *THOUGHT * 9]
    engine = engine_for(Quitter(script, eager_from=99), GrammarDrafter(), Oracle(script), longest=longest)
    sequence = sequence_for(guided(phase="undecided", closers=[[7, 8, UNTHINK]], budget=budget)[0])
    tiny.finish(engine, [sequence])
    assert tiny.output(sequence)[: budget + 5] == [THINK, *THOUGHT[:budget], 7, 8, UNTHINK, CALL]


def test_a_closer_that_the_model_began_is_finished_and_not_begun_again():
    guide, _ = guided(closers=[[7, 8, 9]], budget=3)
    for token in (20, 7, 8):
        guide.advance(token)
    assert guide.forced() == [9]


def test_while_undecided_the_grammar_and_every_live_opener_are_allowed():
    (a,), (b,), (c,) = ids("#"), ids("$"), ids("%")
    grammar = f'start: <[{CALL}]> "#" "%"'
    guide, spy = guided(grammar, "undecided", openers=[[CALL, a, b], [THINK, b]])
    assert allowed(guide) == {CALL, THINK}
    guide.advance(CALL)
    guide.advance(a)
    assert allowed(guide) == {b, c}
    assert guide.masks([c])[1] == sum(1 << id for id in STOPS)
    guide.advance(b)
    assert spy.held == [] and allowed(guide) == set(range(WIDTH)) - STOPS
    guide.advance(UNTHINK)
    assert allowed(guide) == {CALL}

    guide, _ = guided(grammar, "undecided", openers=[[THINK, b]])
    guide.advance(THINK)
    assert allowed(guide) == {b}


def test_a_grammar_of_free_text_may_end_at_once_and_holds_no_added_token():
    guide, _ = guided(f'start: TEXT (<[{CALL}]> "{{}}")?\nTEXT: /(.|\\n)*/', "undecided")
    assert allowed(guide) & set(range(5)) == {EOS, CALL_END, THINK, CALL}
    guide.advance(THOUGHT[0])
    assert allowed(guide) & set(range(5)) == {EOS, CALL_END, CALL}
    assert not allowed(guide) & set(range(len(TOKENIZER), WIDTH))
    guide.advance(CALL)
    assert not allowed(guide) & STOPS


def test_text_is_never_forced_as_an_added_token():
    text = "a [CALL] <think><|end|> b"
    guide, _ = guided(f'start: "{text}" <[{THINK}]>', "grammar")
    *spelled, last = guide.forced()
    assert last == THINK and min(spelled) >= 5 and TOKENIZER.decode(spelled) == text


def test_a_stop_id_comes_only_where_the_grammar_names_it_or_may_end():
    guide, _ = guided(f'start: "#" <[{CALL_END}]>', "grammar")
    guide.advance(*ids("#"))
    assert allowed(guide) == {CALL_END}
    (newline,) = ids("\n")
    guide, _ = guided('start: /[a-z\\n]*/ "#"', "grammar", stops={newline})
    assert newline not in allowed(guide)


@pytest.mark.parametrize("seed", range(8))
def test_looking_ahead_leaves_no_trace(seed):
    chance = random.Random(seed)
    grammar = (
        f'start: TEXT? (<[{CALL}]> value %json {json.dumps(SCHEMA)})+\nTEXT: /[a-c ]+/\nvalue[lazy]: /[a-d<>]*/ "<>"'
    )
    (looking, _), (plain, _) = (guided(grammar, "undecided", openers=[[CALL, 7]], budget=3) for _ in range(2))
    path, masks = [], []
    while len(path) < 80 and (choices := sorted(allowed(plain) - STOPS)):
        masks += plain.masks([])
        path.append(chance.choice(choices))
        plain.advance(path[-1])
    for index, token in enumerate(path):
        looking.forced()
        looking.masks([*path[index : index + chance.randrange(4)], chance.randrange(WIDTH)])
        assert looking.masks(path[index:-1][:6]) == masks[index : index + 7]
        looking.advance(token)


def test_forced_tokens_share_a_step_and_change_nothing(llama):
    runs = []
    for draft_tokens in (0, 15):
        engine, sequence = tiny.engine(llama, draft_tokens=draft_tokens), sequence_for(guided(budget=5)[0])
        runs += tiny.finish(engine, [sequence])
    plain, drafted = runs
    assert [token for step in drafted for token in step] == [token for (token,) in plain]
    assert len(drafted) < len(plain) / 2
    accepted, offered = (tiny.counted(engine, n, drafter="grammar") for n in ("accepted_draft_tokens", "draft_tokens"))
    assert accepted == offered


def test_a_dead_end_fails_only_its_own_sequence():
    engine = engine_for(Quitter(THOUGHT, eager_from=99))
    for guide in (guided('start: "#"', "grammar", stops=set(ids("#")))[0], None):
        engine.add(sequence_for(guide))
    stuck, free = engine.step()
    assert (stuck.finish, stuck.tokens, stuck.error.param) == ("error", [], "constraint")
    assert (free.finish, free.tokens) == (None, THOUGHT[:1])


async def test_a_grammar_is_compiled_once_and_holds_up_no_other(monkeypatch):
    compiled, release, compile_grammar = [], threading.Event(), grammars.compile_grammar

    def slowly(grammar, tokenizer):
        compiled.append(grammar)
        assert grammar != GRAMMAR or release.wait(10)
        return compile_grammar(grammar, tokenizer)

    monkeypatch.setattr(grammars, "compile_grammar", slowly)
    cache = grammars.GrammarCache(VOCABULARY)
    leaving, *staying = (asyncio.create_task(cache.matcher(GRAMMAR)) for _ in range(3))
    with pytest.raises(GrammarError, match="unknown name"):
        await cache.matcher("start: missing")
    leaving.cancel()
    release.set()
    first, second = await asyncio.gather(*staying)
    assert first.consume_tokens(ANSWER) and first.is_accepting() and not second.is_accepting()
    assert compiled.count(GRAMMAR) == 1
