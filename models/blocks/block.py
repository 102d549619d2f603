"""A block in its three forms: its config, its weights on the host, and loaded on a device.

The config is the one statement of a block's shape. Reading a checkpoint, sharding, quantizing and planning
memory all follow from it.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from numpy.typing import DTypeLike, NDArray

from ... import NybbleError
from ...gpu.device import Array, Device, Epilogue, Matrix, Norm, upload
from ...gpu.formats.base import Cut, Floats, Weight
from ...gpu.formats.fusing import run_apart
from ...gpu.norm import Sandwich
from .linear import ColumnParallel, Joined, Partial, RowParallel
from .state import StateAllocator
from .step import Buffer, Input, Step

LAYER_SCALAR = "layer_scalar"


class MatrixConfig(NamedTuple):
    cut: Cut  # this rank's part of the matrix
    biased: bool = False  # whether a checkpoint must have a bias for it
    dense: bool = False  # whether it is served unquantized, however it is stored


@dataclass(frozen=True, kw_only=True)
class BlockConfig(ABC):
    """A *role*, such as "q" or "mlp_norm", names a weight within a layer. A family maps roles to tensors."""

    hidden: int
    norm_eps: float
    output_norm: str | None = None  # the role of a norm on its output, before the add
    scales_residual: bool = False  # with an `output_norm`: the sum is then multiplied by "layer_scalar"

    @property
    @abstractmethod
    def gains(self) -> dict[str, int]:
        """The size of each RMSNorm's gain, by role. The first, if any, is for the block's input."""

    @property
    @abstractmethod
    def projections(self) -> dict[str, dict[str, MatrixConfig]]:
        """By name and in order: the matrices, by role, that read one input and so run as one matmul."""

    @property
    def parameters(self) -> dict[str, tuple[int, ...]]:
        """The shape of each small tensor that is neither a gain nor a matrix, by role."""
        return {}

    @property
    def all_gains(self) -> dict[str, int]:
        """Its own, and the one on its output."""
        return self.gains | ({self.output_norm: self.hidden} if self.output_norm else {})

    @property
    def all_parameters(self) -> dict[str, tuple[int, ...]]:
        return {**self.parameters, **({LAYER_SCALAR: (1,)} if self.scales_residual else {})}

    @property
    def kind(self) -> object:
        """Equal between blocks that run the same code."""
        return self

    def parameter_rows(self, role: str, part: Self) -> slice | NDArray[np.intp]:
        """The rows of a parameter that one of this block's shards holds."""
        return slice(None)

    @property
    def experts(self) -> Sequence[BlockConfig]:
        return ()

    @abstractmethod
    def shard(self, ranks: int, group_size: int | None) -> list[Self]:
        """Each rank's part. `group_size` is that of the quantization, within which a cut costs memory."""

    @abstractmethod
    def load(self, device: Device, weights: BlockWeights) -> Block: ...

    @cached_property
    def matrices(self) -> dict[str, MatrixConfig]:
        return {role: each for parts in self.projections.values() for role, each in parts.items()}

    def roles(self, matmul: str) -> list[str]:
        """A matmul is named for its projection, or for its role if it is a part that runs apart."""
        return list(self.projections.get(matmul, [matmul]))


@dataclass(frozen=True, slots=True)
class BlockWeights:
    config: BlockConfig
    gains: Mapping[str, Floats]
    matrices: Mapping[str, Weight]
    experts: Sequence[Mapping[str, Weight]] = ()  # each may be read only when it is asked for
    parameters: Mapping[str, Floats] = field(default_factory=dict)

    @property
    def input_gain(self) -> Floats:
        return self.gains[next(iter(self.config.gains))]

    def parts(self, matmul: str, expert: int | None = None) -> list[Weight]:
        """Of one matmul, with their inputs in the order stored."""
        config = self.config if expert is None else self.config.experts[expert]
        matrices = self.matrices if expert is None else self.experts[expert]
        return [replace(matrices[role], order=None) for role in config.roles(matmul)]

    def all_matrices(self) -> Iterator[Weight]:
        yield from self.matrices.values()
        yield from (matrix for expert in self.experts for matrix in expert.values())

    def updated(self, input_gain: Floats | None = None, **matrices: Weight) -> BlockWeights:
        gains = {} if input_gain is None else {next(iter(self.config.gains)): input_gain}
        return replace(self, gains={**self.gains, **gains}, matrices={**self.matrices, **matrices})


