"""The weights of RMSNorms, which several operations take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

from .batch import A

MAX_SANDWICH_WIDTH = 8192  # the kernel holds a row in registers


@dataclass(frozen=True, slots=True)
class Norm(Generic[A]):
    gain: A  # float32 [hidden]
    epsilon: float


@dataclass(frozen=True, slots=True)
class Sandwich(Generic[A]):
    """How a block's output joins the residual, if it has a norm of its own: x = (x + norm(output)) * scale"""

    norm: Norm[A]
    scale: float = 1.0
    branch_gains: tuple[A, A] | None = None  # the output is then the sum of two branches, each normed too

    @property
    def branches(self) -> int:
        return 2 if self.branch_gains else 1
