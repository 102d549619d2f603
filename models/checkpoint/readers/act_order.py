"""Act-order quantizers scatter each group over the inputs, and store the group of each.

We sort the inputs by group, and then either the weight carries that `order`, or the matrix before it gives
its outputs in that order.
"""

from __future__ import annotations

import numpy as np
from numpy.typing import NDArray

from .... import NybbleError
from ..inventory import Inventory
from ..scheme import Scheme
from ..stored_matrix import StoredMatrix
from ..stored_tensor import StoredTensor


def take_group_index(inventory: Inventory, module: str, inputs: int, how: Scheme) -> StoredTensor | None:
    name = f"{module}.g_idx" if how.packing == "gptq" else f"{module}.weight_g_idx"
    return inventory.take(name, ("I32", "I64"), (inputs,)) if how.act_order or name in inventory else None


def sorted_inputs(
    index: StoredTensor | None, stored: StoredMatrix, declared: bool
) -> NDArray[np.intp] | None:
    if index is None:
        return None
    groups, in_turn = index.array(), np.arange(stored.inputs) // stored.group
    if not declared:
        if np.array_equal(groups, in_turn) or (groups == -1).all():  # -1 is compressed-tensors' "unused"
            return None
        raise NybbleError(
            f"{index.path}: {index.name} scatters its groups, but the config declares no act-order: "
            "set desc_act to true and static_groups to false, or actorder to group"
        )
    order = np.argsort(groups, kind="stable")
    if not np.array_equal(groups[order], in_turn):
        raise NybbleError(
            f"{index.path}: {index.name} does not put {stored.group} inputs in each of "
            f"{in_turn[-1] + 1} groups"
        )
    return order
