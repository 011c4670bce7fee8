import logging

import pytest


@pytest.fixture(autouse=True)
def restored_logging():
    """A command that runs in this process sets up logging, which would silence the tests after it."""
    loggers = [logging.getLogger(name) for name in ("proxy", "engine_adapter")]
    levels, handlers = [logger.level for logger in loggers], list(logging.root.handlers)
    yield
    logging.root.handlers[:] = handlers
    for logger, level in zip(loggers, levels, strict=True):
        logger.setLevel(level)
