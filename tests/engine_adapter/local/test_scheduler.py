"""Whatever joins, leaves or is preempted, each sequence gets its own tokens and every page comes back."""

import random
from array import array

import pytest

from engine_adapter.local.cache.pages import PAGE_TOKENS, PageManager, PageTable
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import tiny

SEQUENCES = 16


@pytest.mark.parametrize("setup", ["paged", "general", "mtp", "draft model", "qwen3_5_text", "gemma3_text"])
def test_random_joins_cancels_and_preemptions(setup, llama, with_mtp, tmp_path):
    chance = random.Random(setup)
    folder = with_mtp if setup == "mtp" else llama
    options = {"general": {"runner": "general"}, "draft model": {"draft_model": str(llama)}}.get(setup, {})
    if setup in tiny.PAGED:  # With states or windows, in the draft model too.
        folder = tiny.save(setup, tmp_path / "model")
        options = {"draft_model": str(tiny.save(setup, tmp_path / "draft", tiny.near_copy(setup)))}
    engine, alone = tiny.engine(folder, cache_tokens=160, max_batch=5, **options), tiny.engine(folder, draft_tokens=0)
    engine.speculator.drafters[-1].cost = 0.0
    longest = 100 if setup in tiny.PAGED else 70  # Long enough for a resume point.
    stems, sequences = [tiny.prompt(longest, seed) for seed in range(3)], []
    while len(sequences) < SEQUENCES or engine.busy:
        if len(sequences) < SEQUENCES and chance.random() < 0.3:
            settings = SamplingParams(chance.randint(1, 50), temperature=chance.choice([0, 0.5]), seed=len(sequences))
            sequences.append(Sequence(chance.choice(stems)[: chance.randint(1, longest)], settings))
            engine.add(sequences[-1])
        if engine.busy and chance.random() < 0.04:
            chance.choice([*engine.scheduler.running, *engine.scheduler.waiting]).cancelled = True
        engine.step()
        held = {page for sequence in engine.scheduler.running for page in sequence.table.pages}
        assert engine.pages.free == engine.pages.count - len(held)
        assert len(engine.scheduler.running) <= 5

    assert tiny.counted(engine, "preemptions") > 0 and any(sequence.cancelled for sequence in sequences)
    for pages in [engine.pages, engine.speculator.drafters[-1].pages] if "draft_model" in options else [engine.pages]:
        assert pages.free == pages.count and all(part.pool.free == part.pool.count for part in pages.bounded)
    for sequence in sequences:
        again = Sequence(sequence.tokens[: sequence.prompt_length], sequence.params)
        tiny.finish(alone, [again])
        assert sequence.tokens == (again.tokens[: len(sequence.tokens)] if sequence.cancelled else again.tokens)


def test_the_next_turn_reuses_the_prompt_and_the_reply(llama):
    engine, prompt = tiny.engine(llama), tiny.prompt(40)
    (reply,) = tiny.complete(engine, [prompt], 30)
    history = prompt + reply + tiny.prompt(5)
    turn = Sequence(history, SamplingParams(8))
    tiny.finish(engine, [turn])
    assert turn.cached_tokens == 64
    assert tiny.output(turn) == tiny.generate(tiny.reference(llama), history, 8)


def test_choices_that_arrive_together_compute_their_prompt_once(llama):
    prompt = tiny.prompt(300)
    choices = [Sequence(prompt, SamplingParams(4)) for _ in range(3)]
    tiny.finish(tiny.engine(llama), choices)
    assert [choice.cached_tokens for choice in choices] == [0, 288, 288]
    assert [tiny.output(choice) for choice in choices] == [tiny.generate(tiny.reference(llama), prompt, 4)] * 3


def test_a_page_is_reused_only_after_the_same_pages(llama):
    first, second, third = (tiny.prompt(PAGE_TOKENS, seed) for seed in range(3))
    sequences = [
        Sequence([*pages, 5], SamplingParams(1)) for pages in (first + second, second + first, third, third + second)
    ]
    tiny.finish(tiny.engine(llama), sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 0, PAGE_TOKENS]


def test_a_preempted_sequence_goes_back_to_the_head_of_the_queue(llama):
    engine = tiny.engine(llama, cache_tokens=64, max_batch=2, draft_tokens=0)
    sequences, ended = [Sequence(tiny.prompt(20, seed), SamplingParams(30)) for seed in range(3)], []
    for sequence in sequences:
        engine.add(sequence)
    while engine.busy:
        ended += [update.sequence for update in engine.step() if update.finish]
    assert ended == sequences and tiny.counted(engine, "preemptions") > 0


def test_prompts_with_different_salts_share_nothing(llama):
    sequences = [Sequence(tiny.prompt(40), SamplingParams(1), salt=salt) for salt in (b"a", b"b", b"a")]
    tiny.finish(tiny.engine(llama), sequences)
    assert [sequence.cached_tokens for sequence in sequences] == [0, 0, 32]


def test_a_long_prompt_does_not_hold_up_decoding(llama):
    engine = tiny.engine(llama, draft_tokens=0)
    decoding, long = Sequence(tiny.prompt(3), SamplingParams(50)), Sequence(tiny.prompt(900, 1), SamplingParams(1))
    engine.add(decoding)
    engine.step()
    engine.add(long)
    served = [[update.sequence for update in engine.step()] for _ in range(4)]
    assert served == [[decoding]] * 3 + [[decoding, long]]


@pytest.mark.parametrize(("length", "steps"), [(260, 1), (300, 2)])
def test_the_last_few_tokens_of_a_prompt_take_no_step_of_their_own(llama, length, steps):
    engine = tiny.engine(llama)
    tiny.complete(engine, [tiny.prompt(length)], 1)
    assert tiny.counted(engine, "steps") == steps


def test_a_cancelled_sequence_is_gone_before_the_next_step(llama):
    engine = tiny.engine(llama, max_batch=1)
    sequences = [Sequence(tiny.prompt(40), SamplingParams(50)) for _ in range(2)]
    for sequence in sequences:
        engine.add(sequence)
    engine.step()
    for sequence in sequences:
        sequence.cancelled = True
    assert engine.step() == []
    assert not engine.busy and engine.pages.free == engine.pages.count


def test_a_sequence_may_fill_the_whole_cache(llama):
    assert len(tiny.complete(tiny.engine(llama, cache_tokens=64), [tiny.prompt(10)] * 2, 54)[1]) == 54


def test_the_oldest_prefix_is_evicted_first_and_from_its_end():
    pages = PageManager(6, share=True)
    old, new = array("q", range(2 * PAGE_TOKENS + 1)), array("q", range(1, 2 * PAGE_TOKENS + 2))

    def visit(tokens):
        table = PageTable()
        assert pages.open(table, tokens)
        reused, table.computed = table.computed, len(tokens) - 1
        pages.close(table, tokens)
        return reused

    assert [visit(old), visit(new), visit(array("q", [9] * (2 * PAGE_TOKENS + 1)))] == [0, 0, 0]
    assert [visit(new), visit(old)] == [2 * PAGE_TOKENS, PAGE_TOKENS]
