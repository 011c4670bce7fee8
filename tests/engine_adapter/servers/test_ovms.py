"""What only the adapter for OpenVINO Model Server does, against a fake."""

import pytest

from engine_adapter.errors import EngineError
from tests import fakes
from tests.engine_adapter.connected import connected, read

pytestmark = pytest.mark.usefixtures("empty_model_cache")


async def test_ovms_vouches_for_a_caller_though_its_list_is_public(hermes_folder):
    async with connected(fakes.FakeOvms(hermes_folder, key="secret"), key="secret") as link:
        await link.upstream.authorize({"authorization": "Bearer secret"})
        with pytest.raises(EngineError) as caught:
            await link.upstream.authorize({})
    assert caught.value.status == 401


async def test_ovms_keeps_a_first_tag_that_is_not_its_bos(tmp_path):
    async with connected(fakes.FakeOvms(fakes.build_tokenizer(tmp_path / "plain"))) as link:
        await read(link.complete("<|im_start|>user"))
    assert link.fake.generations[0].prompt == "<|im_start|>user"
