"""A checkpoint's tensors. Each is claimed by the model, known to be harmless, or an error."""

from __future__ import annotations

import logging
import re
from collections.abc import Sequence
from pathlib import Path

from ... import NybbleError
from ..families.family import Names
from .stored_tensor import StoredTensor
from .tensor_files import map_tensors

log = logging.getLogger(__name__)

FLOATS = ("F16", "BF16", "F32")
WORDS = ("I32", "U32")
# Buffers that old versions of transformers and some trainers save. All of them follow from the config.
BUFFERS = (".inv_freq", ".cos_cached", ".sin_cached", ".masked_bias", "._extra_state")


class Inventory:
    def __init__(self, folder: Path, names: Names) -> None:
        self.folder = folder
        self._names = names
        self.claimed: list[StoredTensor] = []
        self._unclaimed = {name: t for name, t in map_tensors(folder).items() if not name.endswith(BUFFERS)}
        if not any(name.startswith(names.body) for name in self._unclaimed):  # saved from the bare decoder
            self._unclaimed = {
                name if name.startswith(f"{names.head}.") else names.body + name: tensor
                for name, tensor in self._unclaimed.items()
            }
        for theirs, ours in names.respelled.items():
            for name in [name for name in self._unclaimed if theirs in name]:
                self._add(name.replace(theirs, ours), self._unclaimed.pop(name))

    def __contains__(self, name: str) -> bool:
        return name in self._unclaimed

    def dtype_of(self, name: str) -> str | None:
        return self._unclaimed[name].dtype if name in self else None

    def under(self, *prefixes: str) -> dict[str, StoredTensor]:
        return {name: tensor for name, tensor in self._unclaimed.items() if name.startswith(prefixes)}

    def take(
        self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...], *others: tuple[int, ...]
    ) -> StoredTensor:
        """Claim a tensor. It must have one of the `dtypes`, and `shape` or one of the `others`."""
        tensor = self._unclaimed.pop(name, None)
        if tensor is None:
            raise NybbleError(f"{self.folder}: {name} is missing, expected with shape {list(shape)}")
        if tensor.dtype not in dtypes:
            raise NybbleError(f"{tensor.path}: {name} is {tensor.dtype}, expected {' or '.join(dtypes)}")
        if tensor.shape not in (shape, *others):
            raise NybbleError(
                f"{tensor.path}: {name} has shape {list(tensor.shape)}, the config needs {list(shape)}"
            )
        self.claimed.append(tensor)
        return tensor

    def unstack(self, name: str, modules: Sequence[Sequence[str]], shape: tuple[int, int]) -> None:
        """Replace a stack by the weights of `modules`, [expert][part], each a view of `shape`."""
        (outputs, inputs), parts = shape, len(modules[0])
        stack = self.take(name, FLOATS, (len(modules), parts * outputs, inputs))
        self.claimed.pop()  # its matrices are claimed one by one
        for expert, own in enumerate(modules):
            for part, module in enumerate(own):
                self._add(f"{module}.weight", stack.matrix_at(expert, part * outputs, outputs))

    def _add(self, name: str, tensor: StoredTensor) -> None:
        if (first := self._unclaimed.setdefault(name, tensor)) is not tensor:
            raise NybbleError(f"{self.folder}: {first.name} and {tensor.name} are one weight, stored twice")

    def refuse_the_rest(self, layers: int) -> None:
        """A tensor left in the decoder is maths that we would leave out. One outside is another head."""
        names = self._names
        pattern = re.compile(rf"{re.escape(names.layer)}\.(\d+)\.")
        stored = max((int(found[1]) + 1 for found in map(pattern.match, self._unclaimed) if found), default=0)
        if stored > layers:
            raise NybbleError(
                f"{self.folder}: the weights have {stored} layers, up to {names.layer}.{stored - 1}, "
                f"but config.json has {layers}"
            )
        for name, tensor in sorted(self._unclaimed.items()):
            if name.startswith((names.body, f"{names.head}.")):
                raise NybbleError(
                    f"{tensor.path}: {name}, of shape {list(tensor.shape)}, has no place in the model that "
                    "config.json describes"
                )
        if rest := self._unclaimed:
            log.warning("ignoring %d tensors outside the decoder, such as %s", len(rest), min(rest))
