import threading

import pytest

from proxy.offload import offloaded


@pytest.mark.parametrize(("unit", "small", "large"), [("size", 1000, 10**6), ("messages", 5, 500), ("tools", 5, 100)])
async def test_only_large_work_goes_to_a_thread(unit, small, large):
    assert await offloaded(threading.get_ident, **{unit: small}) == threading.get_ident()
    assert await offloaded(threading.get_ident, **{unit: large}) != threading.get_ident()
