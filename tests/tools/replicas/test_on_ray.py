"""Runs the tests in on_ray/, in namespaces of their own.

Ray probes outside addresses as it starts, so its network has only loopback. Its processes end with the run.
"""

import os
import re
import subprocess
import sys
import tempfile
from importlib.util import find_spec
from pathlib import Path

import pytest

ISOLATED = ["unshare", *["--map-root-user"] * (os.getuid() != 0)]
ISOLATED += ["--net", "--pid", "--fork", "--kill-child", "--mount-proc"]
SECONDS = 1800  # bounds a hang


def why_not():
    if find_spec("ray") is None:
        return "the extra `ray` is not installed"
    try:
        subprocess.run([*ISOLATED, "true"], check=True, capture_output=True)
    except (OSError, subprocess.CalledProcessError) as error:
        return f"namespaces cannot be made here: {error}"
    return None


@pytest.mark.parametrize(
    ("file", "marks"),
    [
        ("two_nodes.py", "not exhaustive"),
        pytest.param("two_nodes.py", "faults", marks=[pytest.mark.exhaustive, pytest.mark.faults]),
        pytest.param("two_nodes.py", "exhaustive and not faults", marks=pytest.mark.exhaustive),
        pytest.param("own_ray.py", "", marks=pytest.mark.exhaustive),
    ],
)
def test_on_ray(file, marks):
    if reason := why_not():
        pytest.skip(reason)
    with tempfile.TemporaryDirectory(prefix="ray") as scratch:  # short, since it will hold Unix sockets
        tests = [sys.executable, "-m", "pytest", str(Path(__file__).parent / "on_ray" / file), "-m", marks]
        tests += ["-q", "--tb=short", "-p", "no:cacheprovider", "--basetemp", f"{scratch}/tests"]
        environment = {name: value for name, value in os.environ.items() if not name.startswith("RAY_")}
        run = subprocess.run(
            [*ISOLATED, "sh", "-c", '"$@"; exit $?', "sh", *tests],  # the shell is there to reap orphans
            env=environment | {"RAY_TMPDIR": scratch},
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=SECONDS,
            start_new_session=True,  # for its own share of a busy CPU: Ray gives a node only seconds to start
        )
    assert run.returncode == 0 and re.search(r"\d+ passed", run.stdout), run.stdout
