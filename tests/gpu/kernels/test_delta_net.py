"""The gated delta net on every device, against a recurrence in float64 over each request's whole sequence."""

from dataclasses import dataclass, field, replace

import ml_dtypes
import numpy as np
import pytest

from nybble.gpu.batch import CHUNK_TOKENS
from nybble.gpu.cuda import delta_net as launcher
from nybble.gpu.cuda.array import DeviceArray
from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.kernel import Kernel
from nybble.gpu.delta_net import DeltaNetWeights, pool_shape, state_type
from nybble.gpu.device import Norm, upload, upload_batch
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.selfcheck.delta_net import upload_weights
from nybble.gpu.spans import Span
from support.devices import (
    CAPACITY,
    NATIVE,
    SPARE,
    assert_close,
    open_device,
    padded_batch,
)

ENTRIES = 8
FP16, BF16 = "float16-forward", "bfloat16-reverse"


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.exhaustive)


def silu(x):
    return x * np.exp(-np.logaddexp(0, -x))


def recurrence(qkvz, ab, weights, key_heads):
    """The normed reads, their gates, and the states [head][key][value] before each token and after the last.

    Rounding errs in proportion to the state. The last result is how much the norm magnifies that, where a
    query is nearly orthogonal to the keys.
    """
    tokens, heads = len(ab), ab.shape[1] // 2
    qkv, z = np.split(qkvz.astype(np.float64), [len(weights.conv)], axis=1)
    padded = np.pad(qkv, ((3, 0), (0, 0)))
    mixed = silu(
        np.einsum("tcw,cw->tc", np.lib.stride_tricks.sliding_window_view(padded, 4, 0), weights.conv)
    )
    q, k, v = np.split(mixed.reshape(tokens, -1, 128), [key_heads, 2 * key_heads], axis=1)
    q, k = (
        np.repeat(x / np.sqrt((x**2).sum(2, keepdims=True) + 1e-6), heads // key_heads, 1) for x in (q, k)
    )
    a, b = np.split(ab.astype(np.float64), 2, axis=1)
    alpha, beta = np.exp(-weights.rates * np.logaddexp(0, a + weights.dt_bias)), np.exp(-np.logaddexp(0, -b))
    states, reads = [np.zeros((heads, 128, 128))], np.empty_like(v)
    for t in range(tokens):
        state = alpha[t, :, None, None] * states[-1]
        error = v[t] - np.einsum("hkv,hk->hv", state, k[t])
        states.append(state + np.einsum("h,hk,hv->hkv", beta[t], k[t], error))
        reads[t] = np.einsum("hkv,hk->hv", states[-1], q[t]) / np.sqrt(128)
    rms = np.sqrt((reads**2).mean(2, keepdims=True) + weights.norm.epsilon)
    usual = np.sqrt(np.array([(state**2).mean((1, 2)) for state in states[1:]]) / 128)
    magnified = np.maximum(usual / rms[..., 0], 1).repeat(128, axis=1)
    return (reads / rms * weights.norm.gain).reshape(tokens, -1), silu(z), states, magnified


@dataclass
class Request:
    qkvz: np.ndarray
    ab: np.ndarray
    outputs: dict = field(default_factory=dict)  # by position, as the device last gave them
    wanted: tuple = field(default=(), init=False)  # its `recurrence`


class Layer:
    """One block, whose pool starts full of NaN. Every step is padded with rows of NaN, and checked."""

    def __init__(self, kind, key_heads=1, heads=2, rates=None, **sizes):
        self.device = device = open_device(kind, delta_key_heads=key_heads, delta_value_heads=heads, **sizes)
        self.key_heads, self.heads, self.rng = key_heads, heads, np.random.default_rng(heads)
        rng = self.rng
        conv, dt_bias = rng.normal(0, 0.5, ((2 * key_heads + heads) * 128, 4)), rng.normal(0, 1, heads)
        arrays = (conv, rates or np.geomspace(0.002, 0.2, heads), dt_bias, rng.uniform(0.5, 1.5, 128))
        *arrays, gain = (np.array(each, np.float32) for each in arrays)
        self.weights = DeltaNetWeights(*arrays, Norm(gain, 1e-6))
        self.uploaded = upload_weights(device, self.weights)
        self.pool = upload(device, np.full(pool_shape(ENTRIES, heads, device.dtype), 0xFF, np.uint8))
        self.rounded = set()  # the requests that have been through products in fp16

    def request(self, tokens):
        qkvz = self.rng.standard_normal((tokens, 2 * (self.key_heads + self.heads) * 128))
        ab = self.rng.normal(0, 1.5, (tokens, 2 * self.heads))
        return Request(qkvz.astype(self.device.dtype), ab.astype(np.float32))

    def step(self, *pairs):
        """Each pair is a request and its span."""
        device, spans, work = self.device, [span for _, span in pairs], self.device.attention_work

        def rows_of(name):
            parts = [getattr(request, name)[span.start : span.stop] for request, span in pairs]
            return upload(
                device, np.concatenate([*parts, np.full((SPARE, parts[0].shape[1]), np.nan, parts[0].dtype)])
            )

        before, qkvz = device.read(self.pool), rows_of("qkvz")
        out = upload(device, np.full((len(qkvz), self.heads * 128), 7, device.dtype))
        device.delta_net(
            padded_batch(device, spans, work, 8), qkvz, rows_of("ab"), self.uploaded, self.pool, out
        )
        *outputs, padding = np.split(device.read(out), np.cumsum([span.stop - span.start for span in spans]))
        pool = device.read(self.pool)
        others = [
            entry for entry in range(ENTRIES) if all(entry not in (it.slot, it.snapshot) for it in spans)
        ]
        assert (padding == 7).all() and np.array_equal(pool[others], before[others])
        for (request, span), got in zip(pairs, outputs, strict=True):
            if span.stop - span.start > work.recurrent_tokens:
                self.rounded.add(id(request))
            request.outputs |= enumerate(got, span.start)
            if np.isnan(request.qkvz).all():
                assert np.isnan(got).all()
            else:
                self.check(request, span, got, pool.view(state_type(device.dtype))["matrix"][:, :, 0])

    def check(self, request, span, got, matrices):
        request.wanted = request.wanted or recurrence(request.qkvz, request.ab, self.weights, self.key_heads)
        normed, gate, states, magnified = request.wanted
        normed, gate, magnified = (each[span.start : span.stop] for each in (normed, gate, magnified))
        unit, kind = 2.0**-11 if id(request) in self.rounded else 2.0**-19, ml_dtypes.finfo(got.dtype)
        stored = float(kind.eps) / 2 * np.abs(normed * gate) + float(kind.smallest_subnormal)
        assert_close(got, normed * gate, stored + 8 * unit * magnified * (1 + np.abs(normed)) * np.abs(gate))
        for entry, position in ((span.slot, span.stop - len(span.drafts)), (span.snapshot, span.snapshot_at)):
            if entry >= 0:
                wanted = states[position].swapaxes(1, 2)
                assert_close(
                    matrices[entry], wanted, 4 * unit * np.abs(wanted).max((1, 2), keepdims=True) + 1e-12
                )


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, BF16, slow(FP16)])
def test_mixed_steps_with_snapshots_and_restores(kind):
    layer = Layer(kind)
    a, b, c = (layer.request(tokens) for tokens in (140, 70, 3))
    layer.step((c, Span(2, 0, 1, 1)), (a, Span(0, 0, 63, 0)), (b, Span(3, 0, 62, 0)))
    layer.step(
        (a, Span(0, 63, 129, 0, snapshot=6, snapshot_at=64)),  # its first and last chunks have one token
        (c, Span(2, 1, 2, 1)),
        (b, Span(3, 62, 68, 1, snapshot=7, snapshot_at=64)),
    )
    layer.step(
        (b, Span(1, 64, 65, 1, restore=7)),
        (a, Span(4, 64, 128, 0, restore=6, snapshot=5, snapshot_at=128)),
        (a, Span(0, 129, 130, 1)),
        (c, Span(3, 0, 3, 1)),  # in a slot that another request has left
    )
    layer.step((a, Span(2, 128, 140, 1, restore=5)), (b, Span(1, 65, 66, 1)))


