"""The typed launcher and the copies, on the emulated driver, which runs nothing until it is waited for."""

import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.cache import cache_folder
from nybble.gpu.cuda import memory
from nybble.gpu.cuda.compiler import Source
from nybble.gpu.cuda.kernel import BFLOAT16, Kernels
from nybble.gpu.emulator.driver import EmulatedDriver

SCALE = Source(
    "scale.cu",
    (("BF16", 0),),
    """#include "common/ptx.cuh"
KERNEL(32) scale(const half* unused, float* values,
                 float factor, int count) {
  if (threadIdx.x < count) values[threadIdx.x] *= factor;
}""",
)


@pytest.fixture
def driver():
    return EmulatedDriver()


def test_arguments_go_by_name_and_are_checked_against_their_c_types(driver):
    held, kernel = memory.Memory(driver, 0), Kernels(driver)[SCALE]
    values = held.empty((4,), np.float32)
    held.write(values, np.ones(4, np.float32))
    good = {"count": 3, "factor": 2.5, "values": values, "unused": held.empty((1,), np.float16)}
    kernel.launch((1,), **good)
    assert held.read(values).tolist() == [2.5, 2.5, 2.5, 1]

    for name, wrong in [
        ("factor", 2),
        ("count", 3.0),
        ("values", values.view(np.int32)),
        ("values", values.address),
        ("unused", held.empty((1,), BFLOAT16)),
        ("extra", 1),
    ]:
        with pytest.raises(TypeError, match=name):
            kernel.launch((1,), **good | {name: wrong})
    with pytest.raises(OverflowError):
        kernel.launch((1,), **good | {"count": 2**31})


def test_writes_survive_the_staging_ring_going_round(driver, monkeypatch):
    monkeypatch.setattr(memory, "SEGMENT_BYTES", 1024)
    held, rng = memory.Memory(driver, 0), np.random.default_rng(0)
    wanted = [rng.integers(0, 256, size, np.uint8) for size in (1, 700, 700, 9000, 0, 1024, 300, 5000)]
    arrays = [held.empty(values.shape, np.uint8) for values in wanted]
    for array, values in zip(arrays, wanted, strict=True):
        given = values.copy()
        held.write(array, given)
        given[:] = 0
    assert all(np.array_equal(held.read(array), values) for array, values in zip(arrays, wanted, strict=True))


def test_two_reads_may_be_outstanding(driver):
    held = memory.Memory(driver, 8)
    array, results = held.empty((2,), np.int32), []
    for value in (1, 2):
        held.write(array, np.int32([value, value]))
        results.append(held.start_read(array))
    assert [result().tolist() for result in reversed(results)] == [[2, 2], [1, 1]]


def test_scratch_memory_is_returned(driver):
    held = memory.Memory(driver, 0)
    kept, before = held.zeros((10,), np.uint8), driver.free_bytes()
    with held.scratch():
        held.empty((1000,), np.float32)
    assert driver.free_bytes() == before
    assert not held.read(kept).any()


def test_a_cache_that_cannot_be_written_names_the_remedy(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "file"))
    with pytest.raises(NybbleError, match=r"cannot write to the cache .*NYBBLE_CACHE_DIR"):
        cache_folder("kernels")
