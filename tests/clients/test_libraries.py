"""Agent libraries run their own tool loops through the proxy, with arguments held and with arguments live."""

import json
from itertools import product

import pytest

from tests.e2e.manual import blocks, pointed_at
from tests.fakes import Script
from tests.outside import ROOT
from tests.scripted import call, scripted, thought

DRIVERS = ROOT / "tests/clients/drivers"
LIBRARIES = {
    "openai-agents": (["python", DRIVERS / "with_openai_agents.py"], ["chat", "responses"]),
    "pydantic-ai": (["python", DRIVERS / "with_pydantic_ai.py"], ["chat", "responses", "messages"]),
    "langchain": (["python", DRIVERS / "with_langchain.py"], ["chat", "responses"]),
    "ai-sdk": (["node", ROOT / ".tools/clients-node/with_ai_sdk.mjs"], ["chat", "responses", "messages"]),
}
LOOP = "How is the weather?"
CUT_CALLS = {
    "Cut the value.": '<tool_call>\n{"name": "get_weather", "arguments": {"city": "Par',
    "Cut after the name.": '<tool_call>\n{"name": "get_time", "arguments": {',
}


def model(seen):
    """Calls two tools, then a third, then says whether its first thought came back."""
    for prompt, output in CUT_CALLS.items():
        if prompt in seen.prompt:
            return Script(output, finish="length", pause=0.001)
    if "Sun in Paris." not in seen.prompt or "Noon." not in seen.prompt:
        return Script(thought("First thought.") + "Looking." + call("get_weather", city="Paris") + call("get_time"))
    if "Sun in Malmö." not in seen.prompt:
        return Script(thought("Second thought.") + call("get_weather", city="Malmö"), pause=0.001)
    return "Sunny, as I thought." if thought("First thought.") in seen.prompt else "Sunny."


@pytest.mark.parametrize("library", LIBRARIES)
async def test_a_loop_finishes_and_a_cut_off_call_never_runs(tokenizer, run_client, library):
    command, apis = LIBRARIES[library]
    async with (
        scripted(tokenizer, keep_alive=0.01) as held,
        scripted(tokenizer, keep_alive=0.01, stream_arguments=True) as live,
    ):
        held.engine.script(model)
        live.engine.script(model)
        cases = product([held.url, live.url], apis, [False, True], [LOOP, *CUT_CALLS])
        runs = [{"url": url, "api": api, "stream": stream, "prompt": prompt} for url, api, stream, prompt in cases]
        results = json.loads(await run_client(*command, given=json.dumps(runs)))
    for run, result in zip(runs, results, strict=True):
        if run["prompt"] == LOOP:
            keeps_reasoning = (library, run["api"]) != ("langchain", "chat")
            answer = "Sunny, as I thought." if keeps_reasoning else "Sunny."
            assert result == {"ran": ["Malmö", "Paris", "time"], "answer": answer}, run
        else:
            assert result["ran"] == [], (run, result)
    for proxy, cut in product([held, live], CUT_CALLS):
        assert sum(cut in generation.prompt for generation in proxy.engine.generations) >= 2 * len(apis)


@pytest.mark.parametrize("language", ["python", "js"])
async def test_the_manuals_examples_run_as_written(tokenizer, run_client, tmp_path, language):
    (tmp_path / "node_modules").symlink_to(ROOT / ".tools/clients-node/node_modules")
    command = {"python": ["python"], "js": ["node", "--input-type=module"]}[language]
    async with scripted(tokenizer) as proxy:
        proxy.engine.script(thought("A greeting.") + "Hello!")
        for example in blocks("docs/clients.md", language):
            assert await run_client(*command, given=pointed_at(proxy.url, example)) == "Hello!\n", example