@pytest.mark.parametrize("kind", ["cpu", *NATIVE, FP16, slow(BF16)])
def test_drafts_never_reach_a_state(kind):
    layer = Layer(kind, heads=1)
    request = layer.request(73)
    refused = replace(request, qkvz=np.concatenate([request.qkvz[:58], layer.request(15).qkvz]), outputs={})
    layer.step((request, Span(0, 0, 30, 0)))
    layer.step((request, Span(0, 30, 57, 0)))
    layer.step((refused, Span(0, 57, 65, 8, drafts=(0,) * 7)))
    layer.step((request, Span(0, 58, 73, 8, drafts=(0,) * 7, snapshot=1, snapshot_at=64)))
    layer.step((request, Span(0, 66, 68, 1)), (request, Span(2, 64, 65, 1, restore=1)))


@pytest.mark.parametrize("kind", ["cpu", NATIVE[0], BF16])
@pytest.mark.parametrize(("key_heads", "heads"), [(2, 6), slow(3, 3), slow(2, 8), slow(1, 5)])
def test_value_heads_take_their_own_key_head(kind, key_heads, heads):
    layer = Layer(kind, key_heads, heads)
    request = layer.request(36)
    layer.step((request, Span(1, 0, 35, 0)))
    layer.step((request, Span(1, 35, 36, 1)))


