"""Each field case and each fault case, from an engine's token stream to the official client."""

import json

import pytest
from openai import AsyncOpenAI, UnprocessableEntityError

from parsers.loading.toml_file import to_toml
from tests.fakes import ALL, FakeMinimal, Script
from tests.outside import shared_cases
from tests.parsers.support import format_of, is_damaged
from tests.proxy.rig import tokenizer_for
from tests.serving import in_process


@pytest.mark.parametrize("case", [*shared_cases("field.jsonl"), *shared_cases("parser-faults.jsonl")])
async def test_case_through_http(tmp_path, case):
    template = "{% for m in messages %}{{ m.content }}{% endfor %}{{ " + json.dumps(case["generation_prompt"]) + " }}"
    format = format_of(case)
    folder = tokenizer_for(tmp_path, format, template)
    if "template" in case:
        (tmp_path / "format.toml").write_text(to_toml(format))
        format = str(tmp_path / "format.toml")
    ask = {"model": "any", "messages": [{"role": "user", "content": "Go."}], "tools": case["tools"]}
    reason = "length" if case["finish"] == "length" else "tool_calls" if case["expected"]["tool_calls"] else "stop"
    async with (
        FakeMinimal(folder, context_length=100_000) as fake,
        in_process(upstream=fake.url, tokenizer=folder, format=format) as url,
        AsyncOpenAI(base_url=f"{url}/v1", api_key="none") as client,
    ):
        for size in (1, 3, ALL):
            fake.script(Script(case["raw_output"], per_chunk=size, finish=case["finish"]))
            if case.get("or_damaged") and is_damaged(case):
                with pytest.raises(UnprocessableEntityError, match="cannot be read"):
                    await client.chat.completions.create(**ask)
                continue
            streamed = {"content": "", "reasoning": "", "tool_calls": []}
            async for chunk in await client.chat.completions.create(**ask, stream=True):
                delta = chunk.choices[0].delta.model_dump()
                for key in streamed:
                    streamed[key] += delta.get(key) or type(streamed[key])()
            whole = (await client.chat.completions.create(**ask)).choices[0]
            assert (chunk.choices[0].finish_reason, whole.finish_reason) == (reason, reason)
            assert len(fake.generations) == 2 or not case["expected"]["content"], "a mention forced a call"
            fake.generations.clear()
            for message in (streamed, whole.message.model_dump()):
                functions = [call["function"] for call in message["tool_calls"] or ()]
                assert case["expected"] == {
                    "content": message["content"] or None,
                    "reasoning_content": message.get("reasoning") or None,
                    "tool_calls": [{"name": f["name"], "arguments": json.loads(f["arguments"])} for f in functions],
                }
