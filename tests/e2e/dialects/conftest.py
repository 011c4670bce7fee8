"""The proxy in front of a scripted engine.

Starting one takes longer than most of these tests, so the tests of a module share theirs, and with it one event loop.
A test that needs other settings starts its own with `scripted`.
"""

import pytest
import pytest_asyncio

from tests.replies import PATHS
from tests.scripted import hermes_tokenizer, scripted


def pytest_itemcollected(item):
    if pytest_asyncio.is_async_test(item):
        item.add_marker(pytest.mark.asyncio(loop_scope="module"), append=False)


@pytest.fixture(scope="session")
def tokenizer(tmp_path_factory):
    return hermes_tokenizer(tmp_path_factory.mktemp("hermes"))


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_proxy(tokenizer):
    async with scripted(tokenizer) as running:
        yield running


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def shared_live_proxy(tokenizer):
    async with scripted(tokenizer, stream_arguments=True) as running:
        yield running


async def reset(proxy):
    """Forget the last test's scripts and generations. The round trip lets any request still on its way arrive."""
    await proxy.http.get("/v1/models")
    proxy.engine.script("Hello!")
    proxy.engine.generations.clear()
    return proxy


@pytest_asyncio.fixture(loop_scope="module")
async def proxy(shared_proxy):
    return await reset(shared_proxy)


@pytest_asyncio.fixture(loop_scope="module")
async def live_proxy(shared_live_proxy):
    """A proxy with --stream-arguments."""
    return await reset(shared_live_proxy)


@pytest.fixture(params=PATHS, ids=["chat", "responses", "messages"])
def path(request):
    return request.param


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param
