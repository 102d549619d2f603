"""What sets one family of decoders apart from another."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from ...gpu.device import Epilogue
from ..blocks.block import BlockConfig
from .settings import DecoderSettings

Layer = tuple[BlockConfig, ...]


@dataclass(frozen=True, slots=True)
class Names:
    """Module names, to which a checkpoint adds `.weight`, `.bias`, `.qweight` and so on.

    Roles that name the same module are fused in it. The role of a block's parameter names its tensor in full.
    """

    body: str  # what every name but the head's starts with
    embedding: str
    layer: str
    in_layer: Mapping[str, str]  # by role
    final_norm: str
    head: str
    in_expert: Mapping[str, str] = field(default_factory=dict)  # {} stands for the expert's number
    respelled: Mapping[str, str] = field(default_factory=dict)  # transformers 5's part of a name: ours
    skipped: tuple[str, ...] = ()  # prefixes of tensors that are known, and that text does not need
    per_layer: tuple[str, ...] = ()  # after `body`: the table, projection and norm of per-layer embeddings
    first_layer: int = 0  # the number under which layer 0 is stored

    def of(self, layer: int, role: str, expert: int | None = None) -> str:
        module = self.in_layer[role] if expert is None else self.in_expert[role].format(expert)
        return f"{self.layer}.{self.first_layer + layer}.{module}"

    def stack(self, layer: int, projection: str) -> str:
        """transformers 5 keeps a projection of all the experts in one tensor, [experts][outputs][inputs]."""
        experts = self.in_expert["down"].partition("{}")[0]
        return f"{self.layer}.{self.first_layer + layer}.{experts}{projection}_proj"

    def plus(self, **roles: str) -> Names:
        return replace(self, in_layer={**self.in_layer, **roles})

    def wrapped(self, body: str, head: str, towers: Iterable[str]) -> Names:
        """For a decoder that lies under `body`, beside the modules `towers`, which are skipped.

        transformers has saved such a model in two layouts, and both are read.
        """
        bodies = (f"{self.body}language_model.", f"language_model.{self.body}")
        return replace(
            self,
            body=body,
            embedding=body + self.embedding.removeprefix(self.body),
            layer=body + self.layer.removeprefix(self.body),
            final_norm=body + self.final_norm.removeprefix(self.body),
            head=head,
            respelled={
                **self.respelled,
                **{theirs: body for theirs in bodies if theirs != body},
                **{f"{it}.": f"{head}." for it in (self.head, f"language_model.{self.head}") if it != head},
            },
            skipped=(*self.skipped, *(f"{at}{tower}." for tower in towers for at in ("", self.body))),
        )


@dataclass(frozen=True, slots=True)
class DraftLayout:
    """How a family stores its draft layers. Only the first is run: see draft_layer.py."""

    count_keys: tuple[str, ...]  # of config.json
    own_prefix: str | None  # of all their tensors. With none, they are numbered on from the last layer.
    # After that prefix, or after the layer's own:
    projection: str
    embedding_norm: str
    hidden_norm: str
    final_norm: str

    def prefix(self, names: Names, layers: int) -> str:
        return self.own_prefix or f"{names.layer}.{layers}."

    def names(self, names: Names, layers: int) -> Names:
        """From those of the model, which has so many layers."""
        names = replace(names, final_norm=self.prefix(names, layers) + self.final_norm)
        if not (own := self.own_prefix):
            return replace(names, first_layer=layers)
        wrapped = dict.fromkeys((names.body + own, f"model.{own}"), own)
        return replace(names, layer=f"{own}layers", respelled={**names.respelled, **wrapped})


@dataclass(frozen=True, slots=True)
class Family:
    names: Names
    layers: Callable[[DecoderSettings], list[Layer]]
    defaults: Mapping[str, Any] = field(default_factory=dict)  # for config.json, where they are not Llama's
    keys: Mapping[str, str] = field(default_factory=dict)  # its spellings of Llama's keys
    required: Mapping[str, bool] = field(default_factory=dict)  # switches whose other side we do not run
    section: str | None = None  # of config.json, that has the decoder's settings
    wraps: tuple[str, ...] = ()  # the section may name one of these families, and has that one's defaults
    runs_tower: bool = False  # if not, a vision tower beside that section is skipped
    zero_centred: frozenset[str] = frozenset()  # roles, and "final_norm", whose gain is 1 + the stored weight
    draft: DraftLayout | None = None
    interleaved_stacks: bool = False  # its experts are stacked as gpt-oss's are: see readers/stacks.py
    activation: Epilogue = Epilogue.SWIGLU  # of its MLPs
    scaled_embedding: bool = False  # by √hidden
    softcap: bool = False  # whether it has `final_logit_softcapping`
    needs_range: bool = False  # its activations may overflow float16, whatever type its files have
    rope_by_layer: bool = False  # `rope_parameters` has a section for each type of layer
    partial_rope: bool = False  # RoPE may leave the end of a head alone
    adjacent_pairs: bool = False  # RoPE turns elements 2i and 2i + 1
    qkv_by_kv_head: bool = False  # fused rows go q..q k v for each KV head, not all q, all k, all v
