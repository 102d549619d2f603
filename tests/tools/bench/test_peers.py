"""The way to the peers, with a stand-in for their Python. With NYBBLE_PEER_PYTHON, the peers too."""

import json
import os
import sys
from xml.etree import ElementTree

import pytest
from click.testing import CliRunner

from nybble.tools.bench import peer_process
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import CONFIG

# A matmul takes a second for each token and output. int4 fails on one matrix, and prefill ends the process.
STAND_IN = """
import json, sys
job = json.load(sys.stdin)
print(json.dumps({"versions": "torch 0"}))
for case in job["cases"]:
    if case["peer"] == "attention" and case["stop"] - case["start"] > 1:
        sys.exit("a long traceback\\nout of luck")
    if case["peer"] == "int4" and case["inputs"] == 256:
        print(json.dumps({"error": "a wrong result"}))
    else:
        print(json.dumps({"seconds": case.get("tokens", 1) * case.get("outputs", 2)}))
"""


@pytest.fixture
def bench(tmp_path):
    awq = {"quant_method": "awq", "group_size": 64}
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "quantization_config": awq}))
    model = [str(tmp_path), "--random-weights", "--device", "cpu", "--context", "20"]

    def run(flags, python=None):
        arguments = ["bench", *flags.split(), *model]
        return CliRunner().invoke(nybble, arguments, env={"NYBBLE_PEER_PYTHON": python})

    return run


def program(folder, text):
    path = folder / "python"
    path.write_text(f"#!/bin/sh\nexec {sys.executable} -I {folder}/script.py\n")
    path.chmod(0o755)
    (folder / "script.py").write_text(text)
    return str(path)


def test_each_time_reaches_its_row_and_a_failure_is_explained(bench, tmp_path):
    report = json.loads(bench("kernels --tokens 1,3 --json", program(tmp_path, STAND_IN)).stdout)
    peers = {(row["kernel"], row["tokens"]): row["peers"] for row in report["rows"]}
    assert peers["gate_up", 3] == {"dense": 3 * 512e6, "int4": 3 * 512e6}
    assert peers["down", 1] == {"dense": 128e6} and peers["head", 1] == {"dense": 320e6}
    assert peers["layer", 3] == {"dense": 3 * 1024e6}  # three matrices of four do not make a layer
    assert peers["attention decode", 3] == {"attention": 2e6}
    assert peers["attention prefill", 3] == peers["attention decode int8", 1] == {}
    versions, wrong, died = report["notes"]
    assert (versions, wrong) == ("Peers: torch 0, on the CPU.", "torch int4 has no time: a wrong result")
    assert died.startswith("torch fused has no time") and died.endswith("status 1. out of luck")


def test_the_table_and_the_plot_show_the_peer(bench, tmp_path):
    result = bench(f"decode --batch 1,4 --steps 1 --plot {tmp_path}/speed.svg", program(tmp_path, STAND_IN))
    *_, headings, _, four = result.stdout.splitlines()
    ours, theirs, ratio = (four.replace(",", "").split()[index] for index in (2, -2, -1))
    assert headings.endswith("transformers tok/s") and theirs == "2.00"
    assert float(ratio.strip("(x)")) == pytest.approx(float(ours) / 2, rel=0.01)
    parser = ElementTree.XMLParser(target=ElementTree.TreeBuilder(insert_comments=True))
    labels = {str(node.text).strip() for node in ElementTree.parse(tmp_path / "speed.svg", parser).iter()}
    assert {"nybble", "transformers", "limit", "requests at once"} <= labels


def test_with_no_torch_it_says_so(bench, monkeypatch):
    monkeypatch.setattr(peer_process, "find_spec", lambda name: None)
    result = bench("kernels --only qkv --tokens 1")
    assert result.exit_code == 0 and "--peer-python names one" in result.stdout


def test_what_is_not_a_python_is_refused(bench, tmp_path):
    assert "is not a program" in bench("kernels", str(tmp_path)).stderr
    assert "cannot run the peers" in bench("kernels --only qkv", program(tmp_path, "print('hello')")).stderr


@pytest.mark.parametrize(
    ("file", "words"), [("speed.txt", "does not end in .svg"), ("no/a.svg", "no folder")]
)
def test_a_plot_that_cannot_be_written_is_refused_first(bench, tmp_path, file, words):
    result = bench(f"decode --plot {tmp_path / file}")
    assert result.exit_code == 2 and words in result.stderr


@pytest.mark.skipif(not os.environ.get("NYBBLE_PEER_PYTHON"), reason="NYBBLE_PEER_PYTHON is not set")
@pytest.mark.parametrize(
    ("flags", "peers"),
    [("kernels --tokens 1,9,20", {"dense", "int4", "attention"}), ("decode --steps 3", {"transformers"})],
)
def test_the_real_peers_pass_their_own_checks(bench, flags, peers):
    report = json.loads(bench(f"{flags} --json", os.environ["NYBBLE_PEER_PYTHON"]).stdout)
    assert set(report["peer_titles"]) == peers and len(report["notes"]) == 1
