"""What only the bundled engine's adapter does, against a fake."""

import pytest

from engine_adapter.contract import Constraint, Generation
from engine_adapter.errors import EngineError
from tests import fakes
from tests.engine_adapter.connected import connected, read

pytestmark = pytest.mark.usefixtures("empty_model_cache")


async def test_the_bundled_engine_takes_a_constraint_and_no_unknown_field(hermes_folder):
    constraint = Constraint("start: /a/", "reasoning", closers=[(1, 2)], budget=9)
    async with connected(fakes.FakeBundled(hermes_folder)) as link:
        await read(link.engine.complete([1], Generation(link.card, stop_ids={7}, constraint=constraint)))
        with pytest.raises(EngineError, match="`typical_p` is not supported") as caught:
            link.engine.chat_only({"typical_p": 0.5})
    body = link.fake.generations[0].body
    sent = {"grammar": "start: /a/", "phase": "reasoning", "openers": [], "closers": [[1, 2]], "budget": 9}
    assert (body["constraint"], body["stop_token_ids"], caught.value.param) == (sent, [7], "typical_p")
