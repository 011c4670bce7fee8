import pytest

from tests.outside import SMALL_MODEL


@pytest.fixture(scope="session")
def bundled():
    """One proxy on the bundled engine with a real model, for all tests that leave it as they found it."""
    from tests.serving import child

    with child("serve", "--model", SMALL_MODEL) as process:
        yield process