@pytest.mark.parametrize("kind", [slow("cpu"), NATIVE[0], FP16, slow(BF16)])
def test_a_request_of_nan_reaches_no_other(kind):
    """Its rows lie between theirs, a block takes it before them, and they inherit its slot and workspace."""
    layer = Layer(kind, heads=1, sms=1)
    long, short, bad = (layer.request(tokens) for tokens in (70, 10, 40))
    bad.qkvz[:] = bad.ab[:] = np.nan
    layer.step(
        (bad, Span(0, 0, 3, 0)),
        (long, Span(1, 0, 35, 0)),
        (bad, Span(2, 0, 40, 0)),
        (bad, Span(3, 0, 9, 0)),
        (short, Span(4, 0, 9, 0)),
        (short, Span(5, 0, 1, 0)),
        (short, Span(6, 0, 2, 0)),
    )
    layer.step((short, Span(0, 0, 2, 0)), (long, Span(1, 35, 70, 0)), (long, Span(2, 0, 33, 0)))


@pytest.mark.parametrize(("tokens", "blocks"), [(1, 16), (33, 8)])
def test_only_a_decode_has_blocks_for_every_slot(monkeypatch, tokens, blocks):
    """Beside chunks, there are as many as the card's four SMs hold."""
    layer, grids, launch = Layer(FP16), {}, Kernel.launch

    def watched(kernel, grid, *shared_bytes, **given):
        grids[kernel.entry] = grid
        launch(kernel, grid, *shared_bytes, **given)

    monkeypatch.setattr(Kernel, "launch", watched)
    request = layer.request(tokens)
    layer.step((request, Span(0, 0, tokens, 0)), *((request, Span(slot, 0, 1, 0)) for slot in range(1, 5)))
    assert np.prod(grids["delta_recurrent"]) == blocks


def test_states_may_lie_past_32_bits_of_offset():
    """The pool's first entries do not exist, so an offset that wrapped round would fault."""
    layer, far = Layer(FP16, heads=1), 1 << 17
    device, pool, request = layer.device, layer.pool, layer.request(67)
    assert far * pool[0].nbytes > 2**33
    huge = DeviceArray(pool.address - far * pool[0].nbytes, (far + ENTRIES, *pool.shape[1:]), pool.dtype)
    layer.rounded.add(id(request))
    for start, stop in ((0, 33), (33, 66), (66, 67)):
        batch = upload_batch(device, [Span(far, start, stop, 0)], device.attention_work, 2)
        inputs = (upload(device, each[start:stop]) for each in (request.qkvz, request.ab))
        out = device.empty((stop - start, 128), device.dtype)
        device.delta_net(batch, *inputs, layer.uploaded, huge, out)
        matrices = device.read(pool).view(state_type(device.dtype))["matrix"][:, :, 0]
        layer.check(request, Span(0, start, stop, 0), device.read(out), matrices)


def strong_decay(request):
    request.ab[::5, :2] = 3e4


def no_decay_and_repeated_tokens(request):
    request.qkvz[:] = request.qkvz[0]
    request.ab[:] = [-40, -40, 20, -2]


def large_values(request):
    """After the convolution they are past the range of fp16. Small ones come before them in a chunk."""
    request.qkvz[:40, 256:512] *= 0.05
    request.qkvz[40:50, :512] = np.sign(request.qkvz[40:50, :512]) * 6e4


def small_values(request):
    request.qkvz[:, 256:512] *= 1e-3
    request.qkvz[:9] = 0


