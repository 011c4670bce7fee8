"""Runs each test on every server, for the models that its `models` mark names, by every route, streamed and not."""

from contextlib import ExitStack
from functools import cache

import pytest

pytest.register_assert_rewrite("tests.servers.comparison", "tests.servers.outcome")

from tests.servers.comparison import ROUTES, Comparison, proxy_for  # noqa: E402
from tests.servers.launch import SERVERS, launch  # noqa: E402
from tests.servers.models import TAG_CALLER  # noqa: E402


def pytest_generate_tests(metafunc):
    if "server" not in metafunc.fixturenames:
        return
    mark = metafunc.definition.get_closest_marker("models")
    deployments = [
        pytest.param((name, model), id=f"{name}-{model.name}", marks=[pytest.mark.slow] if name == "sglang" else [])
        for name in mark.kwargs.get("servers", SERVERS)
        for model in mark.args
    ]
    metafunc.parametrize("server", deployments, indirect=True, scope="session")
    routes = [route for route in ROUTES if route.mode in mark.kwargs.get("modes", ["raw", "chat"])]
    if "stream" in metafunc.fixturenames:
        metafunc.parametrize(("route", "stream"), [_way(route, stream) for route in routes for stream in (True, False)])
    elif "route" in metafunc.fixturenames:
        metafunc.parametrize("route", routes, ids=str)


def _way(route, stream):
    """The half that is not marked slow still has every pair of mode, folder and streaming."""
    is_in_quick_half = stream == (route.has_folder == (route.mode == "raw"))
    name = f"{route}-{'streamed' if stream else 'whole'}"
    return pytest.param(route, stream, id=name, marks=[] if is_in_quick_half else [pytest.mark.slow])


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each server starts once, and only one runs at a time."""
    items.sort(key=lambda item: str(item.callspec.params["server"]) if "server" in item.fixturenames else "")


@pytest.fixture(scope="session")
def server(request):
    name, model = request.param
    # One of the two scripted models gets its tokens in steps of several, as from a busy server.
    merges_steps = model == TAG_CALLER and name != "llama.cpp"
    with launch(name, model, *(["--stream-interval", 4] if merges_steps else [])) as server:
        yield server


@pytest.fixture(scope="session")
def proxies(server):
    """Gives the proxy for a route and flags, started on first use."""
    with ExitStack() as stack:
        yield cache(lambda route, *flags: stack.enter_context(proxy_for(server, route, *flags)))


@pytest.fixture
def compare(server, proxies, route, stream):
    return Comparison(server, proxies(route), stream)


@pytest.fixture
def model(server):
    return server.model
