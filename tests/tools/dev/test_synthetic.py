import json

import numpy as np
import pytest
from safetensors.numpy import load_file
from tokenizers import Tokenizer

from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle

IDS = np.random.default_rng(0).integers(320, size=48).tolist()


def test_the_seed_alone_fixes_the_model(tmp_path):
    def answer(name, **options):
        return oracle.logprobs(write_checkpoint(tmp_path / name, **options), IDS)

    assert np.array_equal(answer("one"), answer("sharded", shards=4))
    assert np.abs(answer("one") - answer("other", seed=1)).mean() > 1


@pytest.mark.parametrize("options", [{}, {"group_size": 64, "tie_word_embeddings": True}])
def test_a_fault_in_attention_would_show(tmp_path, options):
    right = oracle.logprobs(write_checkpoint(tmp_path, **options), IDS)
    assert 2 < right.std(axis=1).mean() < 4
    assert np.abs(oracle.logprobs(tmp_path, IDS[8:])[-1] - right[-1]).max() > 0.5
    write_checkpoint(tmp_path, rope_theta=20000, **options)
    assert np.abs(oracle.logprobs(tmp_path, IDS) - right).max() > 0.5


def test_the_awq_model_is_the_dense_one_rounded(tmp_path):
    dense = load_file(write_checkpoint(tmp_path / "dense") / "model.safetensors")
    awq = load_file(write_checkpoint(tmp_path / "awq", group_size=32) / "model.safetensors")
    name = "model.layers.1.mlp.down_proj"
    steps = (
        np.abs(oracle.matrix(awq, name) - oracle.matrix(dense, name)) / awq[f"{name}.scales"].repeat(32, 0).T
    )
    assert steps.max() < 0.52


@pytest.mark.parametrize("vocab_size", [257, 320, 3001])
def test_the_tokenizer_covers_the_vocabulary(tmp_path, vocab_size):
    path = write_checkpoint(tmp_path, vocab_size=vocab_size) / "tokenizer.json"
    assert sorted(json.loads(path.read_text())["model"]["vocab"].values()) == list(range(vocab_size))
    tokenizer = Tokenizer.from_file(str(path))
    tokenizer = tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # from version 1.0
    assert list(tokenizer.encode("A\né<|im_end|>").ids) == [*"A\né".encode(), *read_config(tmp_path).stop_ids]
    assert tokenizer.decode(tokenizer.encode("the tea\tis 熱 🍵").ids) == "the tea\tis 熱 🍵"
