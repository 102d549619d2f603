"""A card that computes nothing or hangs, NCCL's chatter, and what the stand-in itself refuses."""

import json

import pytest

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.served import served

SMALL = ("--kv-tokens=1024", "--max-batch-size=4")
ONE_KERNEL = """
import numpy as np
from nybble.gpu.cuda.driver import CudaDriver
from nybble.gpu.cuda.kernel import Kernels, source_of
from nybble.gpu.driver import DeviceError

driver = CudaDriver()
kernel = Kernels(driver)[source_of("common/add_norm", np.dtype(np.float16))]
address, pinned = driver.allocate(100), driver.allocate_pinned(101)

def launch(grid=(1, 1, 1), threads=kernel.threads, shared=0, pointer=address):
    values = [np.uint64(pointer) if each.is_pointer else np.int32(1) for each in kernel.parameters]
    kernel.function.launch(grid, threads, shared, values)
"""
WRONG_USES = """
for use in (
    lambda: launch((2**31 - 1, 65535, 65535)),
    lambda: launch((1, 65536, 1)),
    lambda: launch((0, 1, 1)),
    lambda: launch(threads=kernel.threads + 1),
    lambda: launch(shared=(227 << 10) + 1),
    lambda: launch(pointer=address + 101),
    lambda: driver.copy_to_device(address, pinned),
    lambda: driver.copy_to_device(address, np.zeros(8, np.uint8)),
    lambda: driver.capture(lambda: driver.copy_to_host(pinned[:8], address)),
):
    try:
        print(use())
    except DeviceError as error:
        print(str(error).split("CUDA_ERROR_")[1])
"""
CALLS_THAT_MAY_WAIT = """
launch()
for use in (
    lambda: driver.allocate(8),
    lambda: driver.allocate_pinned(8),
    lambda: driver.allocate_mapped(8),
    lambda: driver.release(address),
    lambda: driver.record().wait(),
    lambda: driver.capture(launch),
    lambda: [launch() for _ in range(2000)],
):
    try:
        with driver.deadline(0.01):
            use()
            print("returned")
    except DeviceError as error:
        print("hung" if "a kernel has hung" in str(error) else error)
"""


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model", group_size=128)


def test_the_stand_in_refuses_what_a_card_would(python):
    done = python("-c", ONE_KERNEL + WRONG_USES)
    launches, copies = ["INVALID_VALUE"] * 4 + ["ILLEGAL_ADDRESS"], ["ILLEGAL_ADDRESS", "INVALID_VALUE"]
    assert done.stdout.split() == ["None", *launches, *copies, "STREAM_CAPTURE_UNSUPPORTED"], done.stderr


def test_no_call_outlasts_a_deadline_behind_a_kernel_that_hangs(python):
    done = python("-c", ONE_KERNEL + CALLS_THAT_MAY_WAIT, STUB_HANG="add_norm")
    assert done.stdout.split() == ["hung"] * 7, done.stderr


def test_no_server_starts_on_a_card_that_computes_nothing(nybble, model):
    done = nybble("serve", model, "--port=0", *SMALL, STUB_TRUSTED="0")
    assert done.returncode == 1 and "differs from NumPy" in done.stderr and "will not start" in done.stderr


@pytest.mark.parametrize(
    ("kernel", "ranks", "where"),
    [
        ("repack_int4", 1, ""),
        ("attention_decode", 1, "attention_decode"),
        ("gemm", 2, "rank "),
        ("gemm_wgmma", 1, "or add --no-tune"),
    ],
)
def test_a_kernel_that_hangs_ends_the_start(nybble, model, kernel, ranks, where):
    done = nybble(
        "serve", model, "--port=0", f"--tp={ranks}", *SMALL, STUB_HANG=kernel, STUB_HANG_SECONDS="0.1"
    )
    assert done.returncode == 1 and "waits for ever" not in done.stderr, done.stderr
    assert "within 0.1 s, so a kernel has hung" in done.stderr and where in done.stderr


@pytest.mark.parametrize(
    "flag", ["--no-tune", pytest.param("--batch-invariant", marks=pytest.mark.exhaustive)]
)
def test_with_these_flags_no_wgmma_kernel_is_launched(model, monkeypatch, flag):
    monkeypatch.setenv("STUB_HANG", "gemm_wgmma")
    with served(model, flag, *SMALL) as server:
        reply = server.post(route="/v1/completions", prompt=[7] * 200, max_tokens=2, ignore_eos=True)
        assert reply["usage"]["completion_tokens"] == 2 and "Tuned" not in server.log


def test_what_nccl_prints_stays_out_of_the_results(nybble, model, tmp_path):
    (text := tmp_path / "text.txt").write_text("the river runs to the sea " * 20)
    done = nybble("eval", model, "--text", text, "--window-tokens=32", "--windows=1", "--tp=2", "--json")
    assert done.stderr.count("NCCL version") == 2, done.stderr
    assert json.loads(done.stdout)
