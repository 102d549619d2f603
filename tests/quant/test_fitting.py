"""What the fit gives more weight to: attention sinks, and the directions that change attention's scores."""

from dataclasses import replace

import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.formats.dense import DenseWeight
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_stored_config
from nybble.models.rope import rope_rows
from nybble.quant.weights import fitting
from nybble.quant.weights.arrays import Arrays
from nybble.quant.weights.awq import quantize_block
from nybble.quant.weights.fitting import CORRECTION, Residuals, Sums
from nybble.quant.weights.precision import Precision, uniform
from nybble.quant.weights.scores import _gradients, score_hessians
from nybble.quant.weights.sinks import emphasis
from nybble.quant.weights.stepper import Stepper, capacity_for
from nybble.quant.weights.tables import head_hessian
from nybble.tools.dev.synthetic.decoder import write_checkpoint

WINDOWS, LENGTH, FOUR = 8, 64, Precision(4, 32)
GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}


def opened(folder, **config):
    config = read_stored_config(write_checkpoint(folder, num_hidden_layers=1, dtype="float32", **config))
    weights, device = open_weights(folder, config), CpuDevice(capacity_for(config, LENGTH, WINDOWS))
    return Stepper(device, Arrays(device), weights, LENGTH, WINDOWS), weights.layer(0)


def errors(stepper, block, text, unseen, precisions):
    """Each token's squared error after the block, on other text than it was fitted to."""
    fitted = quantize_block(stepper, block, Residuals(text.copy(), text.copy()), precisions)
    exact, ours = unseen.copy(), unseen.copy()
    stepper.advance(block, exact)
    stepper.advance(fitted, ours)
    return np.square(ours - exact).sum(axis=2)


def test_sums_are_the_weighted_least_squares_however_the_tokens_come(monkeypatch):
    monkeypatch.setattr(fitting, "ROWS", 50)
    rng = np.random.default_rng(0)
    x, missing = rng.standard_normal((230, 16), np.float32), rng.standard_normal((230, 8), np.float32)
    factors = np.where(np.arange(230) % 40, 1, 9).astype(np.float32)[:, None]
    sums = Sums(Arrays(None), 16, 8)
    for rows in np.split(np.arange(230), [7, 50, 171]):
        sums.add(x[rows], missing[rows], factors[rows])
    hessian, correction = sums.solve("", [])
    lower, weighted = np.tril(hessian.lower)[hessian.inverse_order], x.astype(np.float64) * factors
    added = lower @ lower.T - weighted.T @ weighted
    assert np.abs(added - np.diag(added.diagonal())).max() < 1e-3
    assert added.diagonal().max() < 0.2 * 230  # the emphasis does not raise the damping
    wanted = weighted.T @ (missing * np.where(factors > 1, 8 + CORRECTION, CORRECTION))
    np.testing.assert_allclose(lower @ lower.T @ correction, wanted, atol=1e-3)


def test_only_a_massive_residual_is_emphasized():
    residuals = np.ones((2, 6, 5), np.float32)
    residuals[..., 4], residuals[1], residuals[0, :3, :4] = 1e6, 0, [[1000], [10], [1.9]]
    residuals = np.concatenate([residuals, residuals[:, -2:]], axis=1)
    np.testing.assert_allclose(emphasis(residuals, 4, 256)[:, 0] ** 2, [256, 97] + [1] * 14, rtol=1e-5)


def test_a_sink_is_fitted_closely_at_a_bounded_cost_to_the_rest(tmp_path, monkeypatch):
    stepper, (_, mlp) = opened(tmp_path)
    text, unseen = both = np.random.default_rng(0).standard_normal((2, WINDOWS, LENGTH, 128), np.float32)
    both[..., 0], both[:, :, 0, 0] = 0, 100  # a channel that only the first token has
    for role in ("gate", "up"):  # and neurons that turn it into a massive output
        values = mlp.matrices[role].values.copy()
        values[:4, 0] = 2
        mlp = mlp.updated(None, **{role: DenseWeight(mlp.matrices[role].name, values)})
    ours = errors(stepper, mlp, text, unseen, uniform(mlp.config, FOUR))
    monkeypatch.setattr("nybble.quant.weights.sinks.USUAL", 1e30)
    plain = errors(stepper, mlp, text, unseen, uniform(mlp.config, FOUR))
    assert ours[:, 0].mean() < 0.3 * plain[:, 0].mean()
    assert ours[:, 1:].mean() < 2 * plain[:, 1:].mean()


