"""Python runs this in each process on the stand-in card. It edits modules as they are imported.

With STUB_TRUSTED=1, each comparison of start-up must fail, and is then taken to have passed, so that what
follows it runs too. STUB_HANG_SECONDS shortens start-up's deadline.
"""

import ctypes
import os
import time
from importlib.machinery import SourceFileLoader
from types import SimpleNamespace

from support.stub_runtime import answer_for_the_runtime

NCCL_WIDTHS = {2: 4, 7: 4, 9: 2}  # the bytes of each ncclDataType_t


class Communicator:
    """CuPy's NcclCommunicator, as far as checking where its buffers lie."""

    def __init__(self, size, identity, rank):
        assert os.environ["NCCL_SET_STACK_SIZE"] == "1"
        os.write(1, b"NCCL version: a stand-in\n")  # as NCCL does at NCCL_DEBUG=WARN
        self._size, self._card = size, ctypes.CDLL("libcuda.so.1")

    def allReduce(self, source, out, count, kind, *_):
        self._touch(source, count, kind)
        self._touch(out, count, kind)

    broadcast = allReduce

    def allGather(self, source, out, count, kind, _):
        self._touch(source, count, kind)
        self._touch(out, count * self._size, kind)

    def _touch(self, address, count, kind):
        if self._card.stand_in_touch(ctypes.c_void_p(address), ctypes.c_size_t(count * NCCL_WIDTHS[kind])):
            raise RuntimeError("NCCL_ERROR_UNHANDLED_CUDA_ERROR")


def stand_in_for_nccl(nccl):
    nccl.load_nccl = lambda: SimpleNamespace(get_unique_id=bytes, NcclCommunicator=Communicator)


def shorten_the_deadline(startup):
    startup.HANG_SECONDS = float(os.environ.get("STUB_HANG_SECONDS", startup.HANG_SECONDS))


def count_only_own_time(stopwatch):
    """So that how much is tuned does not depend on what else the machine runs."""
    stopwatch.monotonic = time.process_time


def trust_the_kernels(kernels):
    def compare(device, subject, comparison, compare=kernels._compare):
        assert compare(device, subject, comparison), f"{subject} passes on a card that runs nothing"

    kernels._compare = compare


def trust_the_overlap(overlap):
    run, overlap.REPLAYS = overlap._Trial._run, 2
    overlap._Trial._run = lambda trial, turn, enqueue: run(trial, turn, enqueue) + bytes([turn % 2])


def trust_the_candidates(contest):
    def error_ratio(*arguments, error_ratio=contest.error_ratio):
        assert error_ratio(*arguments) is None, "a candidate is compared on a card that runs nothing"
        return 0.0

    contest.error_ratio = error_ratio


def overlooked(check, finding):
    def run(*arguments):
        try:
            check(*arguments)
        except Exception as error:
            if finding not in str(error):
                raise
        else:
            raise AssertionError(f"{check.__name__} passes on a card that runs nothing")

    return run


def trust_the_link(link):
    link._check_size = overlooked(link._check_size, "were wrong")


def trust_the_quantizer(machine):
    machine._compare_with_cpu = overlooked(machine._compare_with_cpu, "the first layer is off by")


EDITS = {
    "nybble.gpu.cuda.nccl": stand_in_for_nccl,
    "nybble.gpu.cuda.stopwatch": count_only_own_time,
    "nybble.server.engine.startup.start": shorten_the_deadline,
}
if os.environ.get("STUB_TRUSTED") == "1":
    EDITS |= {
        "nybble.gpu.selfcheck.kernels": trust_the_kernels,
        "nybble.gpu.cuda.contest": trust_the_candidates,
        "nybble.server.engine.startup.overlap_check": trust_the_overlap,
        "nybble.server.engine.distributed.link": trust_the_link,
        "nybble.tools.quantize.machine": trust_the_quantizer,
    }


def execute_and_edit(loader, module, execute=SourceFileLoader.exec_module):
    execute(loader, module)
    if edit := EDITS.get(module.__name__):
        edit(module)


SourceFileLoader.exec_module = execute_and_edit
answer_for_the_runtime()
