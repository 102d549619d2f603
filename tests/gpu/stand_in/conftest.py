"""Commands on the stand-in card of card.c. A process keeps its first libcuda.so.1, so each is a child."""

import os
import shutil
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path

import pytest

from nybble.gpu.cache import cache_folder

HERE = Path(__file__).parent


@pytest.fixture(scope="session")
def libraries(tmp_path_factory):
    """A folder with the driver, and with cuBLAS laid out as its wheel is."""
    folder = tmp_path_factory.mktemp("stand-in")
    driver, cublas = folder / "libcuda.so.1", folder / "nvidia/cublas/lib/libcublas.so.12"
    cublas.parent.mkdir(parents=True)
    for library, *sources in ((driver, HERE / "card.c", "-ldl"), (cublas, HERE / "cublas.c", driver)):
        flags = ["-Wall", "-Werror", "-O1", "-shared", "-fPIC", f"-Wl,-soname,{library.name}"]
        subprocess.run(["cc", *flags, "-o", library, *sources], check=True)
    shutil.copy(cublas, cublas.with_name("libcublasLt.so.12"))
    return folder


@pytest.fixture(autouse=True)
def stand_in(libraries, tmp_path, monkeypatch):
    """Children find an H100, and trust it. They share our compiled code, and keep their results apart."""
    (cache := tmp_path / "cache").mkdir()
    for name in ("kernels", "emulator"):
        (cache / name).symlink_to(cache_folder(name).resolve())
    for name, *folders in (
        ("LD_LIBRARY_PATH", libraries),
        ("PYTHONPATH", HERE / "site", libraries, HERE.parents[1]),
    ):
        monkeypatch.setenv(name, os.pathsep.join(map(str, folders)), prepend=os.pathsep)
    for name in ("CUDA_VISIBLE_DEVICES", "NYBBLE_CUBLAS", "NYBBLE_PEER_PYTHON"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(cache))
    monkeypatch.setenv("STUB_VERSION", version("cuda-bindings").split(".")[0] + "090")
    monkeypatch.setenv("STUB_TRUSTED", "1")


@pytest.fixture
def python():
    def run(*words, **variables):
        command, environment = [sys.executable, "-P", *map(str, words)], os.environ | variables
        return subprocess.run(command, env=environment, capture_output=True, text=True, timeout=1800)

    return run


@pytest.fixture
def nybble(python):
    return lambda *words, **variables: python("-m", "nybble", *words, **variables)
