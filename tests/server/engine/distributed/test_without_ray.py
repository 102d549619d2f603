"""The parts that need no cluster. Those that do are tested in tests/tools/replicas/on_ray/."""

import os
import shutil
import socket
from dataclasses import replace

import pytest
from huggingface_hub import constants

from nybble import NybbleError
from nybble.gpu.cpu.gate import Gate
from nybble.server.engine.distributed.cluster import joining, layout
from nybble.server.engine.distributed.cluster.fingerprint import ModelFingerprint
from nybble.server.engine.distributed.cluster.layout import RankPlacement
from nybble.tools.dev.synthetic.decoder import write_checkpoint


def place(node, gpu):
    return RankPlacement(node, node, f"{node}.test", (gpu,), "1", has_cublas=node == "a")


def test_ranks_on_two_nodes_see_their_nodes_cards_and_the_network():
    given = [place("a", "5"), place("b", "2"), place("a", "1"), place("b", "0")]
    places = [given[index] for index in layout.rank_order(given, own_node="b")]
    assert [each.node for each in places] == list("bbaa")
    for rank, card in enumerate(layout.gpu_indices(places)):
        environment = layout.rank_environment(
            places, rank, {"NCCL_DEBUG": "INFO", "HF_TOKEN": "x"}, {"NCCL_P2P_DISABLE": "1"}
        )
        assert (environment.overrides["CUDA_VISIBLE_DEVICES"].split(",")[card],) == places[rank].gpus
        assert (
            environment.overrides["NCCL_P2P_DISABLE"] == "1" and environment.defaults["NCCL_DEBUG"] == "INFO"
        )
        assert not {"NCCL_SOCKET_IFNAME", "HF_TOKEN"} & environment.defaults.keys()
    assert layout.listen_address("a.test", "ab") == "a.test"


def test_ranks_on_one_node_stay_on_loopback():
    assert (
        layout.rank_environment([place("a", "0"), place("a", "1")], 1, {}, {}).defaults["NCCL_SOCKET_IFNAME"]
        == "lo"
    )
    assert layout.listen_address("a.test", "aa") == "127.0.0.1"


@pytest.mark.parametrize(
    ("nodes", "engines", "used"), [("aa", {}, "1"), ("ab", {}, "0"), ("aa", {"NYBBLE_CUBLAS": "0"}, "0")]
)
def test_ranks_use_cublas_only_if_all_can(nodes, engines, used):
    places = [place(node, "0") for node in nodes]
    assert layout.rank_environment(places, 0, engines, {}).overrides["NYBBLE_CUBLAS"] == used


def test_a_gate_admits_each_holder_of_its_key_once():
    gate = Gate("127.0.0.1")
    socket.create_connection((gate.pass_.host, gate.pass_.port)).close()
    strangers = [replace(gate.pass_, key=bytes(32)).dial(0), gate.pass_.dial(7)]
    second, again, first = gate.pass_.dial(1), gate.pass_.dial(1), gate.pass_.dial(0)
    for number, admitted in enumerate(gate.admit(range(2), 60)):
        admitted.sendall(bytes([number]))
    assert [each.recv(1) for each in (first, second, again, *strangers)] == [b"\0", b"\1", b"", b"", b""]


def test_a_folder_must_be_on_the_node_and_hold_the_same_weights(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    original, shapes_only = (
        ModelFingerprint.of(folder, weights=True),
        ModelFingerprint.of(folder, weights=False),
    )
    shutil.rmtree(folder)
    with pytest.raises(NybbleError, match=r"there is no folder .*model\. Copy or mount"):
        original.locate()
    assert write_checkpoint(folder) == original.locate()
    write_checkpoint(folder, seed=1)
    with pytest.raises(NybbleError, match=r"differs from the original, first in model\.safetensors"):
        original.locate()
    assert shapes_only.locate() == folder


def test_a_copy_that_differs_in_one_byte_is_refused(tmp_path):
    weights = tmp_path / "model.safetensors"
    weights.write_bytes(bytes(1 << 20))
    original = ModelFingerprint.of(tmp_path, weights=True)
    weights.write_bytes(bytes((1 << 20) - 1) + b"1")
    with pytest.raises(NybbleError, match="differs from the original"):
        original.locate()


def test_a_hub_model_is_taken_at_the_engines_commit(tmp_path, monkeypatch):
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "node"))
    repository = tmp_path / "node/models--some-one--tiny-4bit"
    old, _ = (write_checkpoint(repository / "snapshots" / (digit * 40)) for digit in "ab")
    (repository / "refs").mkdir()
    (repository / "refs/main").write_text("b" * 40)
    engines = tmp_path / "engine" / old.relative_to(tmp_path / "node")
    assert ModelFingerprint.of(engines, weights=True).locate() == old


@pytest.mark.parametrize("address", ["", "head", "ray://head:10001", "head:0", "head:70000"])
def test_an_address_of_another_form_is_refused(address):
    with pytest.raises(NybbleError, match="expected auto, or the HOST:PORT"):
        joining.join(address, 1)


def test_without_ray_the_error_names_the_extra(monkeypatch):
    monkeypatch.setattr(joining, "find_spec", lambda name: None)
    with pytest.raises(NybbleError, match="its extra `ray`"):
        joining.join(None, 1)
    assert "RAY_AUTH_TOKEN" not in os.environ
