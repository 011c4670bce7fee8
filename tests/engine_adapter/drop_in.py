"""What must hold with the proxy in front of any real server, given nothing but `--upstream`."""

import pytest

from tests.engine_adapter.connected import QUESTION, TOOLS
from tests.engine_adapter.real_servers import ask, calls_of, client_of

CAPITAL = [{"role": "user", "content": "What is the capital of France?"}]
ECHOES = [{"role": role, "content": "Hi 😀 there"} for role in ["user", "assistant"] * 3 + ["user"]]
LONG_STORY = [{"role": "user", "content": "Write a very long story about a lighthouse, in twenty chapters."}]


class DropIn:
    """Needs the fixtures `server`, which serves SmolLM2-135M-Instruct one request at a time, and `proxy`."""

    def endless(self):
        """Options that make the server write for a minute or more."""
        raise NotImplementedError

    @pytest.mark.parametrize(("messages", "shows"), [(CAPITAL, "Paris"), (ECHOES, "😀")], ids=["plain", "emoji"])
    def test_greedy_text_is_the_servers_own(self, server, proxy, messages, shows):
        ask(client_of(server), messages, max_tokens=1)  # A cached prompt gives slightly other logits than a fresh one.
        theirs, ours = (ask(client_of(side), messages, max_tokens=40) for side in (server, proxy))
        assert (ours.message.content, ours.finish_reason) == (theirs.message.content, theirs.finish_reason)
        assert shows in ours.message.content

    @pytest.mark.parametrize(
        ("choice", "permitted"),
        [
            ("required", {"get_weather", "get_time"}),
            ({"type": "function", "function": {"name": "get_time"}}, {"get_time"}),
        ],
        ids=["required", "named"],
    )
    def test_a_demanded_call_is_made(self, proxy, choice, permitted):
        reply = ask(client_of(proxy), QUESTION, tools=TOOLS, tool_choice=choice, max_tokens=400)
        assert reply.finish_reason == "tool_calls"
        assert calls_of(reply) and all(name in permitted and "city" in values for name, values in calls_of(reply))

    def test_a_client_that_leaves_frees_the_slot(self, proxy):
        client = client_of(proxy)
        with client.chat.completions.create(model="any", messages=LONG_STORY, stream=True, **self.endless()) as stream:
            next(chunk for chunk in stream if chunk.choices[0].delta.content)
        assert ask(client.with_options(timeout=15), QUESTION, max_tokens=1).finish_reason == "length"
