"""/v1/embeddings."""

from __future__ import annotations

import base64
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
from msgspec import Meta
from msgspec.json import encode

from ...generate.context import RequestContext
from ...generate.errors import RequestError
from ...generate.llm import AsyncLLM
from ...generate.request import GenerationRequest, Json
from ...generate.stream import OutputStream
from ...http.route import Fragments, Result
from ...limits import MAX_EMBEDDINGS
from .fields import read_fields
from .requests import Priority, Prompts, Salt, Truncation, each_prompt
from .whole import GAP, splice


class EmbeddingRequest(msgspec.Struct, kw_only=True):
    model: str = ""
    input: Prompts
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int, Meta(ge=1)] | None = None
    # vLLM's. Those that have one value here are refused at any other.
    add_special_tokens: bool = True
    truncate_prompt_tokens: Truncation | None = None
    truncation_side: Literal["left", "right"] = "right"
    priority: Priority = 0
    cache_salt: Salt = ""
    normalize: Literal[True] = True
    use_activation: Literal[True] = True
    embed_dtype: Literal["float32"] = "float32"
    endianness: Literal["native", "little"] = "little"

    def translate(self, width: int) -> GenerationRequest:
        if (self.dimensions or 0) > width:
            raise RequestError(f"`dimensions` must be at most the model's {width}.", param="dimensions")
        inputs = each_prompt(self.input, "input")
        if len(inputs) > MAX_EMBEDDINGS:
            raise RequestError(f"`input` may have {MAX_EMBEDDINGS} items. Split it.", param="input")
        return GenerationRequest(
            inputs=inputs,
            model=self.model,
            embed=True,
            max_tokens=0,
            add_special_tokens=self.add_special_tokens,
            truncate_to=self.truncate_prompt_tokens,
            truncation_side=self.truncation_side,
            priority=self.priority,
            cache_salt=self.cache_salt.encode(),
            field_names={"prompt": "input", "truncate_to": "truncate_prompt_tokens"},
        )


class Embedding(msgspec.Struct, kw_only=True):
    object: Literal["embedding"] = "embedding"
    index: int
    embedding: list[float] | str


class EmbeddingUsage(msgspec.Struct):
    prompt_tokens: int
    total_tokens: int


class EmbeddingList(msgspec.Struct, kw_only=True):
    object: Literal["list"] = "list"
    data: list[Embedding]
    model: str
    usage: EmbeddingUsage


async def embed(llm: AsyncLLM, body: Json, context: RequestContext) -> Result:
    """Texts to unit vectors"""

    def read() -> tuple[GenerationRequest, int | None, bool]:
        fields = read_fields(llm, body, EmbeddingRequest)
        request = fields.translate(llm.processor.config.hidden)
        return request, fields.dimensions, fields.encoding_format == "base64"

    request, dimensions, as_base64 = await llm.parse(read, context)
    return _reply(await llm.generate(request, context), dimensions, as_base64)


async def _reply(output: OutputStream, dimensions: int | None, as_base64: bool) -> Fragments:
    items: list[Fragments] = []
    for index, pooled in enumerate(await output.embeddings()):
        vector = np.frombuffer(pooled, np.float32)[:dimensions].astype(np.float64)
        vector /= max(
            float(np.linalg.norm(vector)), 1e-12
        )  # after the cut, as Matryoshka embeddings are used
        value = (
            base64.b64encode(vector.astype("<f4").tobytes()).decode()
            if as_base64
            else vector.round(9).tolist()
        )
        item = encode(Embedding(index=index, embedding=value))
        output.context.ticket.hold_reply(len(item))
        items.append([item])
        if output.charge(20 + len(item) // 128):
            await output.pace()
    gaps: list[Any] = [GAP] * len(items)
    usage = EmbeddingUsage(output.request.prompt_tokens, output.request.prompt_tokens)
    return splice(EmbeddingList(data=gaps, model=output.model.name, usage=usage), items)
