import threading
from concurrent.futures import Future
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import load_file

from nybble.models.checkpoint import read_ahead, reader
from nybble.models.checkpoint.read_ahead import Chunk, read_chunk
from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.torch_saving import saved, tensor, torch_names


@pytest.fixture
def requested(monkeypatch):
    """The bytes of each chunk, as soon as it is asked for."""
    found = []

    def submit(_, task, chunk):
        found.append(chunk.path.read_bytes()[chunk.offset : chunk.offset + chunk.size])
        return Future()

    monkeypatch.setattr(read_ahead.ThreadPoolExecutor, "submit", submit)
    monkeypatch.setattr(read_ahead, "CHUNK_BYTES", 4096)
    return found


def stored(folder):
    return {name: value for path in folder.glob("*.safetensors") for name, value in load_file(path).items()}


def opened(folder):
    return reader.open_weights(folder, read_config(folder))


def as_torch(folder):
    tensors = stored(folder)
    with torch_names():
        (folder / "pytorch_model.bin").write_bytes(saved({name: tensor(x) for name, x in tensors.items()}))
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize("kind", ["shards", "torch"])
def test_every_tensor_is_read_once_and_layer_after_layer(tmp_path, requested, kind):
    options = {"shards": 3, "group_size": 128} if kind == "shards" else {}
    tensors = stored(write_checkpoint(tmp_path, num_hidden_layers=11, **options))
    if kind == "torch":
        as_torch(tmp_path)
    with opened(tmp_path).read_ahead():
        read = b"".join(requested)
    assert len(read) == sum(values.nbytes for values in tensors.values())
    places = {name: read.index(values.tobytes()) for name, values in tensors.items() if values.ndim == 2}
    layers = [int(name.split(".")[2]) for name in sorted(places, key=places.get) if ".layers." in name]
    assert layers == sorted(layers)
    assert places["model.embed_tokens.weight"] == 0


def test_it_stays_a_window_ahead_of_the_loader(tmp_path, requested, monkeypatch):
    tensors = stored(write_checkpoint(tmp_path, num_hidden_layers=6, tie_word_embeddings=True))
    layer = sum(values.nbytes for name, values in tensors.items() if ".layers.0." in name)
    loaded = tensors["model.embed_tokens.weight"].nbytes
    monkeypatch.setattr(reader, "host_bytes", lambda: layer * reader.READ_AHEAD_SHARE)
    weights = opened(tmp_path)
    weights.layer(0)
    assert not requested  # as for the quantizer, which takes minutes over a layer
    with weights.read_ahead():
        for index in range(4):
            weights.layer(index)
            assert 0 <= sum(map(len, requested)) - (loaded + (index + 2) * layer) < 4096


def test_several_threads_read_at_once_and_none_outlives_the_load(tmp_path, monkeypatch):
    all_reading, before = threading.Barrier(read_ahead.THREADS + 1), threading.active_count()
    first = iter(range(read_ahead.THREADS))
    monkeypatch.setattr(read_ahead, "read_chunk", lambda _: next(first, None) is None or all_reading.wait(60))
    with opened(write_checkpoint(tmp_path)).read_ahead():
        all_reading.wait(60)
    assert threading.active_count() == before


def test_a_chunk_is_read_whole(tmp_path):
    def bytes_read():
        return int(Path("/proc/thread-self/io").read_text().split()[1])

    (path := tmp_path / "file").write_bytes(np.random.default_rng(0).bytes(3 << 20))
    before = bytes_read()
    read_chunk(Chunk(path, 5, 2 << 20))
    assert 0 <= bytes_read() - before - (2 << 20) < 4096
