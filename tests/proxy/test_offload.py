"""Large work goes to a thread, and stops when its client leaves."""

import asyncio
import threading

import pytest

from engine_adapter.contract import Conversation
from proxy.budget import CURRENT_LEASE, Budget
from proxy.dialects import chat
from proxy.offload import cancellation_point, in_thread, offloaded
from proxy.prompting.renderers import LocalRenderer
from proxy.server.body import estimate_cost, parse
from proxy.settings import Settings
from tests.serving import until


@pytest.mark.parametrize(("unit", "small", "large"), [("size", 1000, 10**6), ("messages", 5, 500), ("tools", 5, 500)])
async def test_only_large_work_goes_to_a_thread(unit, small, large):
    assert await offloaded(threading.get_ident, **{unit: small}) == threading.get_ident()
    assert await offloaded(threading.get_ident, **{unit: large}) != threading.get_ident()


async def test_short_work_does_not_wait_for_long_work():
    done = threading.Event()
    long = [asyncio.create_task(offloaded(done.wait, size=10**8)) for _ in range(10)]
    await asyncio.sleep(0)
    await asyncio.wait_for(offloaded(done.set, size=10**6), 10)
    await asyncio.gather(*long)


@pytest.mark.parametrize(
    "work",
    [
        cancellation_point,
        lambda: estimate_cost(b"{}", 10),
        lambda: parse(b"{}", 10),
        lambda: chat.read({"messages": [{"role": "user", "content": "Hi"}]}),
    ],
)
async def test_work_stops_when_its_client_leaves_and_holds_its_place_until_then(work):
    budget, began, go_on, finished = Budget(Settings()), threading.Event(), threading.Event(), []
    CURRENT_LEASE.set(lease := budget.open())
    task = asyncio.create_task(in_thread(lambda: (began.set(), go_on.wait(), work(), finished.append(True))))
    await until(began.is_set)
    task.cancel()
    await asyncio.wait([task])
    lease.release()
    assert budget.requests == 1
    go_on.set()
    await until(lambda: budget.requests == 0)
    assert not finished


async def test_a_template_that_takes_for_ever_is_stopped():
    template = (
        "{% for a in messages %}{% for b in messages %}{% for c in messages %}{% endfor %}{% endfor %}.{% endfor %}"
    )
    renderer, budget = LocalRenderer.probe(template, None, {}), Budget(Settings())
    CURRENT_LEASE.set(lease := budget.open())
    task = asyncio.create_task(renderer.render(Conversation([{"role": "user", "content": "Hi"}] * 2000), {}))
    await asyncio.sleep(0.1)
    task.cancel()
    await asyncio.wait([task])
    lease.release()
    await until(lambda: budget.requests == 0)
