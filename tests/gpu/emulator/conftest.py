import re
from pathlib import Path

import numpy as np
import pytest

from nybble.gpu.cuda.compiler import Compiler, Source
from nybble.gpu.driver import Binary
from nybble.gpu.emulator.driver import EmulatedDriver


class Bench:
    """Runs a small kernel on NumPy arrays."""

    def __init__(self, **options):
        self.driver = EmulatedDriver(**options)

    def cuda(self, parameters, body, *, before="", attributes=""):
        text = f'#include "common/ptx.cuh"\n{before}\n'
        text += f'extern "C" __global__ {attributes} void probe({parameters}) {{\n'
        text += f"const int t = threadIdx.x;\n{body}\n}}"
        binary = Compiler(self.driver.card.arch).compile(Source("probe.cu", (("BF16", 0),), text))
        return self.driver.load(binary, "probe")

    def ptx(self, text):
        return self.driver.load(Binary("", Path(), text, ""), re.search(r"\.entry (\w+)", text)[1])

    def upload(self, array):
        pinned, address = self.driver.allocate_pinned(array.nbytes), self.driver.allocate(array.nbytes)
        pinned[:] = array.ravel().view(np.uint8)
        self.driver.copy_to_device(address, pinned)
        return np.uint64(address)

    def download(self, address, nbytes):
        pinned = self.driver.allocate_pinned(nbytes)
        self.driver.copy_to_host(pinned, int(address))
        self.driver.record().wait()
        return pinned

    def run(self, function, *arguments, grid=(1, 1, 1), threads=32, shared_bytes=0):
        """Arrays go to the device, and are updated in place from it."""
        sent = [self.upload(a) if isinstance(a, np.ndarray) else a for a in arguments]
        function.launch(grid, threads, shared_bytes, sent)
        self.driver.record().wait()
        for array, address in zip(arguments, sent, strict=True):
            if isinstance(array, np.ndarray):
                array[...] = self.download(address, array.nbytes).view(array.dtype).reshape(array.shape)


@pytest.fixture(scope="session")
def make_bench():
    return Bench


@pytest.fixture(scope="module")
def bench():
    return Bench()


@pytest.fixture(scope="module", params=[False, True], ids=["forward", "reverse"])
def either_order(request):
    return Bench(reverse=request.param)


@pytest.fixture
def rng():
    return np.random.default_rng(0)
