import os
from pathlib import Path

import pytest
from hypothesis import settings

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(scope="session")
def fixtures():
    """A folder of checkpoints with answers from other implementations. See docs/development.md."""
    folder = os.environ.get("NYBBLE_FIXTURES")
    if not folder:
        pytest.skip("NYBBLE_FIXTURES is not set")
    return Path(folder)
