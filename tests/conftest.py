import gc
import logging
import os
from pathlib import Path

import pytest
from hypothesis import settings

# Tests run side by side, and BLAS threads that spin for a busy core slow them many times over.
os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


def pytest_addoption(parser):
    parser.addoption("--build-record", choices=["use", "write"], help="see tests/support/build_record.py")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport():
    """A file name that is not UTF-8 puts surrogates in a captured log, and pytest-xdist cannot send those."""
    report = yield
    report.sections = [
        (title, text.encode(errors="backslashreplace").decode()) for title, text in report.sections
    ]
    return report


@pytest.fixture(autouse=True, scope="module")
def small_collections():
    """What earlier modules have cached would make each full collection take seconds."""
    gc.collect()
    gc.freeze()


@pytest.fixture(autouse=True)
def usual_log_level():
    """A command that runs in this process turns its notices on, which the next test must not inherit."""
    logging.getLogger("nybble").setLevel(logging.NOTSET)


@pytest.fixture(scope="session")
def fixtures():
    """A folder of checkpoints with answers from other implementations. See docs/internals/development.md."""
    folder = os.environ.get("NYBBLE_FIXTURES")
    if not folder:
        pytest.skip("NYBBLE_FIXTURES is not set")
    return Path(folder)
