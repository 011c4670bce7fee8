"""The whole proxy in front of a server, and a function that sends it one request."""

from contextlib import asynccontextmanager

import httpx

from tests.bodies import request_body
from tests.replies import CHAT, read_reply
from tests.serving import in_process


@asynccontextmanager
async def asking(url, **settings):
    async with (
        in_process(upstream=url, reasoning_key="reasoning", **settings) as ours,
        httpx.AsyncClient(base_url=ours, timeout=60, verify=False) as client,
    ):

        async def ask(path=CHAT, **options):
            return read_reply(path, await client.post(path, json=request_body(path, **options)))

        yield ask
