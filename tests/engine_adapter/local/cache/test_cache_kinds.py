"""State slots, window pages and latent pages give transformers' own tokens, whatever happens to a sequence."""

from functools import cache

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from engine_adapter.contract import Constraint
from engine_adapter.local.cache.pages import PAGE_TOKENS
from engine_adapter.local.constraints.grammars import compile_grammar
from engine_adapter.local.constraints.guide import Guide
from engine_adapter.local.constraints.vocabulary import ModelVocabulary
from engine_adapter.local.cpu.backend import CpuBackend
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.drafters.grammar_drafter import GrammarDrafter
from engine_adapter.local.engine import Engine
from engine_adapter.local.runners.paged.cache_tensors import CacheTensors
from engine_adapter.local.runners.paged.layer_discovery import discover_layers
from engine_adapter.local.runners.paged.layers import MAX_HYBRID_DRAFT_TOKENS
from engine_adapter.local.runners.paged.runner import CausalLm
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import tiny

KINDS = [*tiny.HYBRID, "deepseek_v3", "glm4_moe_lite", "gemma4_text"]
FIRST = tiny.prompt(100)
SECOND = FIRST[:-8] + tiny.prompt(30, 1)
NEW = 24


class Family:
    """One architecture's runner, and what `generate` makes of a prompt."""

    def __init__(self, kind, folder):
        self.runner = tiny.engine(tiny.save(kind, folder)).runner
        assert self.runner.paged
        reference = tiny.reference(folder)
        self._generate = cache(lambda prompt: tiny.generate(reference, list(prompt), NEW))

    def engine(self, *drafters, pages=64, streams=8):
        self.runner.allocate(pages, 4, streams)
        return Engine(self.runner, pages, 4, drafters, 15)

    def expected(self, *prompts):
        return [self._generate(tuple(prompt)) for prompt in prompts]


@pytest.fixture(scope="module")
def families(tmp_path_factory):
    return cache(lambda kind: Family(kind, tmp_path_factory.mktemp(kind)))


@pytest.fixture(params=KINDS)
def family(request, families):
    return families(request.param)


def turns(engine, *prompts, count=NEW):
    """Run the prompts one after another. Return the cached tokens of each, and the outputs."""
    sequences = [Sequence(prompt, SamplingParams(count)) for prompt in prompts]
    for sequence in sequences:
        tiny.finish(engine, [sequence])
    return [sequence.cached_tokens for sequence in sequences], [tiny.output(sequence) for sequence in sequences]


def test_after_a_reused_prefix(family):
    assert turns(family.engine(), FIRST, SECOND) == ([0, 80], family.expected(FIRST, SECOND))


def test_after_preemption(family):
    engine, prompts = family.engine(pages=11), [FIRST, SECOND]
    assert tiny.complete(engine, prompts, NEW) == family.expected(*prompts)
    assert tiny.counted(engine, "preemptions") > 0


class Fallible(Drafter):
    """Drafts that start with as many right tokens as `runs` says, and go on with wrong ones."""

    name, prior = "fallible", 1.0

    def __init__(self, answers, runs):
        self.answers, self.runs = answers, iter(runs)

    def propose(self, wanted):
        drafts = {}
        for sequence, count in wanted.items():
            rest, right = self.answers[sequence.prompt_length][len(tiny.output(sequence)) :], next(self.runs, 1)
            drafts[sequence] = (rest[:right] + [token ^ 1 for token in rest[right:]])[:count]
        return drafts


def test_with_rejected_drafts(family):
    prompts = [FIRST[:1], FIRST]
    expected = family.expected(*prompts)
    engine = family.engine(
        Fallible(dict(zip(map(len, prompts), expected, strict=True)), [0, 3, 2, MAX_HYBRID_DRAFT_TOKENS, 0])
    )
    assert tiny.complete(engine, prompts, NEW) == expected
    accepted = tiny.counted(engine, "accepted_draft_tokens", drafter="fallible")
    assert NEW // 2 < accepted < tiny.counted(engine, "draft_tokens", drafter="fallible") - NEW // 2


