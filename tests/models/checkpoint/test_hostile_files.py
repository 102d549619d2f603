"""What fuzzing and reading found in the readers of a checkpoint's files."""

import json
import os
import pickle

import numpy as np
import pytest

from nybble import NybbleError
from nybble.models.checkpoint import pickled
from nybble.models.checkpoint.json_file import read_json
from nybble.models.checkpoint.tensor_files import INDEX, SINGLE, TORCH_SINGLE, map_tensors, read_index
from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import CONFIG
from support.torch_saving import saved, tensor, torch_names

RUN = np.arange(24, dtype=np.float32)


@pytest.mark.parametrize(
    "make", [os.mkfifo, os.mkdir, lambda path: path.symlink_to("/dev/zero")], ids=range(3)
)
@pytest.mark.parametrize("name", ["config.json", SINGLE, INDEX, TORCH_SINGLE])
def test_only_a_regular_file_is_read(tmp_path, make, name):
    make(tmp_path / name)
    with pytest.raises(NybbleError, match=f"{name}: it is not a regular file"):
        (read_config if name == "config.json" else map_tensors)(tmp_path)


def test_a_huge_file_is_refused_unread(tmp_path):
    (path := tmp_path / "config.json").touch()
    os.truncate(path, 1 << 36)
    with pytest.raises(NybbleError, match=r"has 68719476736 bytes.* 64 MiB"):
        read_json(path)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_theta": 10**400}, "rope_theta is 10000.*expected a number from"),
        ({"rope_scaling": {"type": "linear", "factor": 1e-320}}, "factor is 1e-320"),
        ({"rope_scaling": {"type": "yarn", "factor": 1e308}}, r"factor is 1e\+308"),
        ({"hidden_size": 8 * 10**400}, "hidden_size is 8000.*expected at most"),
        ({"hidden_act": "\ud800"}, "half of a surrogate pair"),
        ({"hidden_act": "a" * 99999}, r"aaa\.\.\., expected silu"),
        ({"hidden_act": json.loads("[" * 70 + "]" * 70)}, "nested over 64 deep"),
    ],
    ids=range(7),
)
def test_a_wild_setting_is_named_briefly(tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    with pytest.raises(NybbleError, match=message) as refusal:
        read_config(tmp_path)
    assert len(str(refusal.value).encode()) < 1000


@pytest.mark.parametrize(
    "file", ["a/../../b.safetensors", "//b.safetensors", "a\0.safetensors", "\x1b[2J.safetensors", ["a.bin"]]
)
def test_a_shard_is_a_plain_name_inside_the_folder(tmp_path, file):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": file}}))
    with pytest.raises(NybbleError, match="inside the folder") as refusal:
        map_tensors(tmp_path)
    assert str(refusal.value).isprintable()


def test_two_spellings_of_a_shard_are_one_file(tmp_path):
    (tmp_path / INDEX).write_text(json.dumps({"weight_map": {"a": "1.safetensors", "b": ".//1.safetensors"}}))
    assert set(read_index(tmp_path / INDEX).values()) == {"1.safetensors"}


@pytest.mark.parametrize(
    ("name", "shape", "message"),
    [
        ("a", [0, 2**63], "too large"),
        ("a", [0, 2**40, 2**40], "too large"),
        ("a", [0] * 9, "9 dimensions"),
        ("\x1b[2J", [0], r"the name '\\x1b"),
        (f"model.layers.{'9' * 5000}.a", [0], "the name"),
    ],
    ids=range(5),
)
def test_a_header_describes_only_arrays_that_can_exist(tmp_path, name, shape, message):
    header = json.dumps({name: {"dtype": "F32", "shape": shape, "data_offsets": [0, 0]}}).encode()
    (tmp_path / SINGLE).write_bytes(len(header).to_bytes(8, "little") + header)
    with pytest.raises(NybbleError, match=f"damaged header.*{message}"):
        map_tensors(tmp_path)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved({"a": tensor(RUN, (10**6, 10**6), (0, 0))}), "in a storage of 96 bytes"),
        (lambda: saved({"a": tensor(RUN, (0, 2), (1, 2**70))}), "too large"),
        (lambda: saved({"\ud800": tensor(RUN)}), "the name"),
        (lambda: saved({"a": tensor(RUN, (2,), offset=7)}).replace(b"QK\x07", b"QK\x06"), "fails its CRC"),
        (lambda: pickle.dumps([None] * 999, 2), "over 500 instructions"),
    ],
    ids=range(5),
)
def test_a_pickle_cannot_ask_for_more_than_its_file_holds(tmp_path, make, message, monkeypatch):
    monkeypatch.setattr(pickled, "MAX_INSTRUCTIONS", 500)
    with torch_names():
        (tmp_path / TORCH_SINGLE).write_bytes(make())
    with pytest.raises(NybbleError, match=message):
        map_tensors(tmp_path)
