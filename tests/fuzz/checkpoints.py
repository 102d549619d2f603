"""Targets that read weights and configs. Each yields its seeds and a check, and is given an empty folder."""

import io
import json
import pickle
import zipfile
from contextlib import suppress

import numpy as np
import safetensors
import safetensors.numpy

from nybble.models.checkpoint.reader import open_weights
from nybble.models.checkpoint.stored_tensor import DTYPES
from nybble.models.checkpoint.tensor_files import INDEX, SINGLE, TORCH_SINGLE, map_tensors
from nybble.models.config import read_config
from nybble.models.families.table import FAMILIES
from nybble.models.rope import rope_table
from nybble.tools.dev.synthetic.decoder import CONFIG, as_published, write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS, SCALED_FORMATS
from support.torch_saving import STORAGES, saved, tensor, torch_names

RUN = np.arange(24, dtype=np.float32)
TENSORS = {"a": RUN.reshape(2, 3, 4), "b": np.ones(3, np.float16), "c": np.zeros((0, 2), np.int32)}


def safetensors_header(folder):
    """What both we and the safetensors library accept, we read alike."""
    whole = safetensors.numpy.save(TENSORS, {"format": "pt"})
    end = 8 + int.from_bytes(whole[:8], "little")

    def check(data):
        content = len(data).to_bytes(8, "little") + data + whole[end:] if data[:1] == b"{" else data
        ours = {
            name: (t.dtype, t.shape, bytes(t.data)) for name, t in _mapped(folder, SINGLE, content).items()
        }
        with suppress(safetensors.SafetensorError):
            theirs = safetensors.deserialize(content)
            assert ours == {name: (t["dtype"], tuple(t["shape"]), bytes(t["data"])) for name, t in theirs}

    yield [whole[8:end], whole], check


def shard_index(folder):
    """Nothing is read from outside the folder, though there is a good shard just outside it."""
    inner = folder / "model"
    (inner / "sub").mkdir(parents=True)
    for name, path in zip("abc", ("model/1", "model/sub/2", "1"), strict=True):
        safetensors.numpy.save_file({name: RUN}, folder / f"{path}.safetensors")
    outside = ("../1", "sub/../../1", "./1", folder / "1")

    def check(data):
        assert _mapped(inner, INDEX, data).keys() <= {"a", "b"}

    maps = [{"a": "1.safetensors", "b": f"{other}.safetensors"} for other in ("sub/2", *outside)]
    yield [json.dumps({"metadata": {}, "weight_map": each}).encode() for each in maps], check


def torch_file(folder):
    """Both containers, as bytes. What is read is no larger than the file."""
    with torch_names():
        seeds = [saved(_state(), **options) for options in ({}, {"protocol": 4}, {"legacy": True})]
    yield seeds, lambda data: _mapped(folder, TORCH_SINGLE, data)


def torch_pickle(folder):
    """The pickle, in a sound zip. What both we and Python's unpickler accept, we read alike."""
    with torch_names():
        files = [zipfile.ZipFile(io.BytesIO(saved(_state(), protocol=n))) for n in (2, 4)]
    storages = {name: files[0].read(name) for name in files[0].namelist()[1:]}

    class Unpickler(pickle._Unpickler):  # the one in C allocates whatever a memo's index asks for
        def find_class(self, module, name):
            kinds = {kind: dtype for dtype, kind in STORAGES.items()}
            return {"OrderedDict": dict, "_rebuild_tensor_v2": _view, **kinds}[name]

        def persistent_load(self, reference):
            return np.frombuffer(storages[f"model/data/{reference[2]}"], reference[1])

    def check(data):
        with zipfile.ZipFile(out := io.BytesIO(), "w") as archive:
            for name, content in {"model/data.pkl": data, **storages}.items():
                archive.writestr(name, content)
        ours = _mapped(folder, TORCH_SINGLE, out.getvalue())
        try:
            theirs = Unpickler(io.BytesIO(data)).load()
        except Exception:
            return
        assert {name: (t.shape, t.array().tobytes()) for name, t in ours.items()} == theirs

    yield [file.read("model/data.pkl") for file in files], check


def config(folder):
    """A config that is accepted gives finite angles, and its weights are found or named."""
    write_checkpoint(folder, num_hidden_layers=1)
    (folder / "generation_config.json").unlink()
    base = {**CONFIG, "num_hidden_layers": 1, "eos_token_id": [1, 2], "torch_dtype": "float16"}
    scaled = {"factor": 4.0, "original_max_position_embeddings": 256}
    yarn = {"beta_fast": 32, "beta_slow": 1, "mscale": 1, "mscale_all_dim": 1, "attention_factor": 1.0}
    scalings = {
        "linear": {},
        "dynamic": {},
        "yarn": yarn,
        "llama3": {"low_freq_factor": 1, "high_freq_factor": 4},
    }
    window = {"sliding_window": 8, "use_sliding_window": True, "layer_types": ["sliding_attention"]}
    tower = {"hidden_size": 128, "num_attention_heads": 2, "num_hidden_layers": 1, "intermediate_size": 128}
    seen = {"vision_config": tower | {"image_size": 56, "patch_size": 14}, "image_token_id": 5}
    configs = [
        *(as_published(base | {"model_type": family}) for family in FAMILIES),
        *(base | {"quantization_config": each} for each in (FORMATS | SCALED_FORMATS).values()),
        *(base | {"rope_scaling": {"rope_type": kind, **scaled, **more}} for kind, more in scalings.items()),
        base | {"model_type": "qwen2", "max_window_layers": 0, **window},
        seen | {"model_type": "idefics3", "text_config": base, "scale_factor": 2},
        seen
        | {"model_type": "internvl_chat", "llm_config": base, "downsample_ratio": 0.5, "ps_version": "v2"},
        seen | base | {"model_type": "minicpmv", "version": 2.5, "query_num": 4},
    ]

    def check(data):
        (folder / "config.json").write_bytes(data)
        read = read_config(folder)
        attention = read.attention_blocks[0]
        assert np.isfinite(rope_table(attention.rope, attention.head_size, 3, read.context)).all()
        assert all(0 <= token < read.vocab_size for token in read.stop_ids)
        open_weights(folder, read)

    yield [json.dumps(each).encode() for each in configs], check


def _state():
    return {"whole": tensor(RUN), "turned": tensor(RUN, (3, 2), (1, 3), offset=4), "b": tensor(TENSORS["b"])}


def _view(storage, offset, shape, strides, *_):
    places = offset + sum(index * step for index, step in zip(np.indices(shape), strides, strict=True))
    return shape, storage[places].tobytes()


def _mapped(folder, name, data):
    (folder / name).unlink(missing_ok=True)  # the last one may still be mapped
    (folder / name).write_bytes(data)
    tensors = map_tensors(folder)
    for each in tensors.values():
        assert each.name.isprintable()
        assert each.dtype not in DTYPES or each.array().nbytes <= each.path.stat().st_size
    return tensors