def test_a_grammars_drafts_change_no_token_of_a_hybrid(families):
    family, vocabulary = families("qwen3_5_text"), ModelVocabulary(tiny.tokenizer().backend_tokenizer, tiny.WIDTH)
    grammar, outputs = 'start: /[a-z]{3}/ " the lighthouse keeper climbed " /[a-z]{9}/', []
    for drafters in ([], [GrammarDrafter()]):
        guide = Guide(
            Constraint(grammar), compile_grammar(grammar, vocabulary.for_grammars), vocabulary, frozenset({tiny.EOS})
        )
        engine, sequence = family.engine(*drafters), Sequence(FIRST, SamplingParams(40, frozenset({tiny.EOS})), guide)
        tiny.finish(engine, [sequence])
        outputs.append(tiny.output(sequence))
    assert outputs[0] == outputs[1] and outputs[0][-1] == tiny.EOS
    assert tiny.counted(engine, "accepted_draft_tokens", drafter="grammar") > 0


def test_choices_of_a_hybrid_that_arrive_together_compute_their_prompt_once(families):
    family, choices = families("lfm2"), [Sequence(FIRST, SamplingParams(NEW)) for _ in range(3)]
    tiny.finish(family.engine(), choices)
    assert [choice.cached_tokens for choice in choices] == [0, 80, 80]
    assert [tiny.output(choice) for choice in choices] == family.expected(FIRST) * 3


def test_a_hybrid_saves_its_state_where_two_prompts_part(families):
    family, prompts = families("lfm2"), [FIRST + tiny.prompt(60, seed) for seed in range(3)]
    assert turns(family.engine(), *prompts) == ([0, 0, 96], family.expected(*prompts))


def test_one_state_slot_serves_every_sequence_in_turn(families):
    family = families("lfm2")
    assert tiny.complete(family.engine(streams=1), [FIRST, SECOND], NEW) == family.expected(FIRST, SECOND)


def test_window_layers_hold_only_their_window(families):
    engine = families("gemma4_text").engine(streams=1)
    ((windows,), held) = engine.pages.bounded, []
    engine.add(Sequence(tiny.prompt(900), SamplingParams(40)))
    while engine.busy:
        engine.step()
        held.append(windows.pool.count - windows.pool.free)
    assert windows.pool.count * PAGE_TOKENS < 400
    assert max(held[5:]) == 3 and held[-1] == 0


def test_a_long_prompt_does_not_push_out_another_conversations_window(families):
    family = families("gemma4_text")
    cached, outputs = turns(family.engine(pages=128, streams=4), FIRST, tiny.prompt(900, 2), SECOND)
    assert cached == [0, 0, 80] and outputs[2:] == family.expected(SECOND)


GEMMA_4_31B = {
    "num_hidden_layers": 60,
    "num_attention_heads": 32,
    "num_key_value_heads": 16,
    "head_dim": 256,
    "num_global_key_value_heads": 4,
    "global_head_dim": 512,
    "attention_k_eq_v": True,
    "sliding_window": 1024,
    "hidden_size_per_layer_input": 0,
}
GLM_4_7_FLASH = {
    "num_hidden_layers": 47,
    "kv_lora_rank": 512,
    "qk_rope_head_dim": 64,
    "mlp_layer_types": ["dense"] * 47,
}


@pytest.mark.parametrize(
    ("kind", "shape", "token_bytes", "stream_bytes"),
    [("gemma4_text", GEMMA_4_31B, 81_920, 851_968_000), ("glm4_moe_lite", GLM_4_7_FLASH, 54_144, 0)],
    ids=["Gemma 4 31B", "GLM-4.7-Flash"],
)
@torch.inference_mode()
def test_cache_sizes_of_real_shapes(kind, shape, token_bytes, stream_bytes):
    """The models have the real ones' attention layers, and live on the meta device."""
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(AutoConfig.for_model(kind, **shape), dtype=torch.bfloat16)
    layers, mixers = discover_layers(CausalLm(model), model.config, CpuBackend(), model.dtype, model.device)
    sized = CacheTensors(layers, mixers, CpuBackend(), model.dtype, slide=True)
    assert sized.size(1001, 2) - sized.size(1000, 2) == PAGE_TOKENS * token_bytes
    assert sized.size(1000, 3) - sized.size(1000, 2) == stream_bytes
