"""A checkpoint with an MTP head, served through the proxy to OpenAI's client."""

import asyncio
import json
import shutil

import openai

from tests.engine_adapter.local import distilled, tiny
from tests.engine_adapter.local.served import served, stream
from tests.serving import in_process

TOKENIZER = tiny.tokenizer()
CHATS = [[{"role": "user", "content": text}] for text in ("the sea", "the lamp", "three small boats")]
PROMPTS = [TOKENIZER.apply_chat_template(chat, add_generation_prompt=True)["input_ids"] for chat in CHATS]


async def ask(url, messages):
    async with openai.AsyncOpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0) as client:
        fields = {"max_tokens": 40, "stream": True, "stream_options": {"include_usage": True}}
        *chunks, last = [
            chunk async for chunk in await client.chat.completions.create(model="m", messages=messages, **fields)
        ]
    text = "".join(chunk.choices[0].delta.content or "" for chunk in chunks)
    return text, chunks[-1].choices[0].finish_reason, last.usage.completion_tokens


async def test_a_stop_token_in_mid_draft_ends_the_turn_there(with_mtp, tmp_path):
    with served(with_mtp) as (url, _):
        steps = [event["choices"][0]["token_ids"] for event in await stream(url, prompt=PROMPTS[0], max_tokens=40)]
    stop = next(step[1] for step in steps if len(step) > 2)
    folder = shutil.copytree(with_mtp, tmp_path / "model")
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [tiny.EOS, stop]}))

    reference, expected = tiny.reference(folder), []
    for prompt in PROMPTS:
        ids = tiny.generate(reference, prompt, 40)
        end = next((index for index, id in enumerate(ids) if id in (tiny.EOS, stop)), 40)
        expected.append((TOKENIZER.decode(ids[:end]), "stop" if end < 40 else "length", min(end + 1, 40)))

    with served(folder) as (url, engine):
        async with in_process(upstream=url, format="none") as proxy:
            assert await asyncio.gather(*(ask(proxy, chat) for chat in CHATS)) == expected
    assert expected[0][1] == "stop"
    assert tiny.counted(engine, "accepted_draft_tokens", drafter="mtp") > 0


async def test_a_distilled_head_has_most_drafts_accepted_under_a_required_call(tmp_path):
    folder, replies = distilled.save(tmp_path), []
    for draft_tokens in (0, 15):
        with served(folder, draft_tokens=draft_tokens) as (url, engine):
            async with in_process(upstream=url, format="hermes") as proxy:
                replies.append([await distilled.ask(proxy, start) for start in distilled.HELD_OUT[:4]])
    assert replies[0] == replies[1]
    assert all(reasoning and name == "book" and arguments["text"] for reasoning, name, arguments in replies[1])
    accepted, drafted = (
        tiny.counted(engine, name, drafter="mtp") for name in ("accepted_draft_tokens", "draft_tokens")
    )
    assert drafted > 40 and accepted >= drafted / 2
