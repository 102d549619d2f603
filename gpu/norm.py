"""The weights of an RMSNorm, which several operations take."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Generic

from .batch import A


@dataclass(frozen=True, slots=True)
class Norm(Generic[A]):
    gain: A  # float32 [hidden]
    epsilon: float
