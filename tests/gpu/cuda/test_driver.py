"""A process keeps the first libcuda.so.1 that it loads, so the tests of the driver run in a child."""

import os
import subprocess
import sys
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path

import pytest

HERE = Path(__file__).parent

pytestmark = pytest.mark.skipif(not find_spec("cupy"), reason="CuPy is not installed")


def run_with_library(folder, source, *arguments):
    flags = ["-Wall", "-Werror", "-shared", "-fPIC", "-Wl,-soname,libcuda.so.1"]
    subprocess.run(["cc", *flags, "-o", folder / "libcuda.so.1", source, "-ldl"], check=True)
    environment = os.environ | {
        "LD_LIBRARY_PATH": os.pathsep.join(filter(None, [str(folder), os.environ.get("LD_LIBRARY_PATH")])),
        "HOME": os.devnull,  # nothing can be made there, even by root
        "NYBBLE_CACHE_DIR": str(folder / "cache"),
        "STUB_LOG": str(folder / "calls"),
        "STUB_VERSION": version("cuda-bindings").split(".")[0] + "000",  # the oldest driver that will do
    }
    for name in ("CUPY_CACHE_DIR", "CUDA_VISIBLE_DEVICES"):
        environment.pop(name, None)
    return subprocess.run(
        [sys.executable, *arguments], env=environment, capture_output=True, text=True, timeout=300
    )


def test_the_driver_against_a_stub_libcuda(tmp_path):
    options = ["-q", "-p", "no:cacheprovider", f"--basetemp={tmp_path / 'child'}"]
    child = run_with_library(tmp_path, HERE / "stub_libcuda.c", "-m", "pytest", *options, HERE / "on_stub.py")
    assert child.returncode == 0, child.stdout + child.stderr


def test_a_driver_with_none_of_the_entry_points_gets_the_remedy(tmp_path):
    (tmp_path / "empty.c").write_text("int nothing;\n")
    script = "from nybble.gpu.cuda.driver import CudaDriver; CudaDriver()"
    last_line = run_with_library(tmp_path, tmp_path / "empty.c", "-c", script).stderr.splitlines()[-1]
    assert "DeviceError" in last_line and "install version 525" in last_line
