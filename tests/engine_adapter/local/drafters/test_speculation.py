"""A draft changes how many tokens a step gives, and never which."""

from array import array
from collections import Counter

import pytest
import torch
from transformers.modeling_layers import MtpModel

from engine_adapter.errors import EngineError
from engine_adapter.local.cache.pages import PAGE_TOKENS, PageTable
from engine_adapter.local.drafters.base import Drafter
from engine_adapter.local.drafters.lookup_drafter import LookupDrafter
from engine_adapter.local.engine import Engine
from engine_adapter.local.sequence import SamplingParams, Sequence
from tests.engine_adapter.local import tiny

FEW = dict.fromkeys(range(10, 14), 30.0)
"""A bias that leaves four tokens, so that text repeats and every drafter is sometimes right."""


@pytest.fixture(scope="module")
def near_copy(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("draft"), tiny.near_copy("llama"))


def only(name, folder, **options):
    """An engine with one drafter, and the same model with none."""
    full = tiny.engine(folder, **options)
    drafters = [drafter for drafter in full.speculator.drafters if drafter.name == name]
    return Engine(full.runner, full.pages.count, 2, drafters, 15), Engine(tiny.engine(folder).runner, 64, 2)


@pytest.fixture(params=["lookup", "model", "model on the general runner", "mtp"])
def engines(request, llama, near_copy, with_mtp):
    name = request.param.split()[0]
    options = {"draft_model": str(near_copy)} if name == "model" else {}
    runner = "general" if "general" in request.param else "auto"
    folder = with_mtp if name == "mtp" else llama
    return name, folder, *only(name, folder, runner=runner, **options)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0.3, "seed": 5, "repetition_penalty": 1.02}], ids=str)
def test_output_equals_plain_decoding(engines, settings):
    name, _, drafting, plain = engines
    drafting.speculator.drafters[0].cost = 0.1  # Low, so that drafts are long.
    prompts = [tiny.prompt(length) for length in (3, 30, 47)]
    settings = settings | ({"logit_bias": FEW} if name == "lookup" else {})
    assert tiny.complete(drafting, prompts, 60, **settings) == tiny.complete(plain, prompts, 60, **settings)
    accepted, drafted = (
        tiny.counted(drafting, each, drafter=name) for each in ("accepted_draft_tokens", "draft_tokens")
    )
    assert 0 < accepted < drafted
    assert tiny.counted(drafting, "steps") < tiny.counted(plain, "steps")


def test_sampling_keeps_the_models_distribution(engines):
    """A chi-squared test compares the first three tokens with transformers' probabilities."""
    name, folder, drafting, _ = engines
    drafting.speculator.drafters[0].cost, draws = 0.0, 300
    reference = tiny.reference(folder)
    prompt, bias = tiny.prompt(4), torch.zeros(tiny.WIDTH)
    if name == "lookup":
        prompt, bias[10:12] = [10, 10, 10, 11, 10, 11, 11, 11, 10, 10, 10], 30

    expected = {(): 1.0}
    for _ in range(3):
        grown = {}
        for path, chance in expected.items():
            top = (reference(torch.tensor([prompt + list(path)])).logits[0, -1] + bias).topk(2)
            grown |= {
                (*path, t): chance * p for t, p in zip(top.indices.tolist(), top[0].softmax(0).tolist(), strict=True)
            }
        expected = grown
    settings = {"temperature": 1, "top_k": 2, "logit_bias": {id: bias[id].item() for id in (10, 11)}}
    sequences = [Sequence(prompt, SamplingParams(3, seed=seed, **settings)) for seed in range(draws)]
    tiny.finish(drafting, sequences)
    seen = Counter(tuple(tiny.output(sequence)) for sequence in sequences)

    assert seen.keys() <= expected.keys()
    assert sum((seen[path] - draws * p) ** 2 / (draws * p) for path, p in expected.items()) < 24.3  # 7 degrees, 0.1%
    assert (
        0
        < tiny.counted(drafting, "accepted_draft_tokens", drafter=name)
        < tiny.counted(drafting, "draft_tokens", drafter=name)
    )


def test_the_mtp_head_drafts_what_transformers_drafts(tmp_path):
    tiny.save_with_mtp(tmp_path, faithful=False)
    engine, _ = only("mtp", tmp_path)
    reference = tiny.reference(tmp_path)
    reference._keys_to_ignore_on_load_unexpected = [r"model\.layers\.2\."]
    heads = MtpModel.from_pretrained(reference)
    sequences = [Sequence(tiny.prompt(length, length), SamplingParams(20)) for length in (9, 300)]
    for sequence in sequences:
        engine.add(sequence)
    engine.step()
    for _ in range(6):
        engine.step()
        with torch.inference_mode():
            drafts = engine.speculator.drafters[0].propose(dict.fromkeys(sequences, 1))
        for sequence in sequences:
            ids = torch.tensor([sequence.tokens.tolist()])
            hidden, positions = reference.model(ids[:, :-1]).last_hidden_state, torch.arange(1, ids.shape[1])[None]
            assert (
                drafts[sequence]
                == heads(ids[:, 1:], hidden, torch.ones_like(positions), positions, None)[0][0].tolist()
            )


