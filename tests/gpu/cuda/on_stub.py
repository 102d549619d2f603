"""CudaDriver, CuPy and cuda-bindings on stub_libcuda.c. test_driver.py runs this file in a child process."""

import gc
import json
import struct
import sys
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from nybble.gpu.cuda import nvrtc
from nybble.gpu.cuda.context import CudaContext
from nybble.gpu.cuda.detect import why_no_gpu
from nybble.gpu.cuda.driver import CudaDriver, _read_card
from nybble.gpu.driver import Binary, DeviceError
from support.stub_runtime import answer_for_the_runtime

ARGUMENTS = [np.int32(-7), np.uint64(0xFEDCBA9876543210), np.float32(1e-5), np.uint32(2**32 - 1)]
ENTRY = "kernel_4844"  # the widths of those
SHARED = (227 << 10) - 1024  # what the stub's kernels leave of an H100's shared memory


@pytest.fixture(autouse=True, scope="session")
def without_the_runtime():
    answer_for_the_runtime()


@pytest.fixture(autouse=True)
def calls(tmp_path, monkeypatch):
    """Gives the calls that the stub has logged since it was last asked."""
    gc.collect()
    log = tmp_path / "calls"
    log.touch()
    monkeypatch.setenv("STUB_LOG", str(log))
    with log.open() as lines:
        yield lambda: [SimpleNamespace(**json.loads(line)) for line in lines.readlines()]


@pytest.fixture
def driver():
    return CudaDriver()


@pytest.fixture
def stream(driver, calls):
    (created,) = calls()
    assert (created.call, created.flags) == ("cuStreamCreate", 1)  # non-blocking
    return created.stream


@pytest.fixture
def binary(tmp_path):
    (tmp_path / "digest.cubin").touch()
    return Binary("digest", tmp_path / "digest.cubin", "", "")


@pytest.fixture
def function(driver, stream, binary, calls):
    function = driver.load(binary, ENTRY)
    gc.collect()
    assert [(call.call, call.path) for call in calls()] == [("cuModuleLoad", str(binary.cubin))]
    return function


def names(calls):
    return [call.call for call in calls]


@pytest.mark.parametrize(
    ("arch", "shared"), [(90, 227 << 10), (87, 163 << 10), (103, 227 << 10), (121, 99 << 10)]
)
def test_the_card_is_described_by_what_it_reports(monkeypatch, arch, shared):
    monkeypatch.setenv("STUB_ARCH", str(arch))
    monkeypatch.setenv("STUB_SHARED", str(shared))
    monkeypatch.setenv("STUB_VERSION", "13020")
    card = CudaDriver(1).card
    assert (card.name, card.arch, card.sms, card.shared_bytes) == ("Stub 1", arch, 133, shared)
    assert card.driver_version.endswith("(CUDA 13.2)")


@pytest.mark.parametrize("variable", ["STUB_INTEGRATED", "STUB_TIMEOUT"])
def test_unified_memory_and_a_display_are_read_from_their_attributes(monkeypatch, variable):
    monkeypatch.setattr("nybble.gpu.cuda.driver.has_display", lambda bus_id: bus_id != "FFFF:FF:1F.0")
    monkeypatch.setenv(variable, "1")
    card = CudaDriver().card
    assert (card.integrated, card.drives_display) == (
        variable == "STUB_INTEGRATED",
        variable == "STUB_TIMEOUT",
    )
    assert CudaDriver(1).card.drives_display


def test_a_launch_passes_exact_bytes_on_our_stream(function, stream, calls):
    function.launch((70000, 2, 3), 128, 4096, ARGUMENTS)
    (launch,) = calls()
    assert launch.arguments == struct.pack("<iQfI", -7, 0xFEDCBA9876543210, 1e-5, 2**32 - 1).hex()
    assert (launch.grid, launch.block, launch.shared) == ([70000, 2, 3], [128, 1, 1], 4096)
    assert launch.stream == stream


