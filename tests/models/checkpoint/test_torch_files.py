"""PyTorch's files, read with no torch and no unpickler."""

import json
import zipfile
from collections import OrderedDict

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors.numpy import load_file

from nybble import NybbleError
from nybble.models.checkpoint.reader import open_weights
from nybble.models.checkpoint.tensor_files import map_tensors
from nybble.models.config import read_config
from nybble.quant.weights.checkpoint import tensor_bytes
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.blocks import by_role
from support.torch_saving import Call, saved, tensor, torch_names

RUN = np.arange(24, dtype=np.float32)


@pytest.fixture(scope="module", autouse=True)
def torch():
    with torch_names():
        yield


def contents(folder, data):
    (folder / "pytorch_model.bin").write_bytes(data)
    return {name: stored.array().tolist() for name, stored in map_tensors(folder).items()}


@pytest.mark.parametrize("options", [{}, {"protocol": 4}, {"legacy": True}])
def test_tensors_may_be_any_views_of_a_shared_storage(tmp_path, options):
    state = OrderedDict(whole=tensor(RUN), turned=tensor(RUN, (3, 2), (1, 3), offset=4))
    state["half"] = tensor(np.ones((1, 2), np.float16))
    state._metadata = OrderedDict({"": {"version": 1}})
    wanted = {"whole": RUN.tolist(), "turned": [[4, 7], [5, 8], [6, 9]], "half": [[1, 1]]}
    assert contents(tmp_path, saved(state, **options)) == wanted


def test_tensors_in_one_flat_storage_count_only_their_own_bytes(tmp_path):
    contents(tmp_path, saved({f"part{n}": tensor(RUN, (6,), offset=6 * n) for n in range(4)}))
    assert tensor_bytes(tmp_path) == RUN.nbytes


def test_a_model_in_shards_loads(tmp_path):
    tensors = load_file(write_checkpoint(tmp_path, group_size=64) / "model.safetensors")
    (tmp_path / "model.safetensors").unlink()
    homes = {name: f"pytorch_model-{n % 2}.bin" for n, name in enumerate(tensors)}
    (tmp_path / "pytorch_model.bin.index.json").write_text(json.dumps({"weight_map": homes}))
    for file in set(homes.values()):
        (tmp_path / file).write_bytes(saved({n: tensor(t) for n, t in tensors.items() if homes[n] == file}))
    down = by_role(open_weights(tmp_path, read_config(tmp_path)).layer(1)).down
    assert np.array_equal(down.codes.view(np.int32), tensors["model.layers.1.mlp.down_proj.qweight"])


@pytest.mark.parametrize("options", [{}, {"protocol": 4}, {"legacy": True}])
def test_a_pickle_that_would_call_something_is_refused_and_nothing_runs(tmp_path, capsys, options):
    with pytest.raises(NybbleError, match=r"asks for '.*\.print', and only tensors are read"):
        contents(tmp_path, saved({"a": tensor(RUN), "b": Call(print, "it ran")}, **options))
    assert not capsys.readouterr().out


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: saved({"step": 5}), "asks for .*int.* as 'step'"),
        (lambda: saved([tensor(RUN)]), "list in place of a dictionary"),
        (lambda: saved({(1, 2): tensor(RUN)}), "a key that is not a name"),
        (lambda: saved({"a": {1}}, protocol=4), "the instruction EMPTY_SET"),
        (lambda: saved({"a": tensor(RUN, offset=1)}), "a ends at byte 100 of a storage of 96"),
        (lambda: saved({"a": tensor(RUN, strides=(-1,))}), "its pickle is damaged"),
        (lambda: saved({"a": tensor(RUN)}).replace(b"data/0", b"data/7"), "lacks the storage '0'"),
        (lambda: saved({"a": tensor(RUN)})[:-30], "truncated"),
        (lambda: saved({"a": tensor(RUN)}, legacy=True)[:-1], "truncated.* of a storage of 95"),
        (lambda: saved({}, compression=zipfile.ZIP_DEFLATED), "compressed zip"),
        (lambda: b"<!DOCTYPE html>", "not a PyTorch file.*DOCTYPE"),
        (lambda: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_anything_else_is_named(tmp_path, make, message):
    with pytest.raises(NybbleError, match=rf"pytorch_model\.bin .*{message}"):
        contents(tmp_path, make())


@given(st.booleans(), st.integers(0, 1000), st.integers(0, 255))
def test_no_changed_byte_gives_a_traceback(tmp_path_factory, legacy, place, byte):
    data, folder = (
        bytearray(saved({"a": tensor(RUN[:4].reshape(2, 2))}, legacy)),
        tmp_path_factory.mktemp("changed"),
    )
    data[place % len(data)] = byte
    (folder / "pytorch_model.bin").write_bytes(data)
    try:
        tensors = map_tensors(folder)
    except NybbleError:
        return
    assert all(t.array().shape == t.shape for t in tensors.values())
