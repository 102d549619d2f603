"""/v1/models."""

from __future__ import annotations

from typing import Literal

import msgspec
from msgspec import UNSET, UnsetType

from ...generate.context import RequestContext
from ...generate.llm import AsyncLLM
from ...generate.request import Json


class ModelCard(msgspec.Struct, kw_only=True):
    id: str
    object: Literal["model"] = "model"
    created: int
    owned_by: str = "nybble"
    max_model_len: int
    parent: str | UnsetType = UNSET  # of an adapter: its base model
    input_modalities: list[str] | UnsetType = UNSET  # of a vision model


class ModelList(msgspec.Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[ModelCard]


async def list_models(llm: AsyncLLM, path: Json, context: RequestContext) -> ModelList:
    """List the model's names, and then its adapters"""
    return ModelList(data=[_card(llm, name) for name in (*llm.names, *llm.models.adapters)])


async def get_model(llm: AsyncLLM, path: Json, context: RequestContext) -> ModelCard:
    """Describe the model, or an adapter"""
    llm.models.find(path["model"])
    return _card(llm, path["model"])


def _card(llm: AsyncLLM, name: str) -> ModelCard:
    modalities = ["text", "image"] if llm.processor.is_multimodal else UNSET
    parent = llm.names[0] if name in llm.models.adapters else UNSET
    return ModelCard(
        id=name,
        created=llm.created,
        max_model_len=llm.session_len,
        parent=parent,
        input_modalities=modalities,
    )
