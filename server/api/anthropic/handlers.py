"""/v1/messages and /v1/messages/count_tokens."""

from __future__ import annotations

from functools import partial
from typing import TypeVar

from ...generate.context import RequestContext
from ...generate.llm import AsyncLLM
from ...generate.request import GenerationRequest, Json
from ...http.route import Result
from ..openai.fields import read_fields
from ..turn_fields import refuse
from .replies import MessageWriter, TokenCount
from .requests import REFUSED, CountTokensRequest, MessagesRequest

_Fields = TypeVar("_Fields", bound=CountTokensRequest)


async def create_message(llm: AsyncLLM, body: Json, context: RequestContext) -> Result:
    """Anthropic's: answer a conversation"""
    fields, request = await llm.parse(partial(_read, llm, body, MessagesRequest), context)
    streams, omits = fields.stream, fields.thinking is not None and fields.thinking.display == "omitted"
    del fields  # or a waiting request would hold its messages once more
    output = await llm.generate(request, context)
    model, limit = output.model.name, request.max_tokens or 0
    writer = MessageWriter(output, model, limit, request.stops, omits_thinking=omits)
    return writer.stream if streams else writer.whole()


async def count_tokens(llm: AsyncLLM, body: Json, context: RequestContext) -> TokenCount:
    """Anthropic's: count the tokens of a conversation's prompt"""
    _, request = await llm.parse(partial(_read, llm, body, CountTokensRequest), context)
    return TokenCount(await llm.count_tokens(request, context))


def _read(llm: AsyncLLM, body: Json, shape: type[_Fields]) -> tuple[_Fields, GenerationRequest]:
    refuse(body, REFUSED)
    fields = read_fields(llm, body, shape)
    return fields, fields.translate(llm.processor.tokenizer.template)
