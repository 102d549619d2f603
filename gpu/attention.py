"""What a device is told about a layer's attention: its shape, and how it scores."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Generic

from .batch import A


@dataclass(frozen=True, slots=True)
class AttentionShape:
    """Layers of one shape share kernels, workspaces and a step's work items."""

    heads: int
    kv_heads: int
    head_size: int  # of a query or a key, as attention takes it
    window: int | None = None  # work items cover only its pages, so no cache's window may be longer
    latent: int = 0  # if not 0, a key's first so many channels are its value too

    @property
    def group(self) -> int:
        """The query heads of each KV head."""
        return self.heads // self.kv_heads

    @property
    def value_size(self) -> int:
        return self.latent or self.head_size

    @property
    def qkv_heads(self) -> int:
        return self.heads + 2 * self.kv_heads

    def row_heads(self, width: int) -> int:
        """The heads in a row of qkv that is so wide: see `Device.attend`."""
        count, rest = divmod(width, self.head_size)
        if rest or count - self.heads not in (0, self.kv_heads, 2 * self.kv_heads, self.qkv_heads):
            raise ValueError(f"attention with {self} cannot take rows of {width}")
        return count

    def __str__(self) -> str:
        return f"{self.heads} and {self.kv_heads} heads of {self.head_size}"


@dataclass(frozen=True, slots=True)
class AttentionOptions(Generic[A]):
    shape: int = 0  # an index into `Capacity.attention`
    scale: float | None = None  # of the scores, in place of 1 / sqrt(head_size)
    sinks: A | None = None  # float32 [heads]: one more logit in each head's softmax, which has no value
    position_beta: float = 0.0  # a query is multiplied by 1 + beta * ln(1 + position // span)
    position_span: int = 1

    def query_factor(self, head_size: int) -> float:
        """What makes scores that are divided by sqrt(head_size) come out at `scale`."""
        return 1.0 if self.scale is None else float(self.scale * head_size**0.5)


ORDINARY: AttentionOptions[Any] = AttentionOptions()
