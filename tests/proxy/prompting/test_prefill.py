"""A last assistant message that the model must continue."""

import pytest

from proxy.request import Message
from tests.fakes import CHATML, FakeLlamaCpp, FakeMinimal, FakeVllm
from tests.proxy.prompting.samples import ASK, local, prompt_for
from tests.proxy.rig import rig, tokenizer_for

OPENS_REASONING = CHATML.replace("assistant\n", "assistant\n<think>\n")


@pytest.mark.parametrize("server", [FakeMinimal, FakeVllm, FakeLlamaCpp])
@pytest.mark.parametrize("template", [OPENS_REASONING, OPENS_REASONING.replace("m.content", "m.content | trim")])
async def test_a_prefill_is_rendered_as_transformers_continues_a_message(tmp_path, server, template):
    folder = tokenizer_for(tmp_path, template=template)
    async with rig(folder, server, tokenizer=str(folder)) as raw:
        for begun in ("The city", "The city ", ""):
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
