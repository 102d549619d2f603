"""The inputs for each kernel of probes*.cu, and how closely two devices must agree on its outputs."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ...gpu.cuda.compiler import Compiler, Source
from ...gpu.cuda.kernel import BFLOAT16
from ...gpu.cuda.memory import Memory
from ...gpu.driver import Driver

TRIALS = 16
WORDS = (TRIALS, 32, 12)
HALVES = (TRIALS, 32, 24)
WGMMA_TRIALS = 2

Words = NDArray[np.uint32]
Half = np.dtype[Any]  # what `half` means in a build
FLOAT16 = np.dtype(np.float16)
BUILDS = ((FLOAT16, None), (BFLOAT16, None), (FLOAT16, 75), (FLOAT16, 70))  # None is the GPU's own arch


@dataclass(frozen=True, slots=True)
class Probe:
    kernel: str
    draw: Callable[[np.random.Generator, Half], NDArray[Any]]
    output: str = "uint32"  # a NumPy type, or "half"
    relative: float = 0.0  # with `absolute` also 0, the bits must be equal, but any NaN is as good as another
    absolute: float = 0.0
    file: str = "probes.cu"
    results: tuple[int, int, int] = (TRIALS, 32, 4)  # blocks, threads, and words from each

    def inputs(self, half: Half) -> Words:
        return self.draw(np.random.default_rng(0), half).view(np.uint32)

    def run(self, driver: Driver, memory: Memory, half: Half, arch: int | None = None) -> Words:
        """With `arch`, runs the wrappers of that older architecture."""
        card = driver.card.standing_in_for(arch or driver.card.arch)
        text = Path(__file__).with_name(self.file).read_text("utf-8")
        source = Source(self.file, (("BF16", int(half == BFLOAT16)),), text)
        function = driver.load(Compiler(card.arch, card.real_arch).compile(source), f"probe_{self.kernel}")
        inputs, (blocks, threads, _) = self.inputs(half), self.results
        given, out = memory.empty(inputs.shape, np.uint32), memory.zeros(self.results, np.uint32)
        memory.write(given, inputs)
        function.launch((blocks, 1, 1), threads, 0, [np.uint64(given.address), np.uint64(out.address)])
        return memory.read(out)

    def disagreement(self, got: Words, wanted: Words, half: Half) -> str | None:
        kind = half if self.output == "half" else np.dtype(self.output)
        with np.errstate(invalid="ignore"):
            ours, theirs = (words.view(kind).astype(np.float64) for words in (got, wanted))
        agree = np.isclose(ours, theirs, self.relative, self.absolute, equal_nan=True)
        wrong = np.argwhere(~agree | ((ours == 0) & (theirs == 0) & (np.signbit(ours) != np.signbit(theirs))))
        if not len(wrong):
            return None
        trial, lane, index = first = tuple(wrong[0])
        return (
            f"{len(wrong)} of {agree.size} values differ: value {index} of lane {lane} in trial {trial} "
            f"is {ours[first]:.10g}, expected {theirs[first]:.10g}"
        )


def _random_bits(rng: np.random.Generator, half: Half) -> Words:
    return rng.integers(1 << 32, size=WORDS, dtype=np.uint32)


def _edges(kind: Half) -> list[float]:
    """Zero, the smallest subnormal and normal, the largest value, and so on, of either sign."""
    word = np.dtype(f"u{kind.itemsize}")
    infinity = int(np.array(np.inf, kind).view(word))
    sizes = (*np.array([0, 1, infinity & -infinity, infinity - 1], word).view(kind), 1, np.inf, np.nan)
    return [sign * float(size) for size in sizes for sign in (1, -1)]


def _to_round(rng: np.random.Generator, half: Half) -> NDArray[np.float32]:
    """From below fp16's subnormals to above its range. Half have so few bits that many are ties."""
    values = np.ldexp(rng.standard_normal(WORDS, np.float32), rng.integers(-28, 20, WORDS))
    values[::2].view(np.uint32)[...] &= 0xFFFF8000 if half == BFLOAT16 else 0xFFFFF000
    values[0] = rng.choice(_edges(half) + _edges(np.dtype(np.float32)), WORDS[1:])
    return values.astype(np.float32)


