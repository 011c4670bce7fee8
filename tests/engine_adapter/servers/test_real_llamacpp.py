"""The proxy in front of a real llama.cpp."""

import json
import time

import openai
import pytest

from tests.engine_adapter.connected import MARKERS, QUESTION, TOOLS
from tests.engine_adapter.drop_in import LONG_STORY, DropIn
from tests.engine_adapter.gguf_model import FIRST_SPARE_ID, gguf_of
from tests.engine_adapter.real_servers import ask, calls_of, client_of, llama_server
from tests.fakes import HERMES
from tests.outside import SMALL_MODEL, program, shared_text
from tests.serving import CLIENT, child

DEEPSEEK = [
    f"<｜{word}｜>" for word in ("tool▁calls▁begin", "tool▁call▁begin", "tool▁sep", "tool▁call▁end", "tool▁calls▁end")
]
CONTROL_TOKENS = (*MARKERS, *DEEPSEEK, "<｜User｜>", "<｜Assistant｜>", "<｜end▁of▁sentence｜>")
ARGUMENTS = '{"city": "Paris 🦩"}'


@pytest.fixture(scope="module", autouse=True)
def installed():
    program("llama-server")


@pytest.fixture(scope="module")
def server():
    with llama_server(gguf_of(SMALL_MODEL)) as process:
        yield process


@pytest.fixture(scope="module")
def proxy(server):
    with child("serve", "--upstream", server.url) as process:
        yield process


class TestDefaultServer(DropIn):
    def endless(self):
        return {"extra_body": {"ignore_eos": True}}

    def test_the_slot_is_idle_once_the_client_has_left(self, server, proxy):
        def busy():
            return CLIENT.get(f"{server.url}/slots").json()[0]["is_processing"]

        with client_of(proxy).chat.completions.create(model="any", messages=LONG_STORY, stream=True, **self.endless()):
            assert busy()
        deadline = time.monotonic() + 5
        while busy():
            assert time.monotonic() < deadline

    def test_chat_mode_makes_a_demanded_call_and_keeps_to_a_schema(self, server):
        with child("serve", "--upstream", server.url, "--mode", "chat") as proxy:
            reply = ask(client_of(proxy), QUESTION, tools=TOOLS[:1], tool_choice="required", max_tokens=400)
            schema = {
                "name": "city",
                "schema": {
                    "type": "object",
                    "properties": {"city": {"enum": ["Paris"]}},
                    "required": ["city"],
                    "additionalProperties": False,
                },
            }
            answer = ask(client_of(proxy), QUESTION, response_format={"type": "json_schema", "json_schema": schema})
        assert json.loads(answer.message.content) == {"city": "Paris"}
        assert (calls_of(reply)[0][0], reply.finish_reason) == ("get_weather", "tool_calls")

    def test_a_long_prompt_is_refused(self, proxy):
        with pytest.raises(openai.BadRequestError) as caught:
            ask(client_of(proxy), [{"role": "user", "content": "a " * 3000}])
        assert caught.value.code == "context_length_exceeded"

    def test_logprobs_are_the_servers_own(self, server, proxy):
        theirs, ours = (
            ask(client_of(s), QUESTION, max_tokens=4, logprobs=True, top_logprobs=2) for s in (server, proxy)
        )
        assert [entry.token for entry in ours.logprobs.content] == [entry.token for entry in theirs.logprobs.content]
        assert [len(entry.top_logprobs) for entry in ours.logprobs.content] == [2] * 4


def grammar_of(parts):
    """Makes the model write `parts`, each marker as its one control token."""
    words = [
        f"<[{FIRST_SPARE_ID + CONTROL_TOKENS.index(part)}]>"
        if part in CONTROL_TOKENS
        else json.dumps(part, ensure_ascii=False)
        for part in parts
    ]
    return {"grammar": f"root ::= {' '.join(words)}"}


HERMES_OUTPUT = [
    "<think>",
    "\nHm\n",
    "</think>",
    "\n\n",
    "<tool_call>",
    f'\n{{"name": "get_weather", "arguments": {ARGUMENTS}}}\n',
    "</tool_call>",
]
DEEPSEEK_OUTPUT = ["Hm", "</think>", *DEEPSEEK[:2], "get_weather", DEEPSEEK[2], ARGUMENTS, *DEEPSEEK[3:]]


@pytest.mark.parametrize(
    ("template", "output"),
    [(None, HERMES_OUTPUT), ("deepseek-ai-DeepSeek-V3.1.jinja", DEEPSEEK_OUTPUT)],
    ids=["hermes", "deepseek-v31"],
)
def test_control_tokens_are_parsed_behind_a_key_and_a_bos_is_not_doubled(tmp_path, template, output):
    (tmp_path / "template").write_text(shared_text(f"templates/{template}") if template else HERMES)
    flags = ["--chat-template-file", tmp_path / "template", "--api-key", "secret"]
    flags += ["--override-kv", "tokenizer.ggml.add_bos_token=bool:true"]
    with (
        llama_server(gguf_of(SMALL_MODEL, CONTROL_TOKENS), *flags) as server,
        child("serve", "--upstream", server.url, "--upstream-key", "secret") as proxy,
    ):
        reply = ask(client_of(proxy, "secret"), QUESTION, tools=TOOLS[:1], extra_body=grammar_of(output))
        theirs, ours = (
            client_of(side, "secret").chat.completions.create(model="any", messages=QUESTION, max_tokens=1).usage
            for side in (server, proxy)
        )
        with pytest.raises(openai.AuthenticationError):
            ask(client_of(proxy), QUESTION)
    assert (reply.message.reasoning_content, reply.message.content or "") == ("Hm", "")
    assert (calls_of(reply), reply.finish_reason) == ([("get_weather", json.loads(ARGUMENTS))], "tool_calls")
    assert ours.prompt_tokens == theirs.prompt_tokens
