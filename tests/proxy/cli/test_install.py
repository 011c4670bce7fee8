"""The advice on how to install the engine extra, from the records that pip, pipx and uv write."""

import json
import re
import tomllib
from importlib.metadata import PathDistribution

import pytest

from proxy.cli import install
from tests.outside import ROOT

WHEEL = "https://example.com/tokensieve-0.1.0-py3-none-any.whl"


@pytest.fixture
def command(tmp_path):
    def run(source, **files):
        for name, text in {"direct_url.json": source and json.dumps(source), **files}.items():
            if text:
                (tmp_path / name).write_text(text)
        return install.engine_command(PathDistribution(tmp_path), tmp_path, "/my env/python")

    return run


@pytest.mark.parametrize(
    ("files", "installer"),
    [
        ({"INSTALLER": "pip\n"}, "'/my env/python' -m pip install"),
        ({"INSTALLER": "uv"}, "uv pip install --python '/my env/python'"),
        ({"INSTALLER": "uv", "uv-receipt.toml": "[tool]"}, "uv tool install"),
        ({"INSTALLER": "uv", "pipx_metadata.json": "{}"}, "pipx install --force"),
    ],
)
def test_the_tool_that_made_the_environment_adds_to_it(command, files, installer):
    assert command({"url": WHEEL}, **files) == f"{installer} 'tokensieve[engine] @ {WHEEL}'"


def test_a_repository_stays_at_its_commit(command, tmp_path):
    said = command({"url": tmp_path.as_uri(), "vcs_info": {"vcs": "git", "commit_id": "7df1a91"}})
    assert said.endswith(f"'tokensieve[engine] @ git+file://localhost{tmp_path}@7df1a91'")


def test_an_editable_install_stays_editable(command, tmp_path):
    said = command({"url": tmp_path.as_uri(), "dir_info": {"editable": True}})
    assert said.endswith(f"--editable '{tmp_path}[engine]'")


@pytest.mark.parametrize("source", [None, {"url": "file:///deleted/tokensieve-0.1.0-py3-none-any.whl"}])
def test_with_no_source_it_is_never_asked_for_by_name(command, source):
    assert command(source).endswith("pip install '.[engine]'  # in a clone of the repository")


def test_every_package_of_the_extra_is_looked_for():
    extra = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["optional-dependencies"]["engine"]
    assert sorted(re.match(r"\w+", line)[0] for line in extra) == list(install._ENGINE_MODULES)
