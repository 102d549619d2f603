import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import save, save_file

from nybble import NybbleError
from nybble.models.checkpoint.tensor_files import map_tensors

A, B = np.arange(6, dtype=np.float32).reshape(2, 3), np.arange(4, dtype=np.float16)
GOOD = save({"a": A, "b": B}, {"format": "pt"})
ENTRY = {"dtype": "F32", "shape": [2, 3], "data_offsets": [0, 24]}


def framed(header, data=bytes(64), padding=0):
    text = json.dumps(header).encode() + b" " * padding
    return len(text).to_bytes(8, "little") + text + data


def write_index(folder, files):
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": files}))


def contents(folder):
    return {name: tensor.array().tolist() for name, tensor in map_tensors(folder).items()}


@pytest.mark.parametrize("padding", range(4))
def test_a_tensor_may_start_at_any_byte(tmp_path, padding):
    (tmp_path / "model.safetensors").write_bytes(framed({"a": ENTRY}, A.tobytes(), padding))
    array = map_tensors(tmp_path)["a"].array()
    assert array.flags.aligned and np.array_equal(array, A)


@pytest.mark.parametrize("name", ["model.safetensors", "llama-w4-g128.safetensors"])
def test_stray_files_are_not_read(tmp_path, name):
    save_file({"a": A}, tmp_path / name)
    for stray in ("consolidated", "adapter_model", "._model"):
        (tmp_path / f"{stray}.safetensors").write_bytes(b"junk")
    (tmp_path / "pytorch_model.bin").write_bytes(b"junk")
    assert contents(tmp_path) == {"a": A.tolist()}


def test_a_single_file_wins_over_a_stale_index(tmp_path):
    save_file({"a": A}, tmp_path / "model.safetensors")
    write_index(tmp_path, {"a": "model-00001-of-00002.safetensors"})
    assert contents(tmp_path) == {"a": A.tolist()}


@pytest.mark.parametrize(("home", "value"), [("1", A), ("2", -A)])
def test_only_the_index_settles_a_tensor_that_is_stored_twice(tmp_path, home, value):
    save_file({"a": A, "b": B}, tmp_path / "1.safetensors")
    save_file({"a": -A, "c": B}, tmp_path / "2.safetensors")
    with pytest.raises(NybbleError, match=r"a is in both .*1\.safetensors and .*2\.safetensors"):
        map_tensors(tmp_path)
    write_index(tmp_path, {"a": f"{home}.safetensors", "b": "1.safetensors", "c": "2.safetensors"})
    assert contents(tmp_path)["a"] == value.tolist()


def test_a_shard_may_be_a_link_but_the_index_may_not_leave_the_folder(tmp_path):
    blob, folder = tmp_path / "blob.safetensors", tmp_path / "snapshot"
    save_file({"a": A}, blob)
    folder.mkdir()
    (folder / "1.safetensors").symlink_to(blob)
    write_index(folder, {"a": "1.safetensors"})
    assert contents(folder) == {"a": A.tolist()}
    for file in ("../blob.safetensors", str(blob), None):
        write_index(folder, {"a": file})
        with pytest.raises(NybbleError, match=r"weight_map\.a is .* inside the folder"):
            map_tensors(folder)


def test_missing_weights_are_explained(tmp_path):
    with pytest.raises(NybbleError, match="no weights"):
        map_tensors(tmp_path)
    (tmp_path / "model.gguf").touch()
    with pytest.raises(NybbleError, match=r"model\.gguf, expected model\.safetensors"):
        map_tensors(tmp_path)
    write_index(tmp_path, {"a": "model-2.safetensors"})
    with pytest.raises(NybbleError, match=r"cannot read .*model-2\.safetensors: No such file"):
        map_tensors(tmp_path)


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"", "truncated: it has 0 bytes"),
        (GOOD[:20], "truncated: it has 20 bytes, its header needs"),
        (GOOD[:-1], f"truncated: it has {len(GOOD) - 1} bytes, and b ends at {len(GOOD)}"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b"<!DOCTYPE html><title>Not found</title>", "not a safetensors file.*DOCTYPE"),
        (bytes(1000), "damaged header"),
        (framed({"a": ENTRY | {"shape": [2, 4]}}), r"a has 24 bytes, expected 32 for F32 \[2, 4\]"),
        (framed({"a": ENTRY | {"shape": [-2, -3]}}), "damaged header"),
        (framed({"a": ENTRY | {"data_offsets": [-24, 0]}}), "damaged header"),
        (framed({"a": {"dtype": "F32"}}), "damaged header"),
        (framed({"a": ENTRY, "b": ENTRY | {"data_offsets": [8, 32]}}), "b starts at 8, inside a"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_damaged_file_is_named(tmp_path, data, message):
    (tmp_path / "model.safetensors").write_bytes(data)
    with pytest.raises(NybbleError, match=rf"model\.safetensors.*{message}"):
        map_tensors(tmp_path)


@given(st.integers(0, len(GOOD) - 1), st.sampled_from(b'\0\xff-.019e"[]{},'))
def test_no_changed_byte_gives_a_traceback(tmp_path_factory, place, byte):
    folder = tmp_path_factory.mktemp("changed")
    (folder / "model.safetensors").write_bytes(GOOD[:place] + bytes([byte]) + GOOD[place + 1 :])
    try:
        tensors = map_tensors(folder)
    except NybbleError:
        return
    assert all(t.array().shape == t.shape for t in tensors.values() if t.dtype in ("F32", "F16"))
