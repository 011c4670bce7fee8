"""Fixtures for the adapters' tests."""

import pytest

from tests.engine_adapter.connected import MARKERS
from tests.fakes import HERMES, build_tokenizer

pytest.register_assert_rewrite("tests.engine_adapter.drop_in")


@pytest.fixture(scope="session")
def hermes_folder(tmp_path_factory):
    """A model with a BOS, whose markers are special tokens: both are easy to get wrong."""
    folder = tmp_path_factory.mktemp("hermes")
    return build_tokenizer(folder, MARKERS, template=HERMES, bos="<s>", generation_config={"temperature": 0.6})


@pytest.fixture
def empty_model_cache(monkeypatch, tmp_path):
    """Hides this machine's Hugging Face cache, so that no model's folder is found there."""
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "hub"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path / "hub"
