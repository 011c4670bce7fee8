"""Reading a model's tokenizer and template from a folder or the Hugging Face cache."""

import pytest

from proxy.errors import ApiError
from proxy.prompting.files import files_in, load_files
from tests.fakes import CHATML, HERMES, build_tokenizer


def test_a_folder_is_read_again_only_when_it_changes(tmp_path):
    folder = str(build_tokenizer(tmp_path))
    first = files_in(folder, False)
    assert first.template == CHATML
    assert files_in(folder, False) is first
    build_tokenizer(tmp_path, template=HERMES)
    assert files_in(folder, False).template == HERMES


@pytest.fixture
def offline_cache(monkeypatch, tmp_path):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    return tmp_path


def test_a_cached_model_loads_offline_though_it_lacks_an_optional_file(offline_cache):
    repository, commit = offline_cache / "models--acme--cached", "a" * 40
    snapshot = build_tokenizer(repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    files = load_files("acme/cached", False)
    assert not (snapshot / "config.json").exists()
    assert (files.folder, files.template, files.model_type) == (str(snapshot), CHATML, None)


def test_a_source_that_is_no_folder_and_no_model_is_named(offline_cache):
    with pytest.raises(ApiError, match="from /no/such/folder: it is neither a folder nor"):
        load_files("/no/such/folder", False)
