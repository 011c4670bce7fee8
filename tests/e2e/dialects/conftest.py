import pytest

from tests.replies import PATHS
from tests.scripted import hermes_tokenizer, scripted


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return hermes_tokenizer(tmp_path_factory.mktemp("hermes"))


@pytest.fixture
async def proxy(tokenizer):
    async with scripted(tokenizer) as running:
        yield running


@pytest.fixture(params=PATHS, ids=["chat", "responses", "messages"])
def path(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
