"""A short seeded pass over every target, under the same caps as a long one."""

import re
import subprocess
import sys
from pathlib import Path

import pytest

OFFLINE = "safetensors_header shard_index torch_file torch_pickle config sentencepiece_model tiktoken_model"


@pytest.mark.parametrize(
    "targets",
    [f"{OFFLINE} tokenizer_settings tokenizer_json template message", "request"],
    ids=["files", "server"],
)
def test_nothing_is_found(targets, tmp_path):
    command = [sys.executable, "-m", "fuzz", *targets.split(), "--count", "60", "--out", tmp_path]
    done = subprocess.run(command, cwd=Path(__file__).parents[1], capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stdout + done.stderr
    assert re.findall(r"(\w+): 60 inputs, [1-9]\d* accepted, 0 findings", done.stdout) == targets.split()
