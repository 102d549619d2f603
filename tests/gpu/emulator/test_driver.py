"""The host's side: launch checks, delayed work, capture, memory and counters."""

import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.counters import Counts
from nybble.gpu.emulator.driver import EmulatedDriver, EmulatorFault

ONE_BLOCK = (1, 1, 1)
NULL, TWO, HALF = np.uint64(0), np.int32(2), np.float32(0.5)


@pytest.fixture(scope="module")
def scale(bench):
    body = "__shared__ volatile float x[256]; x[t] = data[t]; data[t] = x[t] * factor + term;"
    return bench.cuda("float* data, int factor, float term", body, attributes="__launch_bounds__(64)")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"arguments": [NULL, TWO]}, "takes 3 arguments, and was given 2"),
        ({"arguments": [TWO, TWO, HALF]}, "argument 0 is .u64, and was given .*int32"),
        ({"arguments": [NULL, NULL, HALF]}, "argument 1 is .u32, and was given .*uint64"),
        ({"arguments": [NULL, HALF, HALF]}, "argument 1 is .u32, and was given .*float32"),
        ({"arguments": [NULL, TWO, TWO]}, "argument 2 is .f32, and was given .*int32"),
        ({"arguments": [NULL, 2, HALF]}, "bare Python int"),
        ({"arguments": [NULL, TWO, 0.5]}, "bare Python float"),
        ({"threads": 65}, "launch bounds of 1 to 64"),
        ({"threads": 0}, "launch bounds"),
        ({"grid": (1, 0, 1)}, r"grid of \(1, 0, 1\)"),
        ({"grid": (1, 65536, 1)}, r"grid of \(1, 65536, 1\)"),
        ({"grid": (1,)}, "three sizes"),
        ({"shared_bytes": (226 << 10) + 1}, "1024 static and 231425 dynamic bytes"),
    ],
)
def test_a_bad_launch_is_refused_at_once(scale, change, message):
    good = {"grid": ONE_BLOCK, "threads": 64, "shared_bytes": 0, "arguments": [NULL, TWO, HALF]}
    with pytest.raises(EmulatorFault, match=f"probe: .*{message}"):
        scale.launch(**{**good, **change})


@pytest.mark.parametrize(("arch", "limit"), [(89, 99 << 10), (90, 227 << 10)])
def test_all_of_the_cards_shared_memory_is_usable_and_no_more(make_bench, arch, limit):
    bench = make_bench(arch=arch)
    function = bench.cuda("int last", "extern __shared__ volatile u8 bytes[]; bytes[last - t] = 1;")
    bench.run(function, np.int32(limit - 1), shared_bytes=limit)
    with pytest.raises(EmulatorFault, match=f"sm_{arch}"):
        bench.run(function, np.int32(0), shared_bytes=limit + 1)


def test_work_runs_only_as_far_as_the_event_that_is_waited_for(bench):
    driver = bench.driver
    pinned, address = driver.allocate_pinned(3), driver.allocate(1)
    pinned[:] = 1, 0, 0
    driver.copy_to_device(address, pinned[:1])
    pinned[0] = 2  # too early, and it shows
    driver.copy_to_host(pinned[1:2], address)
    first = driver.record()
    driver.copy_to_host(pinned[2:], address)
    second = driver.record()
    assert pinned.tolist() == [2, 0, 0]
    first.wait()
    assert pinned.tolist() == [2, 2, 0]
    with pytest.raises(EmulatorFault, match="nothing has waited for"):
        second.seconds_since(first)
    second.wait()
    first.wait()
    assert pinned.tolist() == [2, 2, 2]
    assert second.seconds_since(first) == -first.seconds_since(second)


def test_a_graph_runs_only_on_replay_and_with_its_captured_arguments(bench, scale):
    data = bench.upload(np.ones(32, np.float32))
    arguments = [data, TWO, HALF]

    def enqueue():
        scale.launch(ONE_BLOCK, 32, 0, arguments)
        bench.driver.fill(int(data), 0, 4)

    graph = bench.driver.capture(enqueue)
    arguments[1] = np.int32(100)
    assert (bench.download(data, 128).view(np.float32) == 1).all()
    graph.replay()
    graph.replay()
    assert bench.download(data, 128).view(np.float32).tolist() == [0] + [5.5] * 31


def test_capture_allows_nothing_but_launches_and_fills(bench):
    driver = bench.driver
    pinned, address, event = driver.allocate_pinned(4), driver.allocate(4), driver.record()
    for action in (
        lambda: driver.allocate(4),
        lambda: driver.allocate_pinned(4),
        lambda: driver.release(address),
        lambda: driver.copy_to_device(address, pinned),
        lambda: driver.copy_to_host(pinned, address),
        lambda: driver.capture(list),
        lambda: bench.ptx(".entry probe() { ret; }"),
        driver.capture(list).replay,
        driver.record,
        event.wait,
    ):
        with pytest.raises(EmulatorFault, match="not allowed during capture"):
            driver.capture(action)
    event.wait()