class Script(Drafter):
    name = "script"

    def __init__(self, answer):
        self.answer = answer

    def propose(self, wanted):
        return {each: self.answer[len(tiny.output(each)) :][:count] for each, count in wanted.items()}


def scripted(folder, answer):
    plain = tiny.engine(folder, draft_tokens=0)
    return Engine(plain.runner, plain.pages.count, 64, [Script(answer)], 15)


def test_nothing_after_a_stop_token_is_emitted_counted_or_cached(llama):
    prompt = tiny.prompt(PAGE_TOKENS - 4)
    answer = tiny.generate(tiny.reference(llama), prompt, 30)
    engine, sequence = scripted(llama, answer), Sequence(prompt, SamplingParams(30, frozenset({answer[2]})))
    assert tiny.finish(engine, [sequence]) == [[answer[:3]]]
    assert tiny.counted(engine, "generated_tokens") == 3
    table = PageTable()
    engine.pages.open(table, array("q", prompt + answer))
    assert table.computed == 0


def test_a_draft_never_passes_the_token_limit(llama):
    prompt = tiny.prompt(5)
    answer = tiny.generate(tiny.reference(llama), prompt, 30)
    assert tiny.finish(scripted(llama, answer), [Sequence(prompt, SamplingParams(4))]) == [[answer[:4]]]


def test_drafts_grow_while_right_and_shrink_while_wrong_or_under_load(llama):
    prompt = tiny.prompt(5)
    answer = tiny.generate(tiny.reference(llama), prompt, 100)
    (steps,) = tiny.finish(scripted(llama, answer), [Sequence(prompt, SamplingParams(100))])
    assert len(steps[0]) < len(steps[1]) == 16

    drafted = []
    for streams in (1, 8):
        engine = scripted(llama, [token + 1 for token in answer])
        tiny.complete(engine, [prompt] * streams, 100)
        drafted.append(tiny.counted(engine, "draft_tokens", drafter="script") / streams)
    assert drafted[0] < 100 and 0 < drafted[1] < 10


@pytest.mark.parametrize(
    ("tokens", "draft"),
    [
        ([1, 2, 3, 4, 5, 6], []),
        ([1, 2, 9, 1, 2], []),
        ([0, 1, 2, 3, 4, 5, 6, 7, 8, 1, 2, 3], [4, 5, 6]),
        ([0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 1, 2, 3, 4, 5], [6, 7, 8, 9, 1]),
        ([*range(20), 99, 7, 8, 9, 50, *range(10)], [*range(10, 18)]),
        ([5, 6] * 10, [5, 6] * 4),
        ([0xD800, 200_000, 0, 7, 0xD800, 200_000, 0], [7, 0xD800, 200_000]),
    ],
)
def test_lookup_drafts_as_far_as_it_matched(tokens, draft):
    sequence = Sequence(tokens, SamplingParams(10))
    assert LookupDrafter().propose({sequence: 8}) == {sequence: draft}


def test_a_draft_model_must_share_the_vocabulary(llama, tmp_path):
    tiny.save("llama", tmp_path)
    text = (tmp_path / "tokenizer.json").read_text()
    for token in tiny.SPECIAL + tiny.ADDED:
        text = text.replace(token, token + "x")
    (tmp_path / "tokenizer.json").write_text(text)
    with pytest.raises(EngineError, match="another vocabulary"):
        tiny.engine(llama, draft_model=str(tmp_path))


def test_a_draft_model_may_be_narrower_and_have_a_shorter_context(llama, tmp_path):
    tiny.save("gpt2", tmp_path, tiny.model("gpt2", vocab_size=370, max_position_embeddings=40))
    drafting, plain = only("model", llama, draft_model=str(tmp_path))
    drafting.speculator.drafters[0].cost = 0.0
    prompts = [[380, *tiny.prompt(20)]]
    assert tiny.complete(drafting, prompts, 40) == tiny.complete(plain, prompts, 40)
    assert tiny.counted(drafting, "draft_tokens", drafter="model") > 0


def test_a_draft_model_shares_no_page_between_salts(llama):
    drafter, starts = tiny.engine(llama, draft_model=str(llama)).speculator.drafters[-1], []
    for salt in (b"a", b"b", b"a"):
        sequence = Sequence(tiny.prompt(40), SamplingParams(5), salt=salt)
        starts.append(drafter._catch_up({sequence: 1})[sequence].start)
    assert starts == [0, 0, 32]