@pytest.mark.parametrize("kind", [slow("cpu"), slow(NATIVE[0]), FP16, slow(BF16)])
@pytest.mark.parametrize("change", [strong_decay, no_decay_and_repeated_tokens, large_values, small_values])
def test_hard_inputs(kind, change):
    layer = Layer(kind, rates=[16, 0.01])
    change(request := layer.request(110))
    layer.step((request, Span(0, 0, 100, 0)))
    layer.step((request, Span(0, 100, 110, 0)))


@pytest.mark.exhaustive
def test_rounding_does_not_build_up_in_a_state_that_forgets_nothing():
    layer = Layer(FP16, heads=1, rates=[1e-5], rows=1024)
    layer.step((layer.request(1000), Span(0, 0, 1000, 0)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("period", "noise", "b"), [(1, 0.01, 20), (2, 0, 20), (1, 0, -5), (3, 0.1, 20)])
def test_a_long_repetition_that_is_never_forgotten_keeps_its_precision(period, noise, b):
    """Keys that are nearly equal make the chunk's system as badly conditioned as it can be."""
    layer = Layer(FP16, heads=1, rows=1024)
    request = layer.request(1000)
    request.qkvz[:] = request.qkvz[np.arange(1000) % period] + noise * request.qkvz
    request.ab[:] = [-40, b]
    layer.step((request, Span(0, 0, 1000, 0)))


@pytest.mark.parametrize("kind", [slow("cpu"), NATIVE[0], FP16, slow(BF16)])
def test_no_cut_of_a_sequence_changes_its_bits_under_batch_invariance(kind):
    layer = Layer(kind, heads=1, batch_invariant=True)
    whole = layer.request(45)
    cut = replace(whole, outputs={})
    layer.step((whole, Span(0, 0, 45, 0)), (cut, Span(1, 0, 1, 0)))
    for start, stop, drafts in ((1, 6, 3), (3, 38, 0), (38, 45, 0)):
        layer.step((cut, Span(1, start, stop, 0, drafts=(0,) * drafts)))
    assert all(np.array_equal(whole.outputs[at], cut.outputs[at]) for at in range(45))
    assert np.array_equal(*layer.device.read(layer.pool)[:2])


def test_a_decode_moves_each_state_once_in_one_launch_and_chunks_have_no_bank_conflicts():
    layer = Layer(FP16)
    request, counters = layer.request(41), layer.device.driver.counters
    layer.step((request, Span(0, 0, 40, 0)))
    for kernel in ("delta_prepare", "delta_scan"):
        counts = counters.by_kernel()[kernel]
        assert counts.wavefronts and not counts.bank_conflicts
    counters.reset()
    device, batch = (
        layer.device,
        upload_batch(layer.device, [Span(0, 40, 41, 1)], layer.device.attention_work, 1),
    )
    qkvz, ab = upload(device, request.qkvz[40:]), upload(device, request.ab[40:])
    device.delta_net(batch, qkvz, ab, layer.uploaded, layer.pool, out := device.empty((1, 256), np.float16))
    assert np.isfinite(device.read(out)).all()
    ((kernel, counts),) = counters.by_kernel().items()
    entry = layer.pool[0].nbytes
    assert kernel == "delta_recurrent" and 32 * counts.sectors_written == entry + out.nbytes
    assert entry < 32 * counts.sectors_read < 1.35 * entry  # the rest are weights, which stay in L2


def test_python_and_cuda_agree_on_layouts():
    claims = [
        f"sizeof(State) == {state_type(np.float16).itemsize} && CHUNK_TOKENS == {CHUNK_TOKENS}",
        f"sizeof(KeyRow) == {launcher.KEY_ROW_BYTES} && sizeof(ValueRow) == {launcher.VALUE_ROW_BYTES}",
        f"STAGES * sizeof(Stage) == {launcher.SCAN_SHARED_BYTES} && BLOCKS == {launcher.SCAN_BLOCKS}",
    ]
    text = launcher.SCAN.read().partition("KERNEL(")[0]
    text += "".join(f'static_assert({claim}, "{claim}");\n' for claim in claims) + "KERNEL(1) claims() {}"
    Compiler(90).compile(replace(launcher.SCAN, text=text))  # raises if one is false


def test_an_older_card_is_refused():
    with pytest.raises(DeviceError, match=r"gated delta net.* need sm_80.* --device cpu"):
        KernelDevice(
            EmulatedDriver(arch=75), np.float16, replace(CAPACITY, delta_key_heads=1, delta_value_heads=1)
        )
