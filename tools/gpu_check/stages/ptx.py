"""The `ptx` stage: the GPU against the emulator, on which every other test of the kernels relies."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cache, partial
from itertools import product

import numpy as np

from .... import NybbleError
from ....gpu.cuda.memory import Memory
from ....gpu.driver import Driver
from ....gpu.emulator.driver import EmulatedDriver
from ..check import Check, CheckFailed, CheckSkipped, Target
from ..probes import BUILDS, PROBES, WGMMA_PROBES, Half, Words
from ..shapes import half_types, older_archs

Open = Callable[[], tuple[Driver, Memory]]


def checks(target: Target) -> Iterator[Check]:
    device, emulator = cache(partial(_with_memory, target.driver)), cache(_open_emulator)
    card = target.driver.card
    builds = [(half, arch) for half, arch in BUILDS if arch in (None, *older_archs(card))]
    builds = [(half, arch) for half, arch in builds if half in half_types(card)]
    own_builds = [(half, arch) for half, arch in builds if arch is None and card.has_wgmma]
    for name, (half, arch) in (*product(PROBES, builds), *product(WGMMA_PROBES, own_builds)):
        title = f"{name}, {half.name}" + (f", as sm_{arch}" if arch else "")
        yield Check(title, _compare, target, device, emulator, name, half, arch)


def _compare(target: Target, device: Open, emulator: Open, name: str, half: Half, arch: int | None) -> str:
    probe = (PROBES | WGMMA_PROBES)[name]
    got, key = probe.run(*device(), half, arch), f"{name}.{f'sm_{arch}' if arch else half.name}"
    _save(target, {f"{key}.in": probe.inputs(half), f"{key}.out": got})
    if finding := probe.disagreement(got, probe.run(*emulator(), half, arch), half):
        raise CheckFailed(finding)
    return "within rounding of the emulator" if probe.relative or probe.absolute else "the emulator's bits"


def _with_memory(driver: Driver) -> tuple[Driver, Memory]:
    return driver, Memory(driver, result_bytes=0)


def _open_emulator() -> tuple[Driver, Memory]:
    try:
        return _with_memory(EmulatedDriver(reverse=True))
    except NybbleError as error:
        raise CheckSkipped(f"the outputs are saved, but nothing can be compared with them. {error}") from None


def _save(target: Target, arrays: dict[str, Words]) -> None:
    """Rewrites the file from all the arrays of this run, which may come from several workers."""
    pieces = target.scratch / "probes"
    pieces.mkdir(exist_ok=True)
    for name, array in arrays.items():
        np.save(pieces / f"{name}.npy", array)
    saved = {path.stem: np.load(path) for path in sorted(pieces.iterdir())}
    np.savez(target.out / f"ptx-{target.device}.npz", card=target.driver.card.name, **saved)
