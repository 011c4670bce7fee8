"""A last assistant message that the model must continue."""

import pytest

from proxy.request import Message
from tests.fakes import CHATML, FakeLlamaCpp, FakeMinimal, FakeVllm, build_tokenizer
from tests.outside import shared_text
from tests.proxy.prompting.samples import ASK, CALL_A, REAL, RESULT_A, local, prompt_for
from tests.proxy.rig import rig, tokenizer_for

OPENS_REASONING = CHATML.replace("assistant\n", "assistant\n<think>\n")


@pytest.mark.parametrize("server", [FakeMinimal, FakeVllm, FakeLlamaCpp])
@pytest.mark.parametrize("template", [OPENS_REASONING, OPENS_REASONING.replace("m.content", "m.content | trim")])
@pytest.mark.parametrize("begun", ["The city", "The city ", ""])
async def test_a_prefill_is_rendered_as_transformers_continues_a_message(tmp_path, server, template, begun):
    folder = tokenizer_for(tmp_path, template=template)
    async with rig(folder, server, tokenizer=str(folder)) as raw:
        outcome = await raw.ask("is Oslo.", messages=[ASK, Message("assistant", begun)], tools=(), prefill=True)
        chat = [{"role": "user", "content": ASK.content}, {"role": "assistant", "content": begun}]
        assert raw.fake.generations[0].prompt == raw.fake.vocabulary.render(chat, continue_final=True)
    assert (outcome.content, outcome.reasoning) == ("is Oslo.", None)


async def test_a_prefill_keeps_reasoning_that_the_template_would_drop(tmp_path):
    drops_it = OPENS_REASONING.replace("m.content", "m.content.split('</think>')[-1]")
    async with local(tokenizer_for(tmp_path, template=drops_it)) as raw:
        seen = await prompt_for(raw, [Message("assistant", "So", reasoning="Hm")], prefill=True)
    assert seen.prompt.endswith("assistant\n<think>\nHm\n</think>\n\nSo")


async def test_a_prefill_may_stop_inside_its_reasoning(raw):
    outcome = await raw.ask(" see.</think>Oslo.", messages=[ASK, Message("assistant", "<think>Let me")], prefill=True)
    assert (outcome.reasoning.strip(), outcome.content) == ("see.", "Oslo.")
    assert raw.fake.vocabulary.special["<think>"] in raw.fake.generations[0].prompt_ids


@pytest.mark.parametrize("name", REAL)
async def test_a_real_template_takes_a_prefill_for_the_start_of_the_answer(tmp_path, name):
    async with local(build_tokenizer(tmp_path, template=shared_text(f"templates/{name}")), mode="raw") as raw:
        for earlier in ([ASK], [ASK, Message("assistant", calls=[CALL_A]), RESULT_A]):
            outcome = await raw.ask(" is Oslo.", messages=[*earlier, Message("assistant", "The city")], prefill=True)
            assert raw.fake.generations[0].prompt.endswith("The city")
            assert (outcome.content, outcome.reasoning) == (" is Oslo.", None)
