"""The sampler against transformers' logits processors, with different settings in the rows of one batch."""

from array import array

import pytest
import torch
from transformers import MinPLogitsWarper, TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

from engine_adapter.local import sampler, token_counts
from engine_adapter.local.sampler import (
    INVALID_LOGITS,
    MAX_SCORES_AT_ONCE,
    NEEDS_FULL_SORT,
    TOP_P_CANDIDATES,
    Sampler,
    SampleRow,
)
from engine_adapter.local.sequence import SamplingParams, Sequence
from engine_adapter.local.token_counts import TokenCounts
from tests.engine_adapter.local import tiny

LOGITS = torch.randn(21, generator=torch.Generator().manual_seed(0)) * 1.5
DRAWS = 3000


def row(prompt=(0,), output=(), draft=(), mask=None, **settings):
    sequence = Sequence(prompt, SamplingParams(10, **settings))
    sequence.tokens.extend(output)
    return SampleRow(sequence, array("q", draft), mask)


def picks(rows, logits=LOGITS):
    return Sampler(torch.device("cpu")).sample(logits.expand(len(rows), -1), rows).read()


def test_each_row_follows_its_own_distribution():
    cases = [
        ({"temperature": 1}, []),
        ({"temperature": 0}, [TopKLogitsWarper(1)]),
        ({"temperature": 2, "top_k": 5}, [TemperatureLogitsWarper(2.0), TopKLogitsWarper(5)]),
        ({"temperature": 1, "top_p": 0.7}, [TopPLogitsWarper(0.7)]),
        ({"temperature": 1, "top_p": 0}, [TopKLogitsWarper(1)]),
        ({"temperature": 1, "top_k": 999, "min_p": 0.2}, [MinPLogitsWarper(0.2)]),
        ({"temperature": 1, "top_k": 6, "top_p": 0.8}, [TopKLogitsWarper(6), TopPLogitsWarper(0.8)]),
    ]
    drawn = picks([row(seed=seed, **settings) for seed in range(DRAWS) for settings, _ in cases])
    for index, (settings, processors) in enumerate(cases):
        scores = LOGITS[None]
        for processor in processors:
            scores = processor(None, scores)
        chances = scores[0].softmax(0)
        counts = torch.bincount(torch.tensor([pick.token for pick in drawn[index :: len(cases)]]), minlength=21)
        assert ((counts - DRAWS * chances).abs() <= 4 * (DRAWS * chances * (1 - chances)).sqrt()).all(), settings


def test_a_seed_gives_the_same_token_in_any_batch_and_another_at_each_position():
    rows = [row(output=[1] * position, temperature=1, seed=7) for position in range(20)]
    together = [pick.token for pick in picks([*rows, row(temperature=1, top_k=2)])][:-1]
    assert together == [picks([each])[0].token for each in rows]
    assert len(set(together)) > 3


def test_a_large_batch_is_sampled_in_parts_with_the_same_result(monkeypatch):
    settings = [{"temperature": 1, "logprobs": 1}, {"logit_bias": {3: 100}}, {"mask": 0b110, "logprobs": 3}]
    rows = [row(output=[seed], seed=seed, frequency_penalty=1, **each) for seed in range(5) for each in settings]
    whole = picks(rows)
    monkeypatch.setitem(MAX_SCORES_AT_ONCE, "cpu", 2 * len(LOGITS))
    assert picks(rows) == whole


def test_a_nucleus_larger_than_the_candidates_gives_the_same_token():
    cases = [{"top_p": 0.3}, {"top_p": 0.99, "logprobs": 1}, {"top_k": 9, "top_p": 0.9}, {"min_p": 0.01}, {}]
    rows = [row(temperature=1, seed=seed, **each) for seed in range(50) for each in cases]
    samples = Sampler(torch.device("cpu")).sample(LOGITS.expand(len(rows), -1), rows, candidates=4)
    assert (samples.ids[:, 0] == NEEDS_FULL_SORT).tolist() == [False, True, False, False, False] * 50
    assert samples.read() == picks(rows)


