"""An effort reaches the template in words that it knows, whoever renders and in either mode."""

import pytest

from proxy.errors import ApiError
from proxy.request import Message
from tests.fakes import HERMES, FakeLlamaCpp, FakeMinimal, FakeSglang, FakeVllm
from tests.outside import shared_text
from tests.proxy.rig import rig_for

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")
WAYS = pytest.mark.parametrize(
    ("server", "mode"),
    [(FakeMinimal, "raw"), *((server, mode) for server in (FakeVllm, FakeLlamaCpp) for mode in ("raw", "chat"))],
)


def taking(*words, default, name="reasoning_effort"):
    """A template that prints its effort, and refuses any other word."""
    return (
        f"{{% set effort = {name} | default({default!r}) %}}"
        f"{{% if effort not in {list(words)!r} %}}{{{{ raise_exception('No such effort.') }}}}{{% endif %}}"
        "Effort: {{ effort }}." + HERMES.replace("enable_thinking is false", "false")
    )


async def prompt_at(raw, effort, **fields):
    await raw.ask("Hi.", messages=[Message("user", "Hello.")], tools=(), reasoning_effort=effort, **fields)
    return raw.fake.generations[0].prompt


async def printed_at(raw, effort, **fields):
    return (await prompt_at(raw, effort, **fields)).removeprefix("Effort: ").partition(".")[0]


@WAYS
@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (taking("low", "medium", "xhigh", default="xhigh"), "low low low medium xhigh xhigh xhigh"),
        (taking("off", "low", "high", default="off"), "off low low high high high high"),
        (taking("no_think", "low", "high", default="high"), "no_think low low high high high high"),
        (taking("none", "high", default="high"), "none high high high high high high"),
        (taking("low", "high", "max", default="max", name="thinking_effort"), "low low low high high max max"),
        (taking(*EFFORTS, default="medium"), " ".join(EFFORTS)),
    ],
    ids=["gaps", "off by default", "own word for none", "two", "own name", "all"],
)
async def test_each_effort_becomes_the_nearest_that_the_template_takes(tmp_path, server, mode, template, expected):
    async with rig_for(tmp_path, template, server, mode=mode) as raw:
        assert [await printed_at(raw, effort) for effort in EFFORTS] == expected.split()


async def test_a_word_that_is_no_level_is_left_to_the_template(tmp_path):
    async with rig_for(tmp_path, taking("low", "deep", default="low")) as raw:
        assert await printed_at(raw, "deep") == "deep"
        with pytest.raises(ApiError, match="No such effort"):
            await prompt_at(raw, "steep")


async def test_an_effort_comes_after_the_requests_variables_and_before_the_operators(tmp_path):
    template = "Effort: {{ reasoning_effort }} {{ enable_thinking }}." + HERMES
    defaults = {"reasoning_effort": "low", "enable_thinking": False}
    async with rig_for(tmp_path, template, chat_template_kwargs=defaults) as raw:
        assert await printed_at(raw, None) == "low False"
        assert await printed_at(raw, "high") == "high True"
        assert await printed_at(raw, "high", template_kwargs={"reasoning_effort": "max"}) == "max True"


@pytest.mark.parametrize("server", [FakeVllm, FakeSglang])
async def test_an_effort_costs_a_request_no_further_rendering(tmp_path, server):
    async with rig_for(tmp_path, taking("low", "xhigh", default="low"), server) as raw:
        await prompt_at(raw, None)
        raw.fake.requests.clear()
        assert await printed_at(raw, "high") == "xhigh"
        assert sum(seen.path == "/tokenize" for seen in raw.fake.requests) == 1


@WAYS
@pytest.mark.parametrize(
    ("name", "shown"),
    [
        (
            "more/ollama-qwen38",
            {"high": "effort is set to xhigh", "minimal": "effort is set to low", "none": "<think>\n\n</think>"},
        ),
        ("more/tencent-Hy3", {"none": "reasoning_effort:no_think", "medium": "reasoning_effort:high"}),
        ("more/mistral-v15_think", {"none": '"reasoning_effort": "none"', "low": '"reasoning_effort": "high"'}),
        ("more/Kimi-K3", {"low": "thinking_effort=low"}),
        ("openai-gpt-oss-120b", {"none": "Reasoning: low", "xhigh": "Reasoning: high"}),
        ("ovms-onyx", {"none": "Reasoning strength: low"}),
    ],
)
async def test_real_templates(tmp_path, server, mode, name, shown):
    async with rig_for(tmp_path, shared_text(f"templates/{name}.jinja"), server, mode=mode) as raw:
        for effort, text in shown.items():
            assert text in await prompt_at(raw, effort), effort
