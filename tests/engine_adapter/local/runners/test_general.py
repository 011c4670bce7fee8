"""Chunks, reused prefixes and drafts on transformers' own caches change no token."""

import pytest
import torch

from engine_adapter.local.runners.base import TOLERANCE
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import tiny

LONG_ROPE = {
    "rope_type": "longrope",
    "rope_theta": 100.0,
    "short_factor": [1.0] * 4,
    "long_factor": [8.0] * 4,
    "original_max_position_embeddings": 600,
}


def run(engine, prompt, count=6, salt=b""):
    sequence = Sequence(prompt, SamplingParams(count), salt=salt)
    tiny.finish(engine, [sequence])
    return sequence


@pytest.mark.parametrize("kind", ["llama", "gemma3_text", "qwen3_5_text", "lfm2"])
def test_the_next_turn_reuses_the_prompt_even_if_its_end_is_rewritten(kind, tmp_path):
    engine, prompt = tiny.engine(tiny.save(kind, tmp_path), runner="general"), tiny.prompt(100)
    run(engine, prompt)
    history = prompt[:-8] + tiny.prompt(30, 1)
    turns = [run(engine, history), run(engine, history), run(engine, prompt), run(engine, history, salt=b"other")]
    assert [turn.cached_tokens for turn in turns] == [80, 96, 80, 0]
    reference = tiny.reference(tmp_path)
    for turn in turns:
        assert tiny.output(turn) == tiny.generate(reference, turn.tokens[: turn.prompt_length].tolist(), 6)


def test_choices_of_a_hybrid_compute_their_prompt_once_and_in_chunks(tmp_path):
    engine, prompt = (
        tiny.engine(tiny.save("qwen3_5_text", tmp_path), cache_tokens=4096, runner="general"),
        tiny.prompt(700),
    )
    choices = [Sequence(prompt, SamplingParams(4)) for _ in range(3)]
    engine.add(choices[0])
    assert engine.step() == []
    for choice in choices[1:]:
        engine.add(choice)
    while engine.busy:
        engine.step()
    assert [choice.cached_tokens for choice in choices] == [0, 672, 672]
    assert [tiny.output(choice) for choice in choices] == [tiny.generate(tiny.reference(tmp_path), prompt, 4)] * 3


def test_a_hybrid_in_bfloat16_reuses_its_prompt_though_its_logits_come_in_float32(tmp_path):
    engine = tiny.engine(tiny.save("nemotron_h", tmp_path), dtype="bfloat16", cache_tokens=4096, runner="general")
    assert [run(engine, tiny.prompt(100)).cached_tokens for _ in range(2)] == [0, 80]


def test_kept_prefixes_fit_in_the_free_part_of_the_cache_and_the_oldest_goes_first(llama):
    engine = tiny.engine(llama, runner="general", cache_tokens=512)
    prompts = [tiny.prompt(100, seed) for seed in range(4)]
    for prompt in prompts:
        run(engine, prompt)
    assert [run(engine, prompts[index]).cached_tokens for index in (3, 2, 0)] == [80, 80, 0]


def test_a_model_that_drops_its_state_between_chunks_gets_none_even_if_rounding_hides_it(tmp_path, monkeypatch):
    monkeypatch.setitem(TOLERANCE, 4, 100.0)
    engine = tiny.engine(tiny.save("jamba", tmp_path))
    prompt = tiny.prompt(100)
    turns = [run(engine, prompt), run(engine, prompt)]
    assert [turn.cached_tokens for turn in turns] == [0, 0]
    assert tiny.output(turns[1]) == tiny.generate(tiny.reference(tmp_path), prompt, 6)


@pytest.mark.parametrize("length", [595, 700], ids=["while decoding", "in the prompt"])
def test_long_rope_switches_for_the_whole_context(tmp_path, length):
    """The model drafts for itself, so a draft lies across the switch."""
    model = tiny.model("llama", rope_parameters=LONG_ROPE)
    engine = tiny.engine(tiny.save("llama", tmp_path, model), draft_model=str(tmp_path))
    engine.speculator.drafters[-1].prior = 1.0
    tokens = tiny.prompt(length)
    actual = run(engine, tokens, 12)
    for _ in range(12):
        tokens.append(model(torch.tensor([tokens])).logits[0, -1].argmax().item())
    assert actual.tokens.tolist() == tokens
