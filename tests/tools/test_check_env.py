import json
import logging
import os
import subprocess
import sys
from importlib.metadata import version

import pytest
from click.testing import CliRunner

from nybble.tools.check_env import command, facts
from nybble.tools.check_env.conflicts import conflicts
from nybble.tools.check_env.facts import Facts, Gpu
from nybble.tools.cli import nybble

A100, V100 = Gpu("A100", 80, 80 << 30), Gpu("V100", 70, 16 << 30)
HEALTHY = {
    "gpus": [A100, A100],
    "cuda": (12, 4),
    "nvrtc": (12, 9),
    "nvrtc_archs": [50, 70, 80],
    "cupy_cuda": 12,
}
# Two old cards that cannot reach each other, behind a driver for CUDA 11.8.
OLD_DRIVER = """
#include <string.h>
int cuInit(unsigned flags) { return 0; }
int cuDriverGetVersion(int* version) { return *version = 11080, 0; }
int cuDeviceGetCount(int* count) { return *count = 2, 0; }
int cuDeviceGet(int* device, int index) { return *device = index, 0; }
int cuDeviceGetName(char* name, int length, int device) { return strcpy(name, "GTX 1080"), 0; }
int cuDeviceGetAttribute(int* value, int which, int device) { return *value = which == 75 ? 6 : 1, 0; }
int cuDeviceTotalMem_v2(size_t* bytes, int device) { return *bytes = 8ul << 30 << device, 0; }
int cuDeviceCanAccessPeer(int* can, int device, int peer) { return *can = 0; }
"""


def test_the_report_on_a_machine_with_cards(tmp_path):
    subprocess.run(
        ["cc", "-shared", "-xc", "-o", tmp_path / "libcuda.so.1", "-"], input=OLD_DRIVER.encode(), check=True
    )
    (tmp_path / "nvidia-smi").write_text(
        r"#!/bin/sh" "\n" r"printf '\t\033[4mGPU0\033[0m\nGPU0\tX\n\nLegend: ...'"
    )
    (tmp_path / "nvidia-smi").chmod(0o755)
    environment = {"LD_LIBRARY_PATH": str(tmp_path), "PATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": "0,1"}
    words = [sys.executable, "-m", "nybble", "check_env", "--dump-file", tmp_path / "env.json"]
    done = subprocess.run(words, env=os.environ | environment, capture_output=True, text=True, timeout=300)
    assert (done.returncode, done.stderr) == (1, "")
    report = json.loads((tmp_path / "env.json").read_text())
    assert "GPU 1: GTX 1080, sm_61, 16.00 GiB\n" in done.stdout
    assert report["driver"].endswith("up to CUDA 11.8")
    assert f"{report['NVRTC']}." in report["packages"] and version("numpy") in report["packages"]
    assert report["peer access"].startswith("none from 0 to 1, 1 to 0")
    assert report["topology"].split() == ["GPU0", "GPU0", "X"]
    assert "install version 525" in report["conflicts"] and "GPU 0 is sm_61" in report["conflicts"]
    assert report["self-check on GPU 1"].startswith("FAILED")


def check_env(monkeypatch, *flags):
    monkeypatch.setattr(command, "gather", lambda: Facts(no_gpu="no card", errors={"NVRTC": "missing"}))
    return CliRunner().invoke(nybble, ["check_env", *flags])


def test_with_no_card_nothing_is_wrong_and_the_emulator_can_check_the_kernels(monkeypatch):
    result = check_env(monkeypatch)
    assert result.exit_code == 0 and "conflicts: none\nself-check: not run" in result.stdout
    result = check_env(monkeypatch, "--device", "emulator")
    assert result.exit_code == 0 and result.stdout.endswith("self-check on the emulator: passed\n")


def test_a_kernel_that_had_to_be_replaced_is_a_failure(monkeypatch):
    monkeypatch.setattr(
        command, "start_runner", lambda _: logging.getLogger("nybble.gpu").warning("it differs")
    )
    result = check_env(monkeypatch, "--device", "emulator")
    assert result.exit_code == 1 and "FAILED: it differs" in result.stdout


@pytest.mark.parametrize(
    ("changes", "cause", "remedy"),
    [
        ({"nvrtc": (13, 0)}, "NVRTC is for CUDA 13", "cuda12 extra"),
        ({"cupy_cuda": 13}, "CuPy is for CUDA 13", "update the driver to 580"),
        (
            {"cuda": (13, 0), "errors": {"CuPy": "no module"}},
            "CuPy does not load (no module)",
            "cuda13 extra",
        ),
        ({"errors": {"NCCL": "gone"}}, "--tp needs it", "cuda12 extra again"),
        (
            {"packages": {"cupy-cuda12x": "14", "cupy-cuda13x": "14"}},
            "overwrite each other",
            "uninstall both",
        ),
        (
            {"packages": {"nvidia-nccl-cu12": "2", "nvidia-nccl-cu13": "2"}},
            "cu12 and nvidia",
            "uninstall both",
        ),
        (
            {"gpus": [V100], "cuda": (13, 0), "nvrtc": (13, 0), "nvrtc_archs": [75]},
            "no longer",
            "cuda12 extra",
        ),
        ({"shm_bytes": 64 << 20}, "/dev/shm has 64 MiB", "--shm-size=1g"),
        ({"no_gpu": "none", "errors": {"cache": "read-only: move it"}}, "read-only", "move it"),
    ],
)
def test_each_conflict_has_its_remedy(changes, cause, remedy):
    assert not list(conflicts(Facts(**HEALTHY)))
    (conflict,) = conflicts(Facts(**HEALTHY | changes))
    assert cause in conflict and remedy in conflict


def test_packages_are_those_that_an_import_would_find(tmp_path, monkeypatch):
    folders = {
        "first": {"numpy": "2.5", "cupy_cuda13x": "14.2", "nvidia_nccl_cu12": "1", "nvidia_nccl_cu13": "2"},
        "second": {"numpy": "1.26", "cupy_cuda12x": "13.0", "torch": "2.9"},
    }
    for folder, packages in folders.items():
        for name, number in packages.items():
            (info := tmp_path / folder / f"{name}-{number}.dist-info").mkdir(parents=True)
            (info / "METADATA").write_text(f"Name: {name}\nVersion: {number}\n")
    monkeypatch.setattr(sys, "path", [str(tmp_path / folder) for folder in folders])
    assert facts._packages() == {
        **{"numpy": "2.5", "cupy-cuda13x": "14.2", "torch": "2.9"},
        **{"nvidia-nccl-cu12": "1", "nvidia-nccl-cu13": "2"},
    }