def test_only_the_candidates_are_ranked_and_a_history_is_uploaded_once(monkeypatch):
    sizes, ranked, upload = [], sampler._largest, token_counts.upload
    monkeypatch.setattr(sampler, "_largest", lambda values, count: sizes.append(count) or ranked(values, count))
    monkeypatch.setattr(
        token_counts, "upload", lambda values, device: sizes.append(len(values)) or upload(values, device)
    )
    logits, own = torch.linspace(0, 500, 5000).expand(3, -1), Sampler(torch.device("cpu"))
    rows = [row([7] * 3000, temperature=1, top_p=0.9, repetition_penalty=1.2), row(top_k=5), row(min_p=0.1)]
    for _ in range(2):
        rows[0].sequence.tokens.append(own.sample(logits, rows).read()[0].token)
    assert sizes == [3000, 0, TOP_P_CANDIDATES, 1, TOP_P_CANDIDATES]


def test_counts_stay_right_as_a_sequence_grows():
    sequence, tallies = (
        row(tiny.prompt(100)).sequence,
        {start: TokenCounts(with_prompt=not start) for start in (0, 100)},
    )
    for step in range(30):
        sequence.tokens.extend(tiny.prompt(7, step))
        for start, each in tallies.items():
            unused, counts = each.count({1: (sequence, array("q", [3, 3]))}, torch.empty(2, tiny.WIDTH))
            assert counts.tolist() == torch.tensor([*sequence.tokens[start:], 3, 3]).bincount(None, tiny.WIDTH).tolist()
            assert not unused.any()


def test_a_masked_token_is_never_drawn():
    allowed = [int(LOGITS.argmin()), 20]
    rows = [row(mask=sum(1 << id for id in allowed), temperature=5, top_p=0.99, seed=seed) for seed in range(200)]
    *masked, free = picks([*rows, row()])
    assert {pick.token for pick in masked} == set(allowed)
    assert free.token == LOGITS.argmax()


def test_presence_and_frequency_count_the_output_and_the_draft_but_not_the_prompt():
    logits = torch.tensor([3.0, 2.0, 0.0])
    rows = [
        row(prompt=[0, 0], presence_penalty=2),
        row(output=[0, 0], presence_penalty=0.6),
        row(output=[0], draft=[0], frequency_penalty=0.6),
        row(draft=[0], presence_penalty=1.1),
        row(logit_bias={2: 3.5}),
    ]
    assert [pick.token for pick in picks(rows, logits)] == [0, 0, 1, 1, 2]


def test_the_repetition_penalty_is_that_of_transformers(llama):
    prompt = tiny.prompt(200)
    expected = tiny.generate(tiny.reference(llama), prompt, 30, repetition_penalty=1.3)
    assert tiny.complete(tiny.engine(llama), [prompt], 30, repetition_penalty=1.3) == [expected]


def test_logprobs_are_the_models_own():
    asked, silent = picks([row(logprobs=2, logit_bias={3: 100}, temperature=0.5), row()])
    logprobs = LOGITS.log_softmax(0)
    assert (asked.token, silent.logprobs) == (3, None)
    assert asked.logprobs.chosen == pytest.approx(logprobs[3].item())
    assert asked.logprobs.top == [(id, pytest.approx(logprobs[id].item())) for id in logprobs.topk(2).indices.tolist()]


@pytest.mark.parametrize("value", [torch.nan, torch.inf])
def test_logits_that_are_not_numbers_give_no_token(value):
    rows = [row(temperature=1, top_p=0.5, logprobs=1), row(mask=0b1)]
    assert [pick.token for pick in picks(rows, torch.tensor([0, value, -torch.inf]))] == [INVALID_LOGITS] * 2


def test_a_model_that_overflows_fails_that_choice_and_no_other(tmp_path):
    model = tiny.model("llama")
    model.model.embed_tokens.weight[tiny.WIDTH - 1] = torch.inf
    engine, prompt = tiny.engine(tiny.save("llama", tmp_path, model)), tiny.prompt(5)
    for each in (prompt, [5, 6, 7, 8, tiny.WIDTH - 1]):
        engine.add(Sequence(each, SamplingParams(1)))
    healthy, broken = engine.step()
    assert healthy.tokens == tiny.generate(model, prompt, 1)
    assert (broken.tokens, broken.error.status, engine.busy) == ([], 500, False)
