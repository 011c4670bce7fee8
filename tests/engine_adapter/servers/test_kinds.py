"""Adding a kind of server, as docs/upstreams.md says to."""

from engine_adapter.servers.kinds import KINDS, UpstreamKind
from tests.bodies import WEATHER
from tests.e2e.manual import blocks
from tests.engine_adapter.asking import asking
from tests.engine_adapter.connected import CALL
from tests.fakes import FakeVllm


class FakeAcme(FakeVllm):
    owner = "acme-serve"


async def test_the_example_adapter_serves_a_call_in_raw_mode(hermes_folder, monkeypatch):
    (example,) = blocks("docs/upstreams.md", "python")
    names = {}
    exec(example, names)
    monkeypatch.setitem(KINDS, "acme", UpstreamKind(names["Acme"], owners={"acme-serve"}))
    async with FakeAcme(hermes_folder) as fake, asking(fake.url) as ask:
        fake.script(CALL)
        assert (await ask(tools=[WEATHER])).calls == [("get_weather", {"city": "Paris"})]
    (seen,) = fake.generations
    assert seen.path == "/v1/completions" and "return_token_ids" not in seen.body
