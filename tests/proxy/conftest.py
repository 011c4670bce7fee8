import pytest

from tests.proxy.rig import rig, tokenizer_for


@pytest.fixture(scope="session")
def hermes_folder(tmp_path_factory):
    return tokenizer_for(tmp_path_factory.mktemp("hermes"))


@pytest.fixture
async def raw(hermes_folder):
    async with rig(hermes_folder) as rigged:
        yield rigged
