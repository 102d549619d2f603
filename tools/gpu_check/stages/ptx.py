"""The `ptx` stage: does the card agree with the emulator, on which every other test of the kernels rests?"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product

import numpy as np

from .... import NybbleError
from ....gpu.cuda.memory import Memory
from ....gpu.driver import Driver
from ....gpu.emulator.driver import EmulatedDriver
from ..check import Check, Failed, Skipped, Target
from ..probes import PROBES, Half, Words
from ..shapes import HALF_TYPES

Open = Callable[[], tuple[Driver, Memory]]


def checks(target: Target) -> Iterator[Check]:
    device, emulator = cache(partial(_with_memory, target.driver)), cache(_open_emulator)
    for (name, probe), half in product(PROBES.items(), HALF_TYPES):
        exact = not probe.relative and not probe.absolute
        verdict = "the emulator's bits" if exact else "within rounding of the emulator"
        yield Check(f"{name}, {half.name}", partial(_compare, target, device, emulator, name, half, verdict))


def _compare(target: Target, device: Open, emulator: Open, name: str, half: Half, verdict: str) -> str:
    probe = PROBES[name]
    got = probe.run(*device(), half)
    _save(target, {f"{name}.{half.name}.in": probe.inputs(half), f"{name}.{half.name}.out": got})
    if finding := probe.disagreement(got, probe.run(*emulator(), half), half):
        raise Failed(finding)
    return verdict


def _with_memory(driver: Driver) -> tuple[Driver, Memory]:
    return driver, Memory(driver, result_bytes=0)


def _open_emulator() -> tuple[Driver, Memory]:
    try:
        return _with_memory(EmulatedDriver(reverse=True))
    except NybbleError as error:
        raise Skipped(f"the outputs are saved, but nothing can be compared with them. {error}") from None


def _save(target: Target, arrays: dict[str, Words]) -> None:
    """The file is written anew from all the pieces of this run, which may come from several workers."""
    pieces = target.scratch / "probes"
    pieces.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(pieces / f"{name}.npy", array)
    saved = {path.stem: np.load(path) for path in sorted(pieces.iterdir())}
    np.savez(target.out / f"ptx-{target.device}.npz", card=target.driver.card.name, **saved)
