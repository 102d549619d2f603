import pytest

from nybble.tools.bench import ceilings, timing


@pytest.fixture(autouse=True)
def little_data(monkeypatch):
    """In earnest, each measurement goes through hundreds of megabytes."""
    monkeypatch.setattr(timing, "COLD_BYTES", 1 << 12)
    monkeypatch.setattr(ceilings, "COLD_BYTES", 1 << 18)
    monkeypatch.setattr(ceilings, "HOST_MATRIX", 64)
