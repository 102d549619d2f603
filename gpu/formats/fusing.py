"""The parts of one matmul need one format. Where they differ, a wider one often holds them all exactly."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from .base import Weight, WeightFormat
from .fp4 import Fp4Format
from .fp8 import Fp8Format
from .int4 import Int4Format, Int4Weight
from .int8 import Int8Format, Int8Weight
from .nibbles import unpack_awq
from .scaled import ScaledFormat, ScaledWeight


def in_one_format(parts: Sequence[Weight]) -> Sequence[Weight]:
    """In their smallest group, and in 8 bits if integers of 4 and 8 meet.

    Any other mix is returned as it is. See `run_apart`.
    """
    formats = {part.format for part in parts}
    kinds = {Int8Format if isinstance(format, Int8Format) else type(format) for format in formats}
    group = min(format.group_size or 0 for format in formats)
    if len(formats) > 1:
        if kinds == {Int4Format, Int8Format}:
            return [_widened(part, Int8Format(group), group) for part in parts]
        for kind in (Int4Format, Int8Format, Fp8Format, Fp4Format):
            if kinds == {kind}:
                return [_widened(part, kind(group), group) for part in parts]
    return parts


def run_apart(parts: Sequence[Weight]) -> bool:
    """Whether each needs a matmul of its own, to stay packed. A device dequantizes any other mix."""
    formats = {part.format for part in parts}
    return len(formats) > 1 and any(isinstance(format, ScaledFormat) for format in formats)


def _widened(part: Weight, format: WeightFormat, group: int) -> Weight:
    if part.format == format:
        return part
    if not any(part.data.strides):  # a blank stays one, and takes no memory
        return replace(format.blank(part.name, part.outputs, part.inputs), bias=part.bias, order=part.order)
    if isinstance(part, Int4Weight):
        copies = part.group // group
        part = replace(part, zeros=part.zeros.repeat(copies, 0), scales=part.scales.repeat(copies, 0))
        if part.format == format:
            return part
        codes, zeros = (unpack_awq(words).T.view(np.int8) for words in (part.codes, part.zeros))
        return Int8Weight(part.name, codes, part.scales.T, group, zeros, bias=part.bias, order=part.order)
    assert isinstance(part, ScaledWeight)
    regrouped = replace(part, scales=part.regrouped(part.scales, group), group=group)
    if isinstance(part, Int8Weight) and isinstance(regrouped, Int8Weight):
        return replace(regrouped, zeros=part.regrouped(part.zeros, group))
    return regrouped
