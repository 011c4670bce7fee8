"""Sample messages, and a way to see the prompt that a request gives."""

from proxy.request import Message, ToolCall
from tests.fakes import FakeMinimal
from tests.proxy.rig import rig

ASK = Message("user", "Ask.")
RESULT_A, RESULT_B = Message("tool", "ResultA", call_id="a"), Message("tool", "ResultB", call_id="b")
CALL_A, CALL_B = ToolCall("a", "weather", '{"city": "CityA"}'), ToolCall("b", "weather", '{"city": "CityB"}')
HISTORY = [
    Message("system", "Rule one."),
    Message("developer", "Rule two."),
    Message("user", "Question one."),
    Message("user", "Question two."),
    Message(
        "assistant",
        "Looking.",
        "Thought one.",
        [ToolCall("call_1", "weather", '{"city": "Oslo"}'), ToolCall("call_2", "weather", '{"city": "Rom')],
    ),
    Message("tool", "Result one.", call_id="call_1"),
    Message("tool", "Result two.", call_id="call_2"),
    Message("developer", "Rule three."),
    Message("user", "Question three."),
    Message("assistant", calls=[ToolCall("", "clock", "")], reasoning="Thought two."),
    Message("tool", "Result three."),
]


def local(folder, **settings):
    """A gateway that renders and tokenises with the files in `folder`."""
    return rig(folder, FakeMinimal, {"context_length": 10**6}, tokenizer=str(folder), **settings)


async def prompt_for(raw, messages, **fields):
    """The request that reached the model. It has the prompt as text and as ids."""
    await raw.ask("", messages=messages, **fields)
    return raw.fake.generations[0]
