"""LoRA's segmented kernels, against float64."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.cuda import nvrtc
from nybble.gpu.cuda.compiler import Compiler, Source
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.device import Epilogue, KernelNeeds, Norm, upload
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.dense import DENSE, DenseWeight
from nybble.gpu.lora import BASE, LoraCapacity
from nybble.gpu.selfcheck.kernels import ModelUses, check_kernels, cuda_cases, vector_cases
from nybble.gpu.selfcheck.lora import (
    LoraUse,
    in_device_order,
    lora_error_ratio,
    random_lora,
    upload_lora,
    upload_segments,
)
from nybble.gpu.selfcheck.matmul import upload_input
from nybble.tools.dev.audit_lora import LoraAuditor
from support.devices import CAPACITY, EMULATED, NATIVE, assert_close, open_device, rounding

RANKS = np.array([[16, 16, 16, 16], [128, 0, 40, 7], [0, 64, 1, 128], [0, 0, 0, 0]])
ROOM = LoraCapacity(len(RANKS), 128)
MIXED = [0, BASE, 1, 2, 2, 0, 3, BASE, 1, 0, 0]
LONG = [2, BASE, *[1] * 41, *[BASE] * 33, *[0] * 9]
PADDING = 2  # rows of a step that are in no segment
USES = [
    LoraUse(328, (96, 32, 32), Epilogue.ACTIVATION, normed=True),
    LoraUse(1416, (300,), Epilogue.PARTIAL),
    LoraUse(8, (72,), Epilogue.RESIDUAL),
    LoraUse(200, (152, 152), Epilogue.SWIGLU),
    LoraUse(64, (21, 21), Epilogue.GEGLU, normed=True),
    LoraUse(64, (8, 8), Epilogue.CLAMPED_SWIGLU),
    LoraUse(72, (1, 1, 66, 5), Epilogue.FLOAT),
    LoraUse(72, (3, 38, 5), Epilogue.ACTIVATION),
]
BOTH = ["float16-forward", "bfloat16-reverse"]
KINDS = [pytest.param(kind, marks=() if kind in BOTH else pytest.mark.exhaustive) for kind in EMULATED]


class Step:
    def __init__(self, device, use, slot_of, ranks=RANKS):
        rng, rows, outputs = np.random.default_rng(0), len(slot_of) + PADDING, sum(use.widths)
        self.device, self.use, self.slot_of = device, use, np.array(slot_of)
        self.lora = random_lora(rng, device.kv_dtype, use, ranks[:, : len(use.widths)])
        self.x = rng.standard_normal((rows, use.inputs)).astype(np.float32 if use.normed else device.dtype)
        self.norm = Norm(rng.uniform(0.5, 1.5, use.inputs).astype(np.float32), 0.25) if use.normed else None
        self.sums = 2 * rng.standard_normal((rows, outputs + outputs % 2), np.float32)
        kind = device.dtype if use.epilogue.gives_activations else np.float32
        self.before = self.sums[:, :: 1 + use.epilogue.gated][::-1].astype(kind)
        self.in_place = use.epilogue in (Epilogue.FLOAT, Epilogue.PARTIAL)

    def run(self, rows=slice(None)):
        device, epilogue = self.device, self.use.epilogue
        with device.scratch():
            sums = upload(device, in_device_order(device, self.sums[rows], epilogue))
            out = sums if self.in_place else upload(device, self.before[rows])
            x, lora = upload_input(device, self.x[rows], self.norm), upload_lora(device, self.lora)
            device.add_lora(
                x, lora, upload_segments(device, self.slot_of[rows], len(out)), sums, out, epilogue
            )
            return device.read(out)

    def check(self):
        """The bound is one rounding of each normed x and of each A x, as noise, and one of the result."""
        use, lora, got, live = self.use, self.lora, self.run(), len(self.slot_of)
        x, sums = self.x[:live].astype(np.float64), self.sums[:live, : sum(use.widths)].astype(np.float64)
        if self.norm:
            x *= self.norm.gain / np.sqrt(np.mean(x**2, axis=1, keepdims=True) + self.norm.epsilon)
        noise = np.zeros_like(sums)
        for row, slot in enumerate(self.slot_of):
            for part, (rank, scale) in enumerate(lora.factors[slot] if slot != BASE else ()):
                first, width = sum(use.widths[:part]), use.widths[part]
                a = lora.a[slot, part, :rank, : use.inputs].astype(np.float64)
                b = scale * lora.b[slot, :rank, lora.columns[part] :][:, :width].astype(np.float64)
                sums[row, first : first + width] += a @ x[row] @ b
                squares = (a @ x[row]) ** 2 + use.normed * (a**2 @ x[row] ** 2)
                noise[row, first : first + width] = 3 * rounding(self.device) * np.sqrt(squares @ b**2)
        noise += 2e-6 * (1 + np.abs(sums).max(axis=1, keepdims=True))
        wanted = finished(use.epilogue, sums, self.before[:live])
        if use.epilogue.gated:
            (gate, up), (gate_noise, up_noise) = np.hsplit(np.abs(sums), 2), np.hsplit(noise, 2)
            noise = 1.13 * gate_noise * (up + 1) + gate * up_noise
        noise += use.epilogue.gives_activations * rounding(self.device) * np.abs(wanted)
        assert_close(got[:live, : wanted.shape[1]], wanted, noise)
        assert np.array_equal(got[live:], (self.sums if self.in_place else self.before)[live:])
        return got


def finished(epilogue, sums, before):
    if not epilogue.gated:
        return sums + before if epilogue is Epilogue.RESIDUAL else sums
    gate, up = np.hsplit(sums, 2)
    if epilogue is Epilogue.GEGLU:
        return gate / 2 * (1 + np.tanh(np.sqrt(2 / np.pi) * (gate + 0.044715 * gate**3))) * up
    if epilogue is Epilogue.CLAMPED_SWIGLU:
        return np.minimum(gate, 7) / (1 + np.exp(-1.702 * np.minimum(gate, 7))) * (np.clip(up, -7, 7) + 1)
    return gate / (1 + np.exp(-gate)) * up


@pytest.mark.parametrize("kind", KINDS)
def test_each_row_takes_its_own_adapter_and_every_epilogue(kind):
    device = open_device(kind, lora=ROOM, sms=64 if "forward" in kind else 1)
    for use in USES:
        Step(device, use, MIXED).check()
    Step(device, USES[3], LONG).check()


def test_the_schedule_changes_no_bit():
    use = LoraUse(4232, (40,), Epilogue.PARTIAL)  # 32 splits of rank 16, and 14 of rank 128
    devices = (open_device(f"float16-{order}", lora=ROOM, sms=132) for order in ("forward", "reverse"))
    forward, reverse = (Step(device, use, [0, 1, BASE, 0]).check() for device in devices)
    assert np.array_equal(forward, reverse)


@pytest.mark.exhaustive
@pytest.mark.parametrize("arch", [70, 75])
def test_so_do_the_older_cards(arch):
    if arch not in nvrtc.architectures():
        pytest.skip("CUDA 13 has no sm_70")
    device = KernelDevice(EmulatedDriver(arch=arch, sms=8), np.float16, replace(CAPACITY, lora=ROOM))
    for use in (USES[0], USES[3]):
        Step(device, use, MIXED).check()


@pytest.mark.parametrize(("size", "scale"), [(6e4, 1), (6e4, 1e-12), (1e-3, 1e-9), (0, 1)])
def test_float16_holds_a_shrunk_input_of_any_size(size, scale):
    step = Step(open_device("float16-forward", lora=ROOM), LoraUse(512, (32,), Epilogue.PARTIAL), [0, 1])
    step.x[:], step.sums[:] = size * np.sign(step.lora.a[0, 0, 0]), 0
    step.lora.factors["scale"] = scale
    a, b = step.lora.a[0, 0, :16].astype(np.float64), step.lora.b[0, :16, :32].astype(np.float64)
    shrunk = scale * a @ step.x[0].astype(np.float64)
    assert_close(step.run()[0], shrunk @ b, 2**-11 * np.abs(shrunk) @ np.abs(b) + 1e-37)


def test_a_row_that_is_not_finite_spoils_no_other():
    step = Step(open_device("float16-forward", lora=ROOM), USES[3], MIXED)
    clean = step.run()
    step.x[0, 5] = np.inf
    got = step.run()
    assert not np.isfinite(got[0]).any() and np.array_equal(got[1:], clean[1:])


@pytest.mark.parametrize("use", [USES[0], USES[1]], ids=["normed", "split"])
def test_batch_invariance_gives_a_row_the_bits_that_it_has_alone(use):
    step = Step(open_device("float16-forward", lora=ROOM, sms=32, batch_invariant=True), use, LONG)
    together = step.check()
    for row in (0, 40, len(LONG) - 1):
        assert np.array_equal(step.run(slice(row, row + 1)), together[row : row + 1])


@pytest.mark.parametrize("epilogue", [Epilogue.ACTIVATION, Epilogue.SWIGLU, Epilogue.RESIDUAL])
def test_the_bases_rows_get_the_bits_of_the_matmuls_own_epilogue(epilogue):
    device, rng = open_device("float16-forward", lora=ROOM), np.random.default_rng(1)
    step = Step(device, LoraUse(64, (24, 24), epilogue), [BASE, 0, BASE])
    parts = [DenseWeight("w", rng.normal(0, 0.2, (24, 64)).astype(np.float16)) for _ in range(2)]
    matrix, x = device.load_matrix(parts, gated=epilogue.gated), upload(device, step.x)
    sums, plain, out = (upload(device, each) for each in (step.sums, step.before, step.before))
    device.matmul(x, matrix, plain, epilogue)
    device.matmul(x, matrix, sums, Epilogue.FLOAT)
    segments = upload_segments(device, step.slot_of, len(x))
    device.add_lora(x, upload_lora(device, step.lora), segments, sums, out, epilogue)
    assert (device.read(out) == device.read(plain)).all(axis=1)[:3].tolist() == [True, False, True]


def planted(monkeypatch, file, right, wrong):
    compile = Compiler.compile
    assert right in Source(f"lora/{file}.cu").read()

    def faulty(self, source):
        return compile(
            self, replace(source, text=source.read().replace(right, wrong)) if file in source.file else source
        )

    monkeypatch.setattr(Compiler, "compile", faulty)


def audited(tokens):
    """The last slot is not in use, and the second has eight times the first one's rank in one part."""
    auditor, use = (
        LoraAuditor(EmulatedDriver(arch=90, sms=16), 128),
        LoraUse(512, (128, 128), Epilogue.SWIGLU),
    )
    return auditor.row("", use, tokens, np.array([[16, 16], [128, 0], [8, 40], [128, 128]]))


