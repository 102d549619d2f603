"""What a precision is chosen for, and what a choice writes.

Servers run q, k and v as one matmul, gate and up as another, and all of a layer's experts in one launch.
vLLM and SGLang give each such set a single scheme, so it is one unit here.
"""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from ....gpu.formats.int4 import GROUP_SIZES
from ....models.blocks.block import BlockConfig
from ....models.blocks.latent_attention import LatentAttentionConfig
from ....models.checkpoint.locations import MatrixLocation
from ....models.checkpoint.pack_quantized import packed_bytes
from ....models.checkpoint.scheme import Scheme
from ....models.checkpoint.writer import mixed_config
from ....models.config import ModelConfig
from ..precision import Precision, Precisions
from ..scales import input_roles

EXPERTS, EMBEDDING, HEAD = "experts", "embedding", "head"
EIGHT_BITS = Precision(8, None)


@dataclass(frozen=True, eq=False)
class Unit:
    kind: str  # its projection, such as "qkv", or one of the names above
    layer: int | None  # None for the embedding and the head
    roles: tuple[str, ...]
    modules: Mapping[str, tuple[int, int]]  # (outputs, inputs), by name
    choices: tuple[Precision, ...]  # the smallest first

    @property
    def name(self) -> str:
        return self.kind if self.layer is None else f"layers.{self.layer}.{self.kind}"

    def file_bytes(self, precision: Precision) -> int:
        return sum(packed_bytes(_scheme(precision), shape) for shape in self.modules.values())


Allocation = Mapping[Unit, Precision]
Costs = Mapping[Unit, Sequence[float]]  # the KL that each of a unit's choices adds, in nats


def list_units(config: ModelConfig, *, tied: bool, keep_embedding: bool = False) -> list[Unit]:
    """A tied embedding is the head as well."""
    units = []
    for index, layer in enumerate(config.layers):
        for block in layer:
            for kind, roles in unit_roles(block).items():
                owners = enumerate(block.experts) if kind == EXPERTS else [(None, block)]
                found = [MatrixLocation(config, index, own, role, n) for n, own in owners for role in roles]
                modules = {each.module: each.module_shape for each in found}
                units.append(Unit(kind, index, roles, modules, _choices([each.shape for each in found])))
    shape = config.vocab_size, config.hidden
    tables = [EMBEDDING] * (not keep_embedding) + [HEAD] * (not tied)
    return units + [
        Unit(kind, None, (), {getattr(config.names, kind): shape}, _choices([shape])) for kind in tables
    ]


def unit_roles(block: BlockConfig) -> dict[str, tuple[str, ...]]:
    """The roles in each of a block's units, by its kind."""
    found = {
        name: tuple(parts)
        for name, parts in block.projections.items()
        if not any(matrix.dense for matrix in parts.values())
    }
    if isinstance(block, LatentAttentionConfig):  # vLLM fuses the two that read the block's norm
        first = tuple(input_roles(block))
        found = {"qkv_a": first} | {name: roles for name, roles in found.items() if name not in first}
    return found | ({EXPERTS: tuple(block.experts[0].matrices)} if block.experts else {})


def layer_precisions(allocation: Allocation, layer: int) -> Precisions:
    return {role: each for unit, each in allocation.items() if unit.layer == layer for role in unit.roles}


def config_section(
    config: ModelConfig, allocation: Allocation, carried: Sequence[str] = ()
) -> dict[str, Any]:
    """The `quantization_config`. `carried` has the prefixes of tensors that are copied as they are."""
    schemes = {name: _scheme(each) for unit, each in allocation.items() for name in unit.modules}
    return mixed_config(config, schemes, carried)


def _scheme(precision: Precision) -> Scheme:
    kind: Any = f"int{precision.bits}"
    return Scheme(kind, "compressed-tensors", precision.group, symmetric=precision.symmetric)


def _choices(shapes: Sequence[tuple[int, int]]) -> tuple[Precision, ...]:
    def in_4_bits() -> Iterator[Precision]:
        for group in reversed(GROUP_SIZES):
            if not any(outputs % 8 or inputs % group for outputs, inputs in shapes):
                yield Precision(4, group)

    return (*in_4_bits(), EIGHT_BITS)
