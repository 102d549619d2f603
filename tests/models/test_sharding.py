"""Shards cover the model exactly, and a cut of a matrix holds the values of the whole."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from nybble import NybbleError
from nybble.gpu.formats.base import Cut
from nybble.gpu.formats.dense import DenseWeight, as_dense
from nybble.gpu.formats.int4 import Int4Weight
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.sharding import split_model
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.blocks import by_role


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    sizes = {"num_attention_heads": 6, "num_key_value_heads": 2, "head_dim": 64, "intermediate_size": 384}
    return write_checkpoint(tmp_path_factory.mktemp("model"), model_type="qwen2", group_size=128, **sizes)


@given(st.data())
def test_every_head_channel_and_token_is_held(folder, data):
    kv_heads, group = data.draw(st.integers(1, 9)), data.draw(st.integers(1, 7))
    config, heads = read_config(folder), range(kv_heads * group)
    attention, mlp = config.layers[0]
    attention = replace(attention, heads=heads, kv_heads=range(kv_heads))
    mlp = replace(mlp, channels=range(128 * data.draw(st.integers(4, 240))))
    config = replace(
        config,
        layers=((attention, mlp),),
        vocab_size=data.draw(st.integers(1, 40_000)),
        group_size=data.draw(st.sampled_from([None, 32, 64, 128])),
    )
    shards = split_model(config, data.draw(st.integers(1, len(heads))))
    layers = [shard.config.layers[0] for shard in shards]
    assert [head for own, _ in layers for head in own.heads] == list(heads)
    assert [channel for _, own in layers for channel in own.channels] == list(mlp.channels)
    assert {token for shard in shards for token in shard.vocab} == set(range(config.vocab_size))
    assert len({len(shard.vocab) for shard in shards}) == 1
    for own, own_mlp in layers:
        assert own_mlp.channels
        own_group = len(own.heads) // len(own.kv_heads)
        kv_of_each = [own.kv_heads[index // own_group] for index in range(len(own.heads))]
        assert kv_of_each == [head // group for head in own.heads]


@pytest.mark.parametrize(
    ("groups", "ranks", "shares"),
    [(231, 2, [115, 116]), (231, 4, [57, 58, 58, 58]), (107, 2, [53, 54]), (107, 4, [26, 27, 27, 27])],
)
def test_an_odd_number_of_groups_splits_between_groups(folder, groups, ranks, shares):
    shards = replace(read_config(folder).blocks[-1], channels=range(128 * groups)).shard(ranks, 128)
    assert [len(shard.channels) / 128 for shard in shards] == shares


def test_more_ranks_than_heads_are_refused(folder):
    with pytest.raises(NybbleError, match=r"--tp is 7, .* only 6 query heads .* --tp 6 or fewer"):
        split_model(read_config(folder), 7)


@pytest.mark.parametrize(
    ("first", "stop", "group"), [(128, 384, 128), (192, 384, 64), (96, 192, 32), (80, 160, 0)]
)
def test_a_cut_through_groups_keeps_the_values(folder, first, stop, group):
    whole = by_role(open_weights(folder, read_config(folder)).layer(0)).down
    part = whole.cut(Cut(range(8, 40), range(first, stop)))
    assert part.group == group if group else isinstance(part, DenseWeight)
    assert np.array_equal(as_dense(part).values, whole.dequantize()[8:40, first:stop])
    assert np.array_equal(whole.dequantize_rows(3, 21), whole.dequantize()[3:21])


def test_a_rank_takes_views_of_its_own_slices_and_the_metadata_has_their_shapes(folder):
    config = read_config(folder)
    weights, held = open_weights(folder, config), 0
    for shard in split_model(config, 4):
        read, metadata = by_role(weights.layer(0, shard)), by_role(weights.metadata().layer(0, shard))
        for role in ("q", "k", "v", "o", "gate", "up", "down"):
            real, blank = getattr(read, role), getattr(metadata, role)
            assert isinstance(real, Int4Weight)
            assert not real.codes.flags.writeable  # still the mapped file
            assert (real.codes.shape, real.group) == (blank.codes.shape, blank.group)
            assert (real.bias is None) == (blank.bias is None)
        held += read.gate.codes.size
    assert held == by_role(weights.layer(0)).gate.codes.size
