"""Fixtures for the tests against real servers, which `setup.sh` installs."""

import pytest

from tests.outside import ROOT

pytest.register_assert_rewrite("tests.engine_adapter.drop_in")


@pytest.fixture(scope="session")
def their_python():
    python = ROOT / ".tools" / "upstreams-python" / "bin" / "python"
    return python if python.exists() else pytest.skip("tests/upstreams/setup.sh has not been run")
