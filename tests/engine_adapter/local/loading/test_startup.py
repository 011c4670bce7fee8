"""Start-up sizes the context, reads the model's defaults, and names what it must refuse."""

import json

import pytest

from engine_adapter.errors import EngineError
from engine_adapter.local.loading.startup import start
from tests.engine_adapter.local import tiny


def test_remote_code_is_not_run_unless_asked_for(tmp_path):
    tiny.save("llama", tmp_path)
    config = json.loads((tmp_path / "config.json").read_text())
    config |= {"model_type": "own", "auto_map": {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    with pytest.raises(EngineError, match="pass --trust-remote-code"):
        tiny.engine(tmp_path)
    assert not (tmp_path / "ran").exists()


def test_a_checkpoint_that_lacks_weights_is_refused(tmp_path):
    tiny.save("llama", tmp_path)
    tiny.model("llama", num_hidden_layers=3).config.save_pretrained(tmp_path)
    with pytest.raises(EngineError, match="lacks 9 of the model's weights"):
        tiny.engine(tmp_path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"context_length": 2000}, "the model's limit is 1024"),
        ({"context_length": 512, "cache_tokens": 64}, "room for 64 tokens"),
        ({"device": "cuda:99"}, "no device cuda:99"),
    ],
)
def test_impossible_options_are_named(llama, changes, message):
    with pytest.raises(EngineError, match=message):
        tiny.engine(llama, **changes)


def test_the_context_never_exceeds_the_cache_and_the_cache_never_exceeds_the_need(llama):
    assert start(tiny.options(llama, cache_tokens=64), llama)[1].context_length == 64
    engine, model = start(tiny.options(llama, cache_tokens=None, max_batch=2), llama)
    assert (model.context_length, engine.pages.count) == (1024, 128)


def test_a_context_that_memory_cuts_short_is_reported(llama, monkeypatch, caplog):
    monkeypatch.setattr("engine_adapter.local.loading.startup.cache_memory", lambda _: 1 << 15)
    assert start(tiny.options(llama, cache_tokens=None), llama)[1].context_length == 128
    assert "only 128 tokens, of the model's 1024" in caplog.text


@pytest.mark.parametrize(
    ("stated", "defaults"),
    [
        ({}, {"temperature": 0}),
        ({"do_sample": True, "top_k": 20}, {"temperature": 1, "top_k": 20}),
        ({"temperature": 0.6, "top_p": 0.9}, {"temperature": 0.6, "top_p": 0.9}),
        ({"do_sample": False, "temperature": 0.6}, {"temperature": 0}),
    ],
)
def test_defaults_and_stop_ids_are_the_models_own(tmp_path, stated, defaults):
    tiny.save("llama", tmp_path)
    (tmp_path / "generation_config.json").write_text(json.dumps(stated | {"eos_token_id": [7, 9]}))
    _, model = start(tiny.options(tmp_path), tmp_path)
    assert (model.defaults, model.eos_ids) == (defaults, {7, 9, tiny.EOS})
