"""Sample messages and real templates, and a way to see the prompt that a request gives."""

from proxy.request import Message, ToolCall
from tests.fakes import FakeMinimal
from tests.outside import SHARED
from tests.proxy.rig import rig

REAL = [path.name for path in sorted(SHARED.glob("templates/*.jinja"))] or ["any.jinja"]

REAL += [
    f"more/{name}.jinja" for name in ("mistral-v13", "mistral-v15_think", "ollama-qwen38", "tencent-Hy3", "Kimi-K3")
]


def local(folder, **settings):
    """A gateway that renders and tokenises with the files in `folder`."""
    return rig(folder, FakeMinimal, {"context_length": 10**6}, tokenizer=str(folder), **settings)


async def prompt_for(raw, messages, **fields):
    """The request that reached the model. It has the prompt as text and as ids."""
    await raw.ask("", messages=messages, **fields)
    return raw.fake.generations[0]


ASK = Message("user", "Ask.")
RESULT_A, RESULT_B = Message("tool", "ResultA", call_id="a"), Message("tool", "ResultB", call_id="b")

CALL_A, CALL_B = ToolCall("a", "weather", '{"city": "CityA"}'), ToolCall("b", "weather", '{"city": "CityB"}')
