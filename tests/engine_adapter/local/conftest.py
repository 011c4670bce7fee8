"""Tiny checkpoints that many of the engine's tests share."""

import pytest
import torch

from tests.engine_adapter.local import tiny


@pytest.fixture(autouse=True)
def one_thread():
    """Tiny models gain nothing from a second thread, and lose much by waiting for it on a busy machine."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(threads)


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    return tiny.save("llama", tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def with_mtp(tmp_path_factory):
    """A checkpoint whose MTP head is often right."""
    return tiny.save_with_mtp(tmp_path_factory.mktemp("mtp"), faithful=True)