def test_a_graph_that_outlives_its_buffer_faults_and_the_work_behind_it_is_lost(bench, scale):
    data = bench.upload(np.ones(32, np.float32))
    graph = bench.driver.capture(lambda: scale.launch(ONE_BLOCK, 32, 0, [data, TWO, HALF]))
    graph.replay()
    bench.driver.release(int(data))  # waits for that replay
    bench.driver.allocate(128)
    graph.replay()
    first, second = bench.driver.record(), bench.driver.record()
    with pytest.raises(EmulatorFault, match="thread 0: use after release"):
        first.wait()
    with pytest.raises(EmulatorFault, match="lost to a fault"):
        second.wait()
    with pytest.raises(EmulatorFault, match="not a live allocation"):
        bench.driver.release(int(data))


def test_copies_need_this_drivers_pinned_memory_and_stay_in_bounds(bench):
    driver = bench.driver
    address = driver.allocate(8)
    for host in (np.zeros(8, np.uint8), EmulatedDriver().allocate_pinned(8), driver.allocate_pinned(8)[::2]):
        with pytest.raises(EmulatorFault, match="pinned"):
            driver.copy_to_device(address, host)
        with pytest.raises(EmulatorFault, match="pinned"):
            driver.copy_to_host(host, address)
    with pytest.raises(EmulatorFault, match="copy_to_host: out-of-bounds global read of 8 bytes at offset 1"):
        bench.download(address + 1, 8)
    driver.fill(address, 0, 9)
    with pytest.raises(EmulatorFault, match="fill: out-of-bounds"):
        driver.record().wait()


def test_memory_starts_as_poison_and_follows_fills_and_copies(bench, rng):
    size = 300_001
    address, model = bench.driver.allocate(size), np.full(size, 0xFF, np.uint8)
    assert address % 256 == 0
    for turn in range(30):
        start, stop = sorted(rng.integers(0, size + 1, 2).tolist())
        if turn % 3 == 0:
            np.testing.assert_array_equal(bench.download(address + start, stop - start), model[start:stop])
        elif turn % 3 == 1:
            bench.driver.fill(address + start, turn, stop - start)
            model[start:stop] = turn
        else:
            pinned = bench.driver.allocate_pinned((stop - start) // 8)
            pinned[:] = model[start : start + len(pinned)] = rng.integers(0, 256, len(pinned))
            bench.driver.copy_to_device(address + start, pinned)
    np.testing.assert_array_equal(bench.download(address, size), model)


def test_allocations_count_against_the_cards_memory():
    driver = EmulatedDriver(memory_bytes=3 << 29)
    pool = driver.allocate(1 << 30)
    driver.fill(pool, 0, 1 << 30)
    with pytest.raises(DeviceError, match="1073741824 bytes wanted, 536870912 free"):
        driver.allocate(1 << 30)
    driver.release(pool)
    assert driver.free_bytes() == 3 << 29


@pytest.mark.parametrize(
    ("kind", "stride", "sectors", "wavefronts", "conflicts"),
    [
        ("int", 0, 1, 1, 0),
        ("int", 1, 4, 1, 0),
        ("int", 2, 8, 2, 1),
        ("int", 32, 32, 32, 31),
        ("int", 33, 32, 1, 0),
        ("short", 1, 2, 1, 0),
        ("int4", 1, 16, 4, 0),
        ("int4", 8, 32, 32, 28),
    ],
)
def test_counters_follow_the_textbook_cases(bench, kind, stride, sectors, wavefronts, conflicts):
    body = f"extern __shared__ {kind} tile[]; out[t] = tile[t * stride]; out[32 + t] = in[t * stride];"
    function = bench.cuda(f"const {kind}* in, {kind}* out, int stride", body)
    bench.driver.counters.reset()
    bench.run(
        function, np.zeros(2048, np.int32), np.zeros(256, np.int32), np.int32(stride), shared_bytes=8192
    )
    total, width = bench.driver.counters.total(), {"short": 2, "int": 4, "int4": 16}[kind]
    assert total == Counts(
        total.instructions, 32 * width, 64 * width, sectors, 2 * width, wavefronts, conflicts
    )
    lines = bench.driver.counters.by_line("probe")
    assert ["ld.shared" in line for line, counts in lines.items() if counts.wavefronts] == [True]
    assert total.instructions == len(lines)  # one warp, and no branches


def test_a_missing_or_broken_compiler_is_explained(monkeypatch):
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(NybbleError, match=r"needs a C\+\+ compiler.*no-such-compiler"):
        EmulatedDriver()
    monkeypatch.setenv("CXX", "false")
    with pytest.raises(NybbleError, match="could not build the emulator"):
        EmulatedDriver()
