"""Experts that are stored a projection to a tensor, [experts][outputs][inputs], as transformers 5 saves them.

In FP8 a stack's scales are STACK_scale_inv. In MXFP4 it is STACK_blocks, with a group's 16 bytes as a last
axis, and STACK_scales. As compressed-tensors' integers it is STACK_packed and STACK_scale. Each expert's
matrix becomes a module of its own, whose tensors are views.

All of gate's outputs come before up's, except in gpt-oss's *interleaved* stacks, where they alternate. Those
have a STACK_bias, and unless they are in MXFP4 they are [experts][inputs][outputs].
"""

from __future__ import annotations

from collections.abc import Sequence

from .... import NybbleError
from ..inventory import FLOATS, WORDS, Inventory
from ..quantization import Quantization
from ..scheme import FP4_GROUPS
from .floats import E8M0

Modules = Sequence[Sequence[str]]  # [expert][part]


def is_stacked(inventory: Inventory, name: str) -> bool:
    return any(name + suffix in inventory for suffix in ("", "_blocks", "_packed"))


def unstack(
    inventory: Inventory,
    name: str,
    modules: Modules,
    shape: tuple[int, int],
    how: Quantization | None,
    *,
    interleaved: bool,
) -> None:
    """`shape` is that of each part."""
    (outputs, inputs), experts, parts = shape, len(modules), len(modules[0])

    def split(stack: str, suffix: str, dtypes: tuple[str, ...], rows: int, *row_shape: int) -> None:
        if interleaved and suffix == "weight":
            tensor = inventory.take(stack, dtypes, (experts, *row_shape, parts * rows)).transposed()
        else:
            tensor = inventory.take(stack, dtypes, (experts, parts * rows, *row_shape))
        inventory.claimed.pop()  # its matrices are claimed one by one
        if len(row_shape) > 1:
            tensor = tensor.with_flat_rows()
        every = range(parts * rows)
        for expert, own in enumerate(modules):
            for part, module in enumerate(own):
                taken = every[part::parts] if interleaved else every[part * rows :][:rows]
                inventory.add(f"{module}.{suffix}", tensor.rows_at(expert, taken))

    if interleaved:
        split(f"{name}_bias", "bias", FLOATS, outputs)
    fp8 = [scheme for scheme in how.rules.schemes if scheme.packing == "fp8"] if how else []
    if how and f"{name}_packed" in inventory:
        scheme = how.scheme_of(modules[0][0]) or how.usual
        split(f"{name}_packed", "weight_packed", WORDS, outputs, -(-inputs * scheme.bits // 32))
        split(f"{name}_scale", "weight_scale", FLOATS, outputs, -(-inputs // (scheme.group or inputs)))
    elif name not in inventory:
        groups = inputs // FP4_GROUPS["mxfp4"]
        split(f"{name}_blocks", "weight_packed", ("U8",), outputs, groups, FP4_GROUPS["mxfp4"] // 2)
        split(f"{name}_scales", "weight_scale", E8M0, outputs, groups)
    elif fp8 and not interleaved and inventory.dtype_of(name) == "F8_E4M3":
        rows, columns = fp8[0].rows or outputs, fp8[0].group or inputs
        if parts > 1 and outputs % rows:
            raise NybbleError(
                f"{inventory.folder}: {name} has {outputs} outputs in each half, expected a multiple of its "
                f"blocks' {rows}: use a checkpoint that stores the experts one by one"
            )
        split(name, "weight", ("F8_E4M3",), outputs, inputs)
        blocks = -(-outputs // rows), -(-inputs // columns)
        split(f"{name}_scale_inv", "weight_scale_inv", (*FLOATS, *E8M0), *blocks)
    else:
        split(name, "weight", FLOATS, outputs, inputs)