def _halves(rng: np.random.Generator, half: Half) -> NDArray[Any]:
    """Random bits, then values near enough in size for a sum to round, then the edges of the type."""
    values = _random_bits(rng, half).view(half)
    values[TRIALS // 2 :] = rng.standard_normal(HALVES, np.float32)[TRIALS // 2 :]
    values[0] = rng.choice(_edges(half), HALVES[1:])
    return values


def _exponents(rng: np.random.Generator, half: Half) -> NDArray[np.float32]:
    values = rng.uniform(-20, 1, WORDS)  # where a softmax has its weight
    values[::2] = rng.uniform(-120, 120, WORDS)[::2]
    values[0] = rng.choice([-np.inf, -1000, -130, 0, 1, 200, np.inf, np.nan], WORDS[1:])
    return values.astype(np.float32)


def _real_fragments(rng: np.random.Generator, half: Half) -> Words:
    return _fragments(rng.uniform(-1, 1, HALVES), half)


def _integer_fragments(rng: np.random.Generator, half: Half) -> Words:
    """Sums that are exact in fp32 in any order, and in no narrower type."""
    return _fragments(rng.integers(-255, 256, HALVES), half)


def _fragments(values: NDArray[Any], half: Half) -> Words:
    floats = values.astype(np.float32)
    return np.dstack([floats[..., :16].astype(half).view(np.uint32), floats[..., 16:20].view(np.uint32)])


def _integer_matrices(rng: np.random.Generator, half: Half) -> NDArray[Any]:
    """A and then B, whose sums are exact in the same way."""
    return rng.integers(-255, 256, (WGMMA_TRIALS, 64 + 128, 64)).astype(np.float32).astype(half)


PROBES = {
    "pack": Probe("pack", _to_round, "half"),
    "unpack": Probe("unpack", _halves, "float32"),
    "unpack_fp16": Probe("unpack_fp16", lambda rng, _: _halves(rng, FLOAT16), "float32"),
    "fma2": Probe("fma2", _halves, "half"),
    "mask_or": Probe("mask_or", _random_bits),
    "select_bits": Probe("select_bits", _random_bits),
    "twice": Probe("twice", _random_bits),
    "fast_exp2": Probe("fast_exp2", _exponents, "float32", relative=2**-21),  # 2 ulp for each side
    "mma_exact": Probe("mma", _integer_fragments, "float32"),
    # Tensor cores truncate each of the 17 terms, none above 1, to the precision of the largest.
    "mma": Probe("mma", _real_fragments, "float32", relative=2**-21, absolute=17 * 2**-22),
    "mma_int8": Probe("mma_int8", _random_bits),
    "shared_address": Probe("shared_address", _random_bits),
    "load_matrices": Probe("load_matrices", _random_bits),
    "load_matrices_transposed": Probe("load_matrices_transposed", _random_bits),
    "opaque": Probe("opaque", _random_bits),
    "copy_async": Probe("copy_async", _random_bits),
    "copy_async_or_zero": Probe("copy_async_or_zero", _random_bits),
    "load_coherent": Probe("load_coherent", _random_bits),
}
WGMMA_PROBES = {  # for a card that `has_wgmma`
    name: Probe(name, _integer_matrices, "float32", file="probes_wgmma.cu", results=(WGMMA_TRIALS, 128, 64))
    for name in (
        *(f"wgmma_{columns}" for columns in (32, 64, 128)),
        "wgmma_64_interleaved",
        "wgmma_128_interleaved",
        "wgmma_64_transposed",
        "wgmma_128_transposed_interleaved",
    )
}
