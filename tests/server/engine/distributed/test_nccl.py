"""The NCCL calls, which only a GPU can run, against what CuPy and NCCL say of themselves."""

import mmap
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from cuda.pathfinder import load_nvidia_dynamic_lib

from nybble.gpu.cuda import nccl
from nybble.gpu.cuda.array import DeviceArray
from nybble.gpu.cuda.kernel import BFLOAT16
from nybble.gpu.driver import DeviceError
from nybble.server.engine.distributed.local import _environment
from nybble.server.engine.ipc.messages import EngineOptions

STREAM = 77


def test_calls_match_cupys_signatures_and_constants(monkeypatch):
    real, calls = nccl.load_nccl(), {}

    def recorder(method):
        names = re.findall(r"(\w+)[,)]", getattr(real.NcclCommunicator, method).__doc__.splitlines()[0])[1:]
        return lambda *values: calls.update({method: dict(zip(names, values, strict=True))})

    def communicator(size, identity, rank):
        assert (size, identity, rank) == (2, b"from rank 0", 1)
        return SimpleNamespace(**{name: recorder(name) for name in ("allReduce", "allGather", "broadcast")})

    monkeypatch.setattr(nccl, "load_nccl", lambda: SimpleNamespace(NcclCommunicator=communicator))
    driver = SimpleNamespace(stream_handle=lambda: STREAM)
    collective = nccl.NcclCollective(driver, 1, 2, lambda own: [b"from rank 0", own])
    floats = np.dtype(np.float32)
    collective.all_reduce(DeviceArray(256, (3, 8), BFLOAT16))
    collective.all_gather(DeviceArray(256, (3, 8), floats), DeviceArray(512, (6, 8), floats))
    collective.broadcast(DeviceArray(256, (5,), np.dtype(np.int32)))

    common = {"sendbuf": 256, "stream": STREAM}
    assert calls["allReduce"] == {
        **common,
        **{"recvbuf": 256, "count": 24, "datatype": real.NCCL_BFLOAT16, "op": real.NCCL_SUM},
    }
    assert calls["allGather"] == {**common, "recvbuf": 512, "count": 24, "datatype": real.NCCL_FLOAT32}
    assert calls["broadcast"] == {
        **{"sendbuff": 256, "recvbuff": 256, "count": 5},
        **{"datatype": real.NCCL_INT32, "root": 0, "stream": STREAM},
    }


def test_an_error_of_nccls_becomes_a_device_error():
    with (
        pytest.raises(DeviceError, match="NCCL's all-reduce failed: NCCL_ERROR"),
        nccl._translated("all-reduce"),
    ):
        raise nccl.load_nccl().NcclError(1)


def test_the_real_library_listens_on_loopback():
    """An id holds the address that rank 0 listens on, and making one needs no GPU."""
    script = "from nybble.gpu.cuda.nccl import load_nccl; print(load_nccl().get_unique_id().hex())"
    environment = _environment(EngineOptions(folder="", tp=2, devices=(0, 0)), 0)
    said = subprocess.run(
        [sys.executable, "-c", script], env=environment, capture_output=True, text=True, check=True
    )
    assert bytes([127, 0, 0, 1]) in bytes.fromhex(said.stdout.split()[-1])


def test_the_real_library_knows_each_setting():
    """It overlooks a name that it does not know."""
    library = Path(load_nvidia_dynamic_lib("nccl").abs_path)
    settings = nccl.DEFAULTS | nccl.ON_ONE_MACHINE | nccl.WITHOUT_P2P | nccl.on_a_shared_card(0)
    with library.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as data:
        assert [name for name in settings if data.find(f"{name}\0".encode()) < 0] == []
    assert _environment(EngineOptions(folder="", tp=2), 0)["NCCL_SET_STACK_SIZE"] == "1"


def test_only_ranks_that_share_a_card_claim_separate_hosts(monkeypatch):
    monkeypatch.setitem(os.environ, "NCCL_DEBUG", "INFO")
    shared = [_environment(EngineOptions(folder="", tp=2, devices=(1, 1)), rank) for rank in (0, 1)]
    apart = _environment(EngineOptions(folder="", tp=2), 0)
    assert shared[0]["NCCL_HOSTID"] != shared[1]["NCCL_HOSTID"]
    assert not {"NCCL_HOSTID", "NCCL_P2P_DISABLE"} & set(apart)
    assert apart["NCCL_DEBUG"] == "INFO"
