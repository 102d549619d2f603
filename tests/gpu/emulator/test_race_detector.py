"""Random scripts of accesses and syncs, against a plain reading of "happens before" that forgets nothing."""

from collections import Counter
from typing import NamedTuple

import numpy as np
import pytest

from nybble.gpu.emulator.driver import EmulatorFault

READ, WRITE, ATOMIC, SYNC_WARP, SYNC_BLOCK = range(5)
THREADS = [0, 1, 2, 32, 33]
PLAYER = """
    __shared__ __align__(16) u8 bytes[32];
    u32 sum = 0;
    for (int i = 0; i < count; ++i) {
      const auto [kind, thread, detail, width] = script[i];
      volatile u8* at = bytes + detail;
      if (kind == 4) __syncthreads();
      if (kind == 3 && t / 32 == thread / 32 && u32(detail) >> t % 32 & 1) __syncwarp(detail);
      if (t != thread) continue;
      if (kind == 2) atomicAdd((int*)at, 1);
      if (kind == 1 && width == 1) *at = 1;
      if (kind == 1 && width == 4) *(volatile int*)at = 1;
      if (kind == 1 && width == 16) *(int4*)at = {};
      if (kind == 0 && width == 1) sum += *at;
      if (kind == 0 && width == 4) sum += *(volatile int*)at;
      if (kind == 0 && width == 16) { const int4 v = *(int4*)at; sum += v.x + v.y + v.z + v.w; }
    }
    out[t] = sum;"""


class Action(NamedTuple):
    kind: int
    thread: int
    detail: int  # an offset, or the mask of a __syncwarp
    width: int


def random_action(rng, masks):
    kind, thread = rng.choice(5, p=[0.3, 0.15, 0.15, 0.3, 0.1]), rng.choice(THREADS)
    width = 4 if kind == ATOMIC else rng.choice([1, 4, 16])
    return Action(kind, thread, rng.choice(masks) if kind == SYNC_WARP else rng.integers(20) & -width, width)


def has_race(script):
    accesses, known = [], {thread: set() for thread in THREADS}  # the accesses that precede each thread
    for kind, thread, detail, width in script:
        if kind in (SYNC_WARP, SYNC_BLOCK):
            met = [
                t for t in THREADS if kind == SYNC_BLOCK or (t // 32 == thread // 32 and detail >> t % 32 & 1)
            ]
            pooled = set().union(*(known[t] for t in met))
            known |= {t: set(pooled) for t in met}
            continue
        touched = set(range(detail, detail + width))
        for index, (other_kind, other_touched) in enumerate(accesses):
            if (
                index not in known[thread]
                and touched & other_touched
                and (kind != other_kind or kind == WRITE)
            ):
                return True
        known[thread].add(len(accesses))
        accesses.append((kind, touched))
    return False


@pytest.mark.parametrize("masks", [[-1], [-1, 3, 5, 6]], ids=["whole warps", "parts of warps"])
def test_the_detector_agrees(either_order, rng, masks):
    player = either_order.cuda("const int4* script, int count, u32* out", PLAYER)
    results = Counter()
    for _ in range(600):
        script = [random_action(rng, masks) for _ in range(rng.integers(2, 16))]
        arguments = np.array(script, np.int32), np.int32(len(script)), np.zeros(64, np.uint32)
        try:
            either_order.run(player, *arguments, threads=64)
            caught = False
        except EmulatorFault as fault:
            assert "shared-memory race" in str(fault)
            caught = True
        assert caught == has_race(script), script
        results[caught] += 1
    assert min(results[True], results[False]) > 150
