"""A checkpoint's tensors. Each is claimed by the model, known to be harmless, or an error."""

from __future__ import annotations

import logging
import re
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
# How a tool would quantize activations and the KV cache. Ours stay in 16 bits, or have scales of their own.
UNUSED_SCALES = (
    *(".input_scale", ".input_global_scale", ".output_scale", ".activation_scale", "_proj_activation_scale"),
    *(".k_scale", ".v_scale", ".q_scale", ".kv_scale", ".prob_scale", ".k_proj.k_bias", ".v_proj.v_bias"),
    *(".k_zero_point", ".v_zero_point", ".q_zero_point", ".input_zero_point"),
)


class Inventory:
    def __init__(self, folder: Path, names: Names, *, drafts: bool = False) -> None:
        self.folder = folder
        self._names = names
        self.claimed: list[StoredTensor] = []
        harmless = (*BUFFERS, *UNUSED_SCALES)
        tensors = map_tensors(folder, drafts=drafts)
        self._unclaimed = {name: t for name, t in tensors.items() if not name.endswith(harmless)}
        bodies = (names.body, *(theirs for theirs, ours in names.respelled.items() if ours == names.body))
        if not any(name.startswith(bodies) for name in self._unclaimed):  # saved from the bare decoder
            self._unclaimed = {
                name if name.startswith(f"{names.head}.") else names.body + name: tensor
                for name, tensor in self._unclaimed.items()
            }
        for theirs, ours in names.respelled.items():
            for name in [
                name for name in self._unclaimed if theirs in name and not name.startswith(names.head)
            ]:
                self.add(name.replace(theirs, ours), self._unclaimed.pop(name))

    def __contains__(self, name: str) -> bool:
        return name in self._unclaimed

    def has(self, name: str, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> bool:
        return self.dtype_of(name) in dtypes and self._unclaimed[name].shape == shape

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

    def add(self, name: str, tensor: StoredTensor) -> None:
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
        self.refuse_under(names.body, f"{names.head}.")
        if rest := self._unclaimed:
            log.warning("ignoring %d tensors outside the decoder, such as %s", len(rest), min(rest))

    def refuse_under(self, *prefixes: str, but: tuple[str, ...] = ()) -> None:
        for name, tensor in sorted(self.under(*prefixes).items()):
            if not name.startswith(but):
                raise NybbleError(
                    f"{tensor.path}: {name}, of shape {list(tensor.shape)}, has no place in the model that "
                    "config.json describes"
                )
