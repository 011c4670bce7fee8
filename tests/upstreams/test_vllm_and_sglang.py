"""What the real vLLM and SGLang do with model names and probes."""

import re

import pytest

from tests.servers.launch import launch
from tests.servers.models import CONTEXT_LENGTH, JSON_CALLER
from tests.serving import CLIENT, child, samples
from tests.upstreams.programs import chat, gist


@pytest.fixture(scope="module", params=["vllm", "vllm-rust"])
def sides(request):
    with (
        launch(request.param, JSON_CALLER, "--served-model-name", "first", "second") as server,
        child("serve", "--upstream", server.url) as proxy,
    ):
        server.play("<think>Hm</think>Hello!")
        yield server, proxy


@pytest.mark.parametrize("name", [{}, {"model": "first"}, {"model": "second"}])
def test_vllm_under_two_names_names_the_model_as_it_does_directly(sides, name):
    theirs, ours = (gist(chat(side, **name)) for side in sides)
    assert ours == theirs and ours["content"] == "Hello!"


def test_vllm_under_two_names_has_one_model_for_any_name(sides):
    assert gist(chat(sides[1], model="any"))["model"] == "first"


def test_a_prompt_too_long_to_tokenise_is_told_the_models_context(sides):
    error = chat(sides[1], messages=[{"role": "user", "content": "a " * 140_000}]).json()["error"]
    assert error["code"] == "context_length_exceeded"
    assert re.search(rf"context length is {CONTEXT_LENGTH} |> {CONTEXT_LENGTH - 1} maximum", error["message"])


def test_a_long_header_is_taken_as_it_is_directly(sides):
    theirs, ours = (gist(chat(side, {"Cookie": "a=" + "b" * 30_000})) for side in sides)
    assert ours == theirs and ours["content"] == "Hello!"


def test_every_metric_of_vllm_stays(sides):
    server, proxy = sides
    assert samples(CLIENT.get(f"{server.url}/metrics").text).keys() < proxy.metrics().keys()


def test_readiness_makes_sglang_generate_nothing():
    with launch("sglang", JSON_CALLER) as server, child("serve", "--upstream", server.url) as proxy:
        server.play("Hello!")
        assert [CLIENT.get(f"{proxy.url}/readyz").status_code for _ in range(3)] == [200] * 3
        assert server.generations == []
        assert CLIENT.get(f"{server.url}/health", timeout=60).is_success
        assert len(server.generations) == 1
