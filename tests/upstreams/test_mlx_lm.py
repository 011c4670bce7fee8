"""The proxy in front of a real mlx-lm, whose list shows some of its cache and not the model that it serves."""

import json
from contextlib import contextmanager
from pathlib import Path

import pytest
from huggingface_hub import snapshot_download

from tests.outside import SMALL_MODEL
from tests.serving import CLIENT, child, free_port
from tests.upstreams.programs import chat, gist, start

OTHER = "acme/other"
FILES = ["config.json", "generation_config.json", "model.safetensors", "tokenizer.json", "tokenizer_config.json"]
BRIEF = {"max_tokens": 3}


def cache(hub, name, template, is_listed):
    """The small model under this name, with a template that is short enough for a slow CPU."""
    source, repository = Path(snapshot_download(SMALL_MODEL, allow_patterns=FILES)), name.replace("/", "--")
    snapshot = hub / f"models--{repository}" / "snapshots" / ("a" * 40)
    snapshot.mkdir(parents=True)
    for file in FILES:
        (snapshot / file).symlink_to(source / file)
    (snapshot / "chat_template.jinja").write_text(template)
    if is_listed:
        (snapshot / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {}}))
    (snapshot.parent.parent / "refs").mkdir()
    (snapshot.parent.parent / "refs" / "main").write_text(snapshot.name)


@contextmanager
def served(home, others):
    """The server and the proxy, which share a cache."""
    hub, port = home / "hub", free_port()
    cache(hub, SMALL_MODEL, "One, two,", is_listed=False)
    for name in others:
        cache(hub, name, "Monday, Tuesday,", is_listed=True)
    arguments = ("--model", SMALL_MODEL, "--host", "127.0.0.1", "--port", port)
    with start("mlx-lm", "mlx_lm.server", *arguments, home=home, port=port, HF_HUB_CACHE=hub) as server:
        server.wait_for("/v1/models")
        assert sorted(entry["id"] for entry in CLIENT.get(f"{server.url}/v1/models").json()["data"]) == others
        with child("serve", "--upstream", server.url, HF_HUB_CACHE=str(hub)) as proxy:
            yield server, proxy


@pytest.fixture(scope="module", params=[[], [OTHER], [OTHER, "acme/third"]], ids=["none", "one", "two"])
def others(request):
    return request.param


@pytest.fixture(scope="module")
def sides(others, tmp_path_factory):
    with served(tmp_path_factory.mktemp("mlx"), others) as both:
        yield both


@pytest.mark.parametrize("name", [{"model": SMALL_MODEL}, {"model": "default_model"}, {}])
def test_the_served_model_answers(sides, name):
    theirs, ours = (gist(chat(side, **name, **BRIEF)) for side in sides)
    assert ours == theirs and "three" in ours["content"]
    assert "on mlx-lm: chat mode" in sides[1].output()


def test_another_repository_answers_or_fails_as_it_does_directly(sides, others):
    theirs, ours = (gist(chat(side, model=OTHER, **BRIEF)) for side in sides)
    assert ours == theirs
    assert "Wednesday" in ours["content"] if others else ours == 404


def test_any_name_means_the_served_model_where_there_is_no_choice(sides, others):
    reply = gist(chat(sides[1], model="any", **BRIEF))
    assert reply == 404 if len(others) > 1 else "three" in reply["content"]


@pytest.mark.parametrize("top", [{}, {"top_logprobs": 2}])
def test_an_unstreamed_reply_keeps_its_logprobs(sides, top):
    replies = [chat(side, logprobs=True, **top, **BRIEF).json()["choices"][0] for side in sides]
    theirs, ours = ([entry["logprob"] for entry in reply["logprobs"]["content"]] for reply in replies)
    assert len(ours) == 3 and ours == pytest.approx(theirs, abs=0.2)
