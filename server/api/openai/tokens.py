"""/tokenize and /detokenize, in the shapes that vLLM gave them."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cache
from itertools import islice
from typing import Any

import msgspec

from ...engine.ipc.messages import cache_scope
from ...generate.context import RequestContext
from ...generate.llm import AsyncLLM
from ...generate.request import Conversation, Json
from ...limits import SLICE_TOKENS
from ...text.tokenizer.detokenizer import Detokenizer
from .choices import token_name
from .fields import read_fields
from .requests import DetokenizeRequest, TokenizeRequest


class Tokenized(msgspec.Struct):
    count: int
    max_model_len: int
    tokens: list[int]
    token_strs: list[str] | None


class Detokenized(msgspec.Struct):
    prompt: str


def json_list(items: Iterable[object]) -> Any:
    """Encoded already, and in slices: one call on millions of items would hold the GIL, and so the loop."""
    rest = iter(items)
    slices = iter(lambda: msgspec.json.encode(list(islice(rest, SLICE_TOKENS)))[1:-1], b"")
    return msgspec.Raw(b"[%b]" % b",".join(slices))


async def tokenize(llm: AsyncLLM, body: Json, context: RequestContext) -> Tokenized:
    """Text or messages to the token ids that the engine would get"""
    processor, tokenizer = llm.processor, llm.processor.tokenizer

    def read() -> tuple[TokenizeRequest, Conversation | None]:
        request = read_fields(llm, body, TokenizeRequest)
        return request, request.conversation()

    request, chat = await llm.parse(read, context)
    sources = chat.images() if chat else []
    images = await processor.open_images(sources, context.caller, cache_scope(context.caller, b""))
    add_bos = not chat if request.add_special_tokens is None else request.add_special_tokens

    def encode() -> Tokenized:
        if chat:
            continues = chat.continue_final_message
            ids = processor.chat_prompt(
                chat.messages, chat.tools, chat.variables, images, continues=continues
            ).ids
        else:
            ids = tokenizer.encode(request.prompt or "")
        ids[:0] = tokenizer.missing_prefix(ids) if add_bos else []
        processor.check_ids(ids, "messages" if chat else "prompt")
        name = cache(lambda token: token_name(tokenizer.vocabulary.pieces[token]))
        names = json_list(map(name, ids)) if request.return_token_strs else None
        return Tokenized(len(ids), llm.session_len, json_list(ids), names)

    return await llm.tokenize(encode, context, sources)


async def detokenize(llm: AsyncLLM, body: Json, context: RequestContext) -> Detokenized:
    """Token ids to text"""
    request = await llm.parse(lambda: read_fields(llm, body, DetokenizeRequest), context)

    def decode() -> Detokenized:
        llm.processor.check_ids(request.tokens, "tokens")
        detokenizer = Detokenizer(llm.processor.tokenizer.vocabulary)
        special = not request.skip_special_tokens
        text = "".join(detokenizer.feed(token, print_special=special) for token in request.tokens)
        return Detokenized(text + detokenizer.flush())

    return await llm.tokenize(decode, context)