class Block(ABC):
    def __init__(self, device: Device, weights: BlockWeights) -> None:
        config = weights.config
        self.norm = (
            Norm(upload(device, weights.input_gain), config.norm_eps)
            if config.gains
            else no_norm(device, config.hidden)
        )
        self.sandwich: Sandwich[Array] | None = None
        if config.output_norm:
            scale = weights.parameters[LAYER_SCALAR].item() if config.scales_residual else 1.0
            self.sandwich = Sandwich(
                Norm(upload(device, weights.gains[config.output_norm]), config.norm_eps), scale
            )
        self.matrices: dict[str, Matrix] = {}  # by matmul
        self.buffers: list[Buffer] = []

    def new_state(self, allocator: StateAllocator) -> Any:
        """What it keeps of each request between steps, for `forward`."""
        return None

    @abstractmethod
    def forward(self, x: Input, step: Step, state: Any) -> Partial:
        """What the block adds to the residual. `x` is the residual under `self.norm`."""

    def declare(self, name: str, row_shape: tuple[int, ...], dtype: DTypeLike, per_token: int = 1) -> Buffer:
        self.buffers.append(Buffer(name, row_shape, dtype, per_token))
        return self.buffers[-1]

    def load_column_parallel(
        self, device: Device, weights: BlockWeights, name: str, epilogue: Epilogue = Epilogue.ACTIVATION
    ) -> ColumnParallel | Joined:
        if not run_apart(weights.parts(name)):
            return self._load_fused(device, weights, name, epilogue)
        parts = [
            self._load_fused(device, weights, role, Epilogue.FLOAT) for role in weights.config.roles(name)
        ]
        width = sum(part.matrix.outputs for part in parts) // (2 if epilogue.gated else 1)
        return Joined(tuple(parts), epilogue, self.declare(name, (width,), device.dtype))

    def _load_fused(
        self, device: Device, weights: BlockWeights, name: str, epilogue: Epilogue
    ) -> ColumnParallel:
        gated = epilogue.gated
        matrix, permutation = self._load(device, weights, name, gated)
        width = matrix.outputs // 2 if gated else matrix.outputs + matrix.outputs % 2
        dtype = np.dtype(np.float32) if epilogue is Epilogue.FLOAT else device.dtype
        return ColumnParallel(matrix, permutation, epilogue, self.declare(name, (width,), dtype))

    def load_row_parallel(self, device: Device, weights: BlockWeights, name: str) -> RowParallel:
        return RowParallel(*self._load(device, weights, name, gated=False))

    def _load(
        self, device: Device, weights: BlockWeights, name: str, gated: bool
    ) -> tuple[Matrix, tuple[Array, Buffer] | None]:
        self.matrices[name] = matrix = device.load_matrix(weights.parts(name), gated=gated)
        order = weights.matrices[weights.config.roles(name)[0]].order  # the parts share it
        if order is None:
            return matrix, None
        return matrix, (upload(device, order), self.declare("permuted", (len(order),), device.dtype))


def no_norm(device: Device, hidden: int) -> Norm[Array]:
    """For a matmul that reads the residual as it is.

    This epsilon drowns any mean square, and the gain is its root, so every kernel's norm multiplies by 1.
    """
    return Norm(upload(device, np.full(hidden, 2.0**50, np.float32)), 2.0**100)


def split_heads(heads: int, shared: int, ranks: int, kind: str) -> list[tuple[range, range]]:
    """Each rank's heads, and those of the `shared` heads that they use, as queries use KV heads.

    Shared heads are dealt whole while there are enough. Past that, the ranks that use one each keep a copy.
    """
    if ranks > heads:
        raise NybbleError(
            f"--tp is {ranks}, and the model has only {heads} {kind} heads to share out: "
            f"use --tp {heads} or fewer"
        )
    group = heads // shared
    if ranks <= shared:
        return [
            (range(own.start * group, own.stop * group), own) for own in split_evenly(range(shared), ranks)
        ]
    return [
        (own, range(index, index + 1))
        for index, users in enumerate(split_evenly(range(ranks), shared))
        for own in split_evenly(range(index * group, (index + 1) * group), len(users))
    ]


def split_evenly(items: range, count: int) -> list[range]:
    """`count` neighbouring runs, the longer ones first."""
    length, spare = divmod(len(items), count)
    edges = [index * length + min(index, spare) for index in range(count + 1)]
    return [items[edges[index] : edges[index + 1]] for index in range(count)]