@pytest.mark.parametrize(("tokens", "reads"), [(1, 1), (16, 1), (96, 1), (99, 2)])
def test_an_adapter_is_read_once_for_each_segment_and_only_to_its_own_ranks(tokens, reads):
    row = audited(tokens)
    assert (row.a_reads, row.b_reads, row.misses()) == (reads, reads, [])


@pytest.mark.exhaustive
def test_a_reading_past_an_adapters_rank_is_found(monkeypatch):
    planted(monkeypatch, "lora_expand", "if (chunk < chunks[s])", "if (chunk < max(chunks[0], chunks[1]))")
    assert audited(3).misses() == ["reading once"]


@pytest.mark.parametrize("kind", [NATIVE[0], f"{NATIVE[0]}-half", *BOTH])
def test_the_self_check_passes_them(kind):
    assert lora_error_ratio(open_device(kind, lora=ROOM), 43) <= 1


def test_a_server_does_not_start_on_a_kernel_that_drops_the_last_split(monkeypatch):
    planted(monkeypatch, "lora_expand", "? splits - 8 * way", "? max(splits - 1, 1) - 8 * way")
    refused(open_device("float16-forward", lora=ROOM, sms=32), cuda_cases, False)


def test_nor_on_a_cpu_kernel_that_gives_every_row_the_first_adapter():
    device = open_device(NATIVE[0], lora=ROOM)
    right = device.add_lora

    def faulty(x, lora, segments, *rest):
        segments.table["slot"] = np.minimum(segments.table["slot"], 0)
        right(x, lora, segments, *rest)

    device.add_lora = faulty
    refused(device, vector_cases)


def refused(device, cases, *more):
    table = DenseWeight("embedding", np.ones((16, CAPACITY.hidden), np.float16))
    needs = KernelNeeds(device.dtype, device.capacity, [DENSE], [16])
    model = ModelUses(needs, [], device.load_matrix([table]), table, [])
    with pytest.raises(DeviceError, match=r"add_lora differs .* will not start"):
        check_kernels(device, lambda: cases(device, model, *more))
