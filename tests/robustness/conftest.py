import gc

import pytest

from tolva import _core


@pytest.fixture
def live_blocks():
    """A function that counts the engine's heap blocks, once no garbage holds any."""

    def count():
        gc.collect()
        return _core.live_blocks()

    gc.collect()
    gc.freeze()  # So that collecting looks only at what the test makes.
    yield count
    gc.unfreeze()
