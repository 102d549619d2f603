import json
import subprocess
import sys

import pytest


@pytest.mark.parametrize(
    "api", ["chat", *(pytest.param(api, marks=pytest.mark.exhaustive) for api in ("responses", "messages"))]
)
def test_both_servers_are_measured_at_each_load(api):
    flags = ["--streams", "2", "--tokens", "3", "--rounds", "1", "--api", api, "--json"]
    run = subprocess.run([sys.executable, "-m", "nybble", "bench", "front", *flags], capture_output=True)
    assert (run.returncode, run.stderr) == (0, b"")
    rows = json.loads(run.stdout)
    assert [(row["streams"], row["tokens"]) for row in rows] == [(2, 3), (20, 3), (2, 30)]
    assert all(row["nybble_us"] > 0 and row["bare_us"] > 0 for row in rows)
