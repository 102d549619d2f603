"""A packed KV cache where an image has left a token's position far below its index."""

import numpy as np
import pytest

from nybble.gpu.cpu import packed_kv
from nybble.gpu.kv_cache import KEY, QUERY, record_type
from nybble.models.config import for_images, read_config
from nybble.quant.kv.statistics import KvStatistics
from nybble.quant.kv.transform import NOISE, choose_bits, make_formats
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint

SIZE, PAIRS, BASE = 256, 32, 1e7  # as published
INDICES = range(2048, 2112)
SLOW, STILL = slice(10, 16), slice(PAIRS, PAIRS + 6)  # pairs that turn little in a page, and never


@pytest.fixture(scope="module")
def config(tmp_path_factory):
    rope = {"rope_type": "default", "rope_theta": BASE, "partial_rotary_factor": 2 * PAIRS / SIZE}
    language = {"head_dim": SIZE, "rope_parameters": rope, "max_position_embeddings": 4096}
    return read_config(write_vision_checkpoint(tmp_path_factory.mktemp("qwen"), "qwen3_5", language=language))


def statistics_with(pairs, size):
    """Of unit variance, and with a mean of this size in these pairs of the keys."""
    mean, ones = np.zeros((1, SIZE)), np.ones((1, SIZE))
    mean[..., pairs] = size
    return [KvStatistics(ones, mean, ones, ones, ones)]


def score_error(config, pairs, shift):
    """In nats, under int4."""
    rng, statistics = np.random.default_rng(0), statistics_with(pairs, 30)
    (format,) = make_formats(statistics, config, [4], INDICES.stop)

    speeds = np.pad(BASE ** -(np.arange(PAIRS) / PAIRS), (0, SIZE // 2 - PAIRS))
    low, high = np.hsplit(statistics[0].key_mean + rng.standard_normal((len(INDICES), SIZE)), 2)
    turned = (low + 1j * high) * np.exp(1j * np.outer(np.array(INDICES) + shift, speeds))
    keys, queries = np.hstack([turned.real, turned.imag]), rng.standard_normal((len(INDICES), SIZE))

    stored, asking = (
        packed_kv.to_cache_basis(each[:, None].astype(np.float32), format, role)
        for each, role in ((keys, KEY), (queries, QUERY))
    )
    records, pages = np.zeros((1, 1), record_type(4, SIZE, np.dtype(np.float16))), np.zeros(len(keys), int)
    packed_kv.store(records, format, pages, np.array(INDICES), np.stack([stored, stored], axis=2))
    scores = asking[:, 0] @ packed_kv.load(records, format, INDICES)[KEY, 0].T
    return (scores - queries @ keys.T).std() / SIZE**0.5


def test_a_mean_that_turns_slowly_costs_far_less_after_an_image_and_little_more_in_text(config):
    text_only = for_images(config, 0)
    assert score_error(config, SLOW, -2000) < 0.6 * score_error(text_only, SLOW, -2000)
    assert score_error(config, SLOW, 0) < 1.4 * score_error(text_only, SLOW, 0)


def test_a_mean_that_never_turns_costs_nothing(config):
    assert score_error(config, STILL, -2000) < 1.2 * NOISE[4]


def test_a_layer_that_a_shift_would_ruin_keeps_more_bits(config):
    statistics = statistics_with(SLOW, 300)
    assert [choose_bits(statistics, each, 4) for each in (for_images(config, 0), config)] == [[4], [8]]
