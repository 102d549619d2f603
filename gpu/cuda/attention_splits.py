"""What attention's launchers share: how finely they may split contexts on a card."""

from __future__ import annotations

from dataclasses import replace

from ..batch import ShapeWork
from ..driver import Card

PARTIAL_TAIL = 8  # the floats after a head's partial output: PARTIAL in splits.cuh


def shape_works(
    card: Card, whole: ShapeWork, invariant: bool, decode: tuple[int, int], prefill: tuple[int, int]
) -> list[ShapeWork]:
    """First as many blocks as the SMs hold at once, and then one to an SM, which leaves less to merge.

    `whole` splits nothing. Each kernel gives the blocks that an SM holds, and the blocks of an item.
    """
    if invariant:
        return [whole]
    decodes, prefills = (
        [max(2, blocks * card.sms // of_item) for blocks in (of_sm, 1)]
        for of_sm, of_item in (decode, prefill)
    )
    whole = replace(whole, widest_wave=max(*decodes, *prefills))
    return [replace(whole, wave=wave, prefill_wave=other) for wave in decodes for other in prefills]