@pytest.mark.parametrize(
    ("arch", "version", "overlaps"),
    [(89, 13000, False), (90, 12020, False), (90, 12030, True), (120, 13000, True)],
)
def test_overlap_needs_the_card_and_the_driver(driver, monkeypatch, arch, version, overlaps):
    monkeypatch.setenv("STUB_ARCH", str(arch))
    context = CudaContext(0)
    context.cuda_version = divmod(version // 10, 100)
    assert _read_card(context).overlaps is overlaps


def test_an_overlapping_launch_differs_by_its_attribute_alone_and_is_captured(driver, binary, calls):
    function = driver.load(replace(binary, ptx="griddepcontrol.wait;"), ENTRY)
    calls()

    def enqueue():
        for grid in ((5, 2, 3), (5, 2, 3), (7, 1, 1)):
            function.launch(grid, 128, 4096, ARGUMENTS, overlap=True)

    enqueue()
    first, second, third = eager = calls()
    assert vars(second) == vars(first) | {"early": 1}
    assert (first.early, first.carveout, third.early, third.grid) == (0, 100, 1, [7, 1, 1])
    graph = driver.capture(enqueue)
    calls()
    graph.replay()
    assert calls()[1:] == eager


def test_a_launch_overlaps_nothing_but_another_that_asked_to(driver, function, calls, monkeypatch):
    address, pinned, graph = driver.allocate(8), driver.allocate_pinned(8), driver.capture(lambda: None)
    for between in (
        lambda: function.launch((1, 1, 1), 32, 0, ARGUMENTS),
        lambda: driver.fill(address, 0, 8),
        lambda: driver.copy_to_device(address, pinned),
        lambda: driver.copy_to_host(pinned, address),
        driver.record,
        driver.stream_handle,
        graph.replay,
    ):
        between()
        function.launch((1, 1, 1), 32, 0, ARGUMENTS, overlap=True)
        assert not any(call.early for call in calls() if call.call == "launch")
    monkeypatch.setenv("STUB_FAIL", "cuLaunchKernelEx:801")
    with pytest.raises(DeviceError, match=f"{ENTRY}.*NOT_SUPPORTED"):
        function.launch((1, 1, 1), 32, 0, ARGUMENTS, overlap=True)


def test_mapped_memory_is_host_memory_that_the_card_can_address(driver, stream, calls):
    address = driver.allocate_mapped(48)
    (made,) = calls()
    assert (made.call, made.address, made.bytes, made.flags) == ("cuMemHostAlloc", address, 48, 2)
    assert driver.allocate_mapped(0) and calls()[0].bytes == 1


def test_a_library_gets_our_stream_with_our_card_selected(driver, stream):
    def ask(driver):
        return driver.stream_handle(), int(api.cuCtxGetCurrent()[1])

    api, second = CudaContext(0).api, CudaDriver(1)
    with ThreadPoolExecutor(1) as thread:
        ours, theirs = thread.map(ask, (driver, second))
    assert ours == (stream, 0xC0) and theirs[0] != stream and theirs[1] == 0xC1


def test_a_kernel_may_have_no_arguments(driver, binary, calls):
    driver.load(binary, "kernel_").launch((1, 1, 1), 32, 0, [])
    assert [call.arguments for call in calls() if call.call == "launch"] == [""]


def test_a_kernel_is_opted_in_to_all_the_shared_memory_there_is(function):
    function.launch((1, 1, 1), 32, SHARED, ARGUMENTS)
    with pytest.raises(DeviceError, match=f"{ENTRY}.*{SHARED + 1}.*INVALID_VALUE"):
        function.launch((1, 1, 1), 32, SHARED + 1, ARGUMENTS)


def test_an_empty_grid_is_not_rounded_up_to_one_block(function):
    with pytest.raises(DeviceError, match="INVALID_VALUE"):
        function.launch((0, 1, 1), 32, 0, ARGUMENTS)


def test_copies_and_fills_use_our_stream_and_the_pinned_memory_itself(driver, stream, calls):
    address, pinned = driver.allocate(8), driver.allocate_pinned(16)
    host = calls()[-1].address
    pinned[:] = range(16)
    driver.fill(address, 0xFF, 8)
    driver.fill(address, 0, 0)
    driver.copy_to_device(address + 2, pinned[3:6])
    driver.copy_to_host(pinned[8:], address)
    assert pinned.tolist() == [*range(8), 255, 255, 3, 4, 5, 255, 255, 255]
    fill, upload, download = calls()
    assert fill.stream == upload.stream == download.stream == stream
    assert (upload.host, upload.bytes, download.host, download.bytes) == (host + 3, 3, host + 8, 8)
    with pytest.raises(ValueError, match="contiguous"):
        driver.copy_to_device(address, pinned[::2])


def test_release_waits_and_then_gives_the_memory_back(driver, stream, calls):
    before = driver.free_bytes()
    address = driver.allocate(1000)
    assert driver.free_bytes() == before - 1000
    driver.release(address)
    _, wait, free = calls()
    assert (wait.call, wait.stream, free.address) == ("cuStreamSynchronize", stream, address)
    assert driver.free_bytes() == before
    assert driver.allocate(0) and driver.allocate_pinned(0).size == 0


def test_running_out_of_memory_gives_both_figures(driver):
    with pytest.raises(DeviceError, match=f"{1 << 40} bytes wanted, {driver.free_bytes()} free"):
        driver.allocate(1 << 40)


def test_events_time_the_stream_and_are_destroyed(driver, stream, calls):
    start, end = driver.record(), driver.record()
    end.wait()
    assert end.seconds_since(start) == 0.25
    del start, end
    first, second, wait, *destroyed = calls()
    assert first.stream == second.stream == stream
    assert (wait.event, wait.gil) == (second.event, 0)  # other threads run during the wait
    assert [(call.call, call.event) for call in destroyed] == [
        ("cuEventDestroy", e.event) for e in (first, second)
    ]


def test_a_graph_runs_nothing_until_it_is_replayed(driver, function, stream, calls):
    address = driver.allocate(8)
    calls()

    def enqueue():
        driver.fill(address, 1, 8)
        function.launch((2, 1, 1), 64, 0, ARGUMENTS)

    enqueue()
    eager = calls()
    graph = driver.capture(enqueue)
    begin, end, upload, _ = captured = calls()
    assert names(captured) == [
        "cuStreamBeginCapture",
        "cuStreamEndCapture",
        "cuGraphUpload",
        "cuGraphDestroy",
    ]
    assert begin.stream == end.stream == upload.stream == stream and begin.mode == 2  # relaxed
    for _ in range(2):
        graph.replay()
        assert calls() == [SimpleNamespace(call="cuGraphLaunch", stream=stream), *eager]
    del graph
    assert names(calls()) == ["cuGraphExecDestroy"]


def test_a_failed_capture_reports_its_first_fault_and_frees_the_stream(driver, stream, calls, monkeypatch):
    with pytest.raises(ZeroDivisionError):
        driver.capture(lambda: 1 / 0)
    assert names(calls())[1:] == ["cuStreamEndCapture", "cuGraphDestroy"]
    address = driver.allocate(8)
    with pytest.raises(DeviceError, match=r"cuStreamSynchronize.*CAPTURE_UNSUPPORTED"):
        driver.capture(lambda: driver.release(address))
    driver.capture(lambda: None).replay()
    monkeypatch.setenv("STUB_FAIL", "cuGraphInstantiateWithFlags:2")
    with pytest.raises(DeviceError, match="OUT_OF_MEMORY"):
        driver.capture(lambda: None)
    assert names(calls())[-1] == "cuGraphDestroy"


def test_each_call_reaches_its_own_card_from_any_thread(driver, binary, calls):
    second = CudaDriver(1)
    calls()
    driver.allocate(8)
    second.load(binary, ENTRY)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(second.allocate, 8).result()
    assert [call.card for call in calls() if call.call != "cuModuleUnload"] == [0, 1, 1]


def test_a_fault_in_a_kernel_is_reported_by_the_wait(driver, monkeypatch):
    monkeypatch.setenv("STUB_FAIL", "cuEventSynchronize:700")
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"):
        driver.record().wait()


def test_under_a_deadline_every_way_to_wait_gives_up(binary, monkeypatch):
    def fill_the_queue(driver, address):
        for _ in range(1000):
            driver.fill(address, 0, 8)

    for query, wait in (
        ("cuEventQuery", lambda driver, _: driver.record().wait()),
        ("cuStreamQuery", lambda driver, address: driver.release(address)),
        ("cuStreamQuery", lambda driver, _: driver.load(binary, ENTRY)),
        ("cuStreamQuery", lambda driver, _: driver.capture(lambda: None)),
        ("cuStreamQuery", fill_the_queue),
    ):
        monkeypatch.setenv("STUB_FAIL", f"{query}:600")  # not ready
        driver, returned = CudaDriver(), []
        with pytest.raises(DeviceError, match=r"within 0\.01 s, so a kernel has hung"), driver.deadline(0.01):
            returned.append(wait(driver, driver.allocate(8)))
        assert not returned


def test_a_deadline_reports_a_fault_as_itself_and_ends_with_its_block(driver, calls, monkeypatch):
    with driver.deadline(60):
        driver.record().wait()
        assert "cuEventSynchronize" not in names(calls())
    driver.record().wait()
    assert "cuEventSynchronize" in names(calls())
    monkeypatch.setenv("STUB_FAIL", "cuEventQuery:700")
    with pytest.raises(DeviceError, match="ILLEGAL_ADDRESS"), driver.deadline(60):
        driver.record().wait()


def test_an_error_of_cupys_driver_layer_becomes_ours(driver, binary):
    binary.cubin.unlink()
    with pytest.raises(DeviceError, match=rf"{ENTRY} from .*digest\.cubin.*FILE_NOT_FOUND"):
        driver.load(binary, ENTRY)


def test_an_error_of_cupys_runtime_becomes_ours(driver, binary, monkeypatch):
    import cupy

    monkeypatch.setattr(cupy, "RawModule", lambda path: cupy.cuda.runtime.memGetInfo())
    with pytest.raises(DeviceError, match=f"cannot load {ENTRY}.*cudaError"):
        driver.load(binary, ENTRY)


@pytest.mark.parametrize(
    ("variable", "value", "message"),
    [
        ("STUB_ARCH", "61", "Stub 0 is sm_61.*sm_70.*--device cpu"),
        ("STUB_VERSION", "11080", "CuPy is built for CUDA 1[23].*only CUDA 11.*update the driver"),
        ("STUB_FAIL", "cuInit:100", "NO_DEVICE.*nvidia-smi"),
        ("STUB_FAIL", "cuInit:34", "LD_LIBRARY_PATH"),
        ("STUB_FAIL", "cuInit:802", "fabricmanager"),
        ("STUB_FAIL", "cuInit:803", "reboot"),
        ("STUB_FAIL", "cuInit:804", "reboot"),
        ("STUB_FAIL", "cuDevicePrimaryCtxRetain:46", "another process"),
        ("NYBBLE_CACHE_DIR", "/dev/null/cache", "NYBBLE_CACHE_DIR"),
    ],
)
def test_an_unusable_card_gets_the_remedy(monkeypatch, variable, value, message):
    monkeypatch.setenv(variable, value)
    with pytest.raises(DeviceError, match=message):
        CudaDriver()


def test_a_card_that_is_not_there_is_refused():
    with pytest.raises(DeviceError, match="no GPU 2: the driver sees 2"):
        CudaDriver(2)


@pytest.mark.parametrize("module", ["cupy", "cuda.bindings"])
def test_a_missing_package_names_the_extra(monkeypatch, module):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DeviceError, match=r"\.\[cuda12\]|cuda1[23] extra"):
        CudaDriver()


def test_an_nvrtc_newer_than_the_driver_is_refused(monkeypatch):
    monkeypatch.setattr(nvrtc, "version", lambda: (14, 0))
    with pytest.raises(DeviceError, match=r"NVRTC 14\.0"):
        CudaDriver()


def test_a_working_driver_shows_a_card_that_has_no_files(tmp_path, monkeypatch):
    assert why_no_gpu(tmp_path) is None
    monkeypatch.setenv("STUB_FAIL", "cuInit:100")
    assert "no NVIDIA GPU" in why_no_gpu(tmp_path)
