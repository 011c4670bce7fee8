"""What must hold for every real chat template. Each is discovered once, for all of these tests."""

from itertools import product

import pytest
import pytest_asyncio

from proxy.request import Message, Tool, ToolCall
from tests.fakes import build_tokenizer
from tests.outside import SHARED, shared_text
from tests.proxy.prompting.samples import ASK, CALL_A, CALL_B, HISTORY, RESULT_A, RESULT_B, local, prompt_for

pytestmark = pytest.mark.asyncio(loop_scope="module")

REAL = [path.name for path in sorted(SHARED.glob("templates/*.jinja"))] or ["any.jinja"]
REAL += [
    f"more/{name}.jinja" for name in ("mistral-v13", "mistral-v15_think", "ollama-qwen38", "tencent-Hy3", "Kimi-K3")
]
DISORDERLY = [
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), RESULT_B, RESULT_A],
    [ASK, Message("assistant", calls=[CALL_A]), Message("assistant", calls=[CALL_B]), RESULT_A, RESULT_B],
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), Message("system", "Rule."), RESULT_A, RESULT_B],
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), Message("assistant", "Wait."), RESULT_A, RESULT_B, ASK],
    [Message("assistant", calls=[CALL_A, CALL_B]), RESULT_A, RESULT_B],
    [ASK, Message("assistant", calls=[CALL_A, CALL_B]), RESULT_A, RESULT_B, Message("system", "Rule.")],
    [ASK, Message("assistant"), RESULT_A, Message("assistant", calls=[CALL_A]), ASK, RESULT_B],
]


@pytest.fixture(scope="module", params=REAL)
def name(request):
    return request.param


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def raw(name, tmp_path_factory):
    folder = build_tokenizer(tmp_path_factory.mktemp("real"), template=shared_text(f"templates/{name}"), bos="<s>")
    async with local(folder, mode="raw") as rigged:
        yield rigged


async def test_every_real_template_shows_an_awkward_history_whole(raw, name):
    source = raw.fake.vocabulary.template
    prompt = (await prompt_for(raw, HISTORY)).prompt
    expected = [
        "Question one.",
        "Question two.",
        "Oslo",
        "Result one.",
        "Result two.",
        "Question three.",
        "Result three.",
    ]
    assert [prompt.index(text) for text in expected] == sorted(prompt.index(text) for text in expected)
    assert all(text in prompt for text in ("Rule one.", "Rule two.", "Rule three.", "Rom", "The weather."))
    assert prompt.count("<s>") <= 1
    assert '\\"Oslo' not in prompt
    if any(key in source for key in ("reasoning_content", ".thinking", "'thinking'")) and "V3.2" not in name:
        assert "Thought two." in prompt


async def test_a_real_template_takes_the_roles_in_any_order(raw):
    def turn(at, role):
        if role != "call":
            return [Message(role, f"Word{at}")]
        return [
            Message("assistant", calls=[ToolCall(str(at), "clock", "{}")]),
            Message("tool", f"Word{at}", call_id=str(at)),
        ]

    for roles in product(("user", "assistant", "developer", "call"), repeat=2):
        history = [message for each in enumerate(("user", *roles, "user")) for message in turn(*each)]
        prompt = (await prompt_for(raw, history)).prompt
        assert all(f"Word{at}" in prompt for at in range(4)), roles


async def test_no_history_and_no_valid_schema_makes_a_real_template_fail(raw):
    odd = {"n": {"type": "integer", "enum": [1, 2], "default": 1}, "any": True, "list": {"type": ["array", "null"]}}
    for history in DISORDERLY:
        prompt = (await prompt_for(raw, history)).prompt
        assert prompt.index("ResultA") < prompt.index("ResultB") and "CityA" in prompt
    tool = Tool("odd_one", parameters={"type": "object", "properties": odd})
    assert "odd_one" in (await prompt_for(raw, [ASK], tools=[tool])).prompt


async def test_a_real_template_takes_a_prefill_for_the_start_of_the_answer(raw):
    for earlier in ([ASK], [ASK, Message("assistant", calls=[CALL_A]), RESULT_A]):
        outcome = await raw.ask(" is Oslo.", messages=[*earlier, Message("assistant", "The city")], prefill=True)
        assert raw.fake.generations[0].prompt.endswith("The city")
        assert (outcome.content, outcome.reasoning) == (" is Oslo.", None)
