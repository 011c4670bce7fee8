"""The proxy in front of a real Ollama."""

import os
import subprocess

import openai
import pytest

from tests.engine_adapter.drop_in import DropIn
from tests.engine_adapter.gguf_model import gguf_of
from tests.engine_adapter.real_servers import ask, client_of
from tests.outside import SMALL_MODEL, program
from tests.serving import CLIENT, Child, child, free_port
from tests.upstreams.programs import chat

MANY_WORDS = {"type": "array", "items": {"type": "string"}, "minItems": 900}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    ollama, home, port = program("ollama"), tmp_path_factory.mktemp("ollama"), free_port()
    settings = {"OLLAMA_HOST": f"127.0.0.1:{port}", "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}
    env = os.environ | settings | {"HOME": str(home)}
    (home / "Modelfile").write_text(f"FROM {gguf_of(SMALL_MODEL)}\nPARAMETER num_thread 1\n")
    with Child([ollama, "serve"], port, env) as process:
        process.wait_for("/api/version")
        subprocess.run([ollama, "create", "smol"], cwd=home, env=env, check=True, capture_output=True)
        yield process


@pytest.fixture(scope="module", params=["auto", "raw"])
def proxy(server, request):
    with child("serve", "--upstream", server.url, "--mode", request.param) as process:
        yield process


class TestOllama(DropIn):
    def endless(self):
        return {"response_format": {"type": "json_schema", "json_schema": {"name": "words", "schema": MANY_WORDS}}}

    def test_a_name_is_taken_as_the_server_takes_it(self, server, proxy):
        for name in ("SMOL", "registry.ollama.ai/library/smol"):
            theirs, ours = (chat(side, model=name, max_tokens=1).json() for side in (server, proxy))
            assert ours["model"] == theirs["model"] == name

    def test_the_context_is_the_flags_and_a_long_prompt_is_not_cut(self, server):
        with child("serve", "--upstream", server.url, "--context-length", 256) as proxy:
            with pytest.raises(openai.BadRequestError) as caught:
                ask(client_of(proxy), [{"role": "user", "content": "a " * 300}])
            ask(client_of(proxy), [{"role": "user", "content": "Hello"}], max_tokens=1)
        assert caught.value.code == "context_length_exceeded"
        assert CLIENT.get(f"{server.url}/api/ps").json()["models"][0]["context_length"] == 256
