"""Reasoning that a client sends back reaches a template that reads only a message's content."""

from tests.fakes import build_tokenizer
from tests.proxy.rig import ONLY_CONTENT
from tests.replies import CHAT, MESSAGES, RESPONSES
from tests.scripted import MARKERS, scripted, thought

ASK = {"role": "user", "content": "Who is on call?"}
NEXT_TURN = {
    CHAT: lambda reply: {"messages": [ASK, reply["choices"][0]["message"], ASK]},
    RESPONSES: lambda reply: {"input": [ASK], "previous_response_id": reply["id"]},
    MESSAGES: lambda reply: {
        "messages": [ASK, {"role": "assistant", "content": reply["content"]}, ASK],
        "max_tokens": 99,
    },
}


async def test_the_next_prompt_holds_the_turn_as_the_model_wrote_it(tmp_path, path):
    output = thought("It is in the notes.") + "Marta."
    first = {"input": [ASK]} if path == RESPONSES else {"messages": [ASK], "max_tokens": 99}
    async with scripted(build_tokenizer(tmp_path, plain_markers=MARKERS, template=ONLY_CONTENT)) as proxy:
        proxy.engine.script(output)
        reply = (await proxy.http.post(path, json={"model": "fake-model", **first})).json()
        before = proxy.prompt
        await proxy.send(path, {"model": "fake-model", **NEXT_TURN[path](reply)})
        assert proxy.prompt.startswith(before + output)
