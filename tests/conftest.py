import logging

import pytest

from tests.outside import SMALL_MODEL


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
def bundled():
    """One proxy on the bundled engine with a real model, for all tests that leave it as they found it."""
    from tests.serving import child

    with child("serve", "--model", SMALL_MODEL) as process:
        yield process