def test_the_gradients_are_those_of_causal_attention():
    q, k, v = (np.random.default_rng(n).standard_normal((9, n, 8), np.float32) for n in (4, 2, 2))
    noise = np.random.default_rng(0).standard_normal(q.shape, np.float32)

    def loss(q, k):
        shares = np.exp(np.einsum("thd,shd->hts", q, k.repeat(2, axis=1))) * np.tri(9)
        return np.einsum("hts,shd,thd", shares / shares.sum(2, keepdims=True), v.repeat(2, axis=1), noise)

    at_q, at_k = _gradients(q, k, v, np.random.default_rng(0))
    dq, dk = (1e-6 * np.random.default_rng(7).standard_normal(each.shape) for each in (q, k))
    assert loss(q + dq, k + 0 * dk) - loss(q - dq, k + 0 * dk) == pytest.approx(2 * (at_q * dq).sum(), 1e-3)
    assert loss(q + 0 * dq, k + dk) - loss(q + 0 * dq, k - dk) == pytest.approx(2 * (at_k * dk).sum(), 1e-3)


@pytest.mark.parametrize("family", ["qwen2", "qwen3", "glm4"])  # biases, norms, and RoPE on half of a head
def test_a_heads_hessian_is_that_of_its_gradients_before_any_norm_and_rope(family, tmp_path, monkeypatch):
    monkeypatch.setattr("nybble.quant.weights.scores.MIN_TOKENS", 0)
    monkeypatch.setattr("nybble.quant.weights.scores.DAMPING", 0)
    stepper, (block, _) = opened(tmp_path, model_type=family, **GROUPED)
    config, rng, size = block.config, np.random.default_rng(1), block.config.head_size
    gains = {role: rng.lognormal(0, 0.5, gain.shape).astype(np.float32) for role, gain in block.gains.items()}
    block, text = replace(block, gains=gains), rng.standard_normal((1, 6, 128), np.float32)
    x = stepper.normed(text, block.input_gain).astype(np.float64)
    outputs = {role: stepper.arrays.linear(x, block.matrices[role]).reshape(6, -1, size) for role in "qkv"}
    turns = rope_rows(config.rope, size, np.arange(6)[:, None]) @ [1, 1j]
    noise = np.random.default_rng(0).standard_normal(outputs["q"].shape, np.float32)

    def turned(heads, role):
        if config.qk_norm:
            heads = heads * gains[f"{role}_norm"] / np.sqrt(np.mean(heads**2, axis=2, keepdims=True))
        return (heads[..., : size // 2] + 1j * heads[..., size // 2 :]) * turns[:, None]

    def loss(q, k, v):
        scores = np.einsum("thd,shd->hts", turned(q, "q"), turned(k, "k").repeat(2, axis=1).conj()).real
        shares = np.exp(scores / size**0.5) * np.tri(6)
        return np.einsum("hts,shd,thd", shares / shares.sum(2, keepdims=True), v.repeat(2, axis=1), noise)

    for role, hessians in score_hessians(stepper, block, text).items():
        for direction in rng.standard_normal((3, size)):
            slopes = []
            for token in range(6):
                moved = outputs[role].copy()
                moved[token, -1] += 1e-7 * direction
                slopes.append((loss(**outputs | {role: moved}) - loss(**outputs)) / 1e-7)
            wanted = np.square(slopes).sum() * (size if role == "q" else 1)  # a factor changes no rounding
            assert direction @ hessians[-1] @ direction == pytest.approx(wanted, 2e-3)
    assert role == "k"


def test_an_overflow_in_the_last_layer_is_refused_before_the_head_is_fitted(tmp_path):
    residuals = np.full((1, LENGTH, 128), np.nan, np.float32)
    with pytest.raises(NybbleError, match="the activations at the head overflow"):
        head_hessian(opened(tmp_path)[0], np.ones(128, np.float32), residuals, FOUR)


@pytest.mark.parametrize(
    ("family", "spread", "share"), [("llama", 0, 0.5), ("qwen3", 0, 0.5), ("qwen3", 0.7, 0.7)]
)
def test_queries_and_keys_err_where_attention_does_not_look(family, spread, share, tmp_path, monkeypatch):
    stepper, (block, _) = opened(tmp_path, model_type=family)
    rng, size = np.random.default_rng(0), block.config.head_size
    slow = np.tile(np.arange(size // 2) >= size // 4, 2)  # the pairs that RoPE hardly turns
    few = (rng.standard_normal((size, 4)) * slow[:, None] @ rng.standard_normal((4, size))) / size**0.5
    for role in "qk":  # as in trained models, each head varies in few directions
        weight = block.matrices[role]
        values = (few @ weight.values.reshape(-1, size, weight.inputs)).reshape(-1, weight.inputs)
        values = (values + 0.1 * weight.values).astype(np.float32)
        block = block.updated(None, **{role: DenseWeight(weight.name, values)})
    text, unseen = rng.standard_normal((2, WINDOWS, LENGTH, 128), np.float32)
    for role in ("q_norm", "k_norm") if spread else ():  # and its channels' gains differ widely
        block = replace(
            block, gains={**block.gains, role: rng.lognormal(-0.5, spread, size).astype(np.float32)}
        )
    precisions = {**uniform(block.config, Precision(8, None)), "q": FOUR, "k": FOUR}
    ours = errors(stepper, block, text, unseen, precisions).mean()
    monkeypatch.setattr("nybble.quant.weights.awq.score_hessians", lambda *_: {})
    assert ours < share * errors(stepper, block, text, unseen, precisions).mean()


def test_very_unequal_channels_do_not_make_the_errors_of_queries_and_keys_multiply(tmp_path, monkeypatch):
    stepper, (block, _) = opened(tmp_path)
    rng, size = np.random.default_rng(1), block.config.head_size
    slow = np.tile(np.arange(size // 2) >= size // 4, 2)
    few = (rng.standard_normal((size, 16)) * slow[:, None] @ rng.standard_normal((16, size))) / (
        4 * size
    ) ** 0.5
    for role in "qk":
        weight, gains = block.matrices[role], rng.lognormal(0, 1.5, (size, 1))
        heads = (few + 0.1 * np.eye(size)) @ weight.values.reshape(-1, size, weight.inputs)
        heads *= 0.5 * gains / (np.mean(gains**2) * (heads**2).sum(axis=2).mean()) ** 0.5
        values = heads.reshape(-1, weight.inputs).astype(np.float32)
        block = block.updated(None, **{role: DenseWeight(weight.name, values)})
    text, unseen = rng.standard_normal((2, WINDOWS, LENGTH, 128), np.float32)
    precisions = {**uniform(block.config, Precision(8, None)), "q": FOUR, "k": FOUR}
    ours = errors(stepper, block, text, unseen, precisions).mean()
    monkeypatch.setattr("nybble.quant.weights.awq.score_hessians", lambda *_: {})
    assert ours < errors(stepper, block, text, unseen, precisions).mean()


@pytest.mark.parametrize("kept_bytes", [0, Arrays.kept_bytes])
def test_the_quantized_residual_is_what_the_fitted_block_gives(kept_bytes, tmp_path, monkeypatch):
    monkeypatch.setattr(Arrays, "kept_bytes", kept_bytes)
    stepper, layer = opened(tmp_path, attention_bias=True, mlp_bias=True)
    text = np.random.default_rng(0).standard_normal((WINDOWS + 1, LENGTH, 128), np.float32)
    for block in layer:
        residuals, run = Residuals(text.copy(), text.copy()), text.copy()
        stepper.advance(quantize_block(stepper, block, residuals, uniform(block.config, FOUR)), run)
        assert np.linalg.norm(residuals.quantized - run) < 0.01 * np.linalg.norm(residuals.original - run)
