"""A lowered kernel is kept on disk, and a later driver runs it as if it had lowered it itself."""

import numpy as np
import pytest

from nybble.gpu.emulator import programs


@pytest.fixture
def lowered(tmp_path, monkeypatch):
    names, lower = [], programs.lower
    monkeypatch.setattr(programs, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(
        programs, "lower", lambda kernel, *rest: names.append(kernel.name) or lower(kernel, *rest)
    )
    return names


def run(bench, body, before=""):
    data = np.arange(32, dtype=np.int32)
    bench.run(bench.cuda("int* data", body, before=before), data)
    return data.tolist(), bench.driver.counters.total()


def test_a_kernel_is_lowered_once_and_counted_apart(make_bench, lowered):
    first, second = (run(make_bench(), "data[t] *= 3;") for _ in range(2))
    assert first == second and first[0] == list(range(0, 96, 3))
    assert run(make_bench(), "data[t] *= 5;")[0] == list(range(0, 160, 5))
    assert len(lowered) == 2


def test_a_damaged_entry_is_made_again(make_bench, lowered, tmp_path):
    first = run(make_bench(), "data[t] *= 3;")
    (entry,) = tmp_path.iterdir()
    entry.write_bytes(entry.read_bytes()[:-40])
    assert run(make_bench(), "data[t] *= 3;") == first and len(lowered) == 2


def test_each_driver_has_its_own_global_variables(make_bench, lowered):
    for _ in range(2):
        data, _ = run(make_bench(), "data[t] = seen[t] += t;", before="__device__ int seen[32];")
        assert data == list(range(32))
    assert len(lowered) == 2
