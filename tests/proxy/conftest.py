import logging

import pytest

from tests.proxy.rig import rig, tokenizer_for


@pytest.fixture(autouse=True)
def restored_logging():
    """A command that runs in this process sets up logging, which would silence the tests after it."""
    loggers = [logging.getLogger(name) for name in ("proxy", "engine_adapter")]
    levels, handlers = [logger.level for logger in loggers], list(logging.root.handlers)
    yield
    logging.root.handlers[:] = handlers
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)


@pytest.fixture(scope="session")
def hermes_folder(tmp_path_factory):
    return tokenizer_for(tmp_path_factory.mktemp("hermes"))


@pytest.fixture
async def raw(hermes_folder):
    async with rig(hermes_folder) as rigged:
        yield rigged
