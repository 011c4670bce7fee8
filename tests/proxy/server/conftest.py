"""A scripted vLLM, and a proxy in front of it."""

from contextlib import AsyncExitStack

import httpx
import pytest

from tests.fakes import HERMES, FakeVllm, build_tokenizer
from tests.serving import in_process


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    markers = ["<tool_call>", "</tool_call>", "<think>", "</think>"]
    return build_tokenizer(tmp_path_factory.mktemp("tokenizer"), plain_markers=markers, template=HERMES)


@pytest.fixture
async def fake(folder):
    async with FakeVllm(folder) as fake:
        yield fake


@pytest.fixture
async def proxy(fake):
    """Starts a proxy with the given settings in front of `fake`, and gives a client for it."""
    async with AsyncExitStack() as stack:

        async def start(**settings):
            url = await stack.enter_async_context(in_process(**{"upstream": fake.url, **settings}))
            return await stack.enter_async_context(httpx.AsyncClient(base_url=url, trust_env=False, verify=False))

        yield start
