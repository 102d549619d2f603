"""/v1/responses and the routes under it."""

from __future__ import annotations

import time
from dataclasses import replace
from functools import partial
from itertools import islice
from typing import Any, NamedTuple

import msgspec
from msgspec.json import decode, encode

from ...generate.context import RequestContext
from ...generate.errors import RequestError, unsupported
from ...generate.llm import AsyncLLM
from ...generate.request import GenerationRequest, Json
from ...http.body import parsed_size
from ...http.route import Result
from ...limits import MAX_MESSAGES
from ..openai.fields import read_fields
from ..turn_fields import refuse
from .items import InputItem
from .replies import DeletedResponse, InputTokenCount, ResponseObject
from .requests import REFUSED, ResponseRequest
from .store import ResponseStore, StoredResponse
from .truncation import drop_oldest_turns
from .writer import ResponseWriter, ScoringWriter

_WHY_GONE = "It was not stored, has been deleted, or has made room for newer ones."
# The fields of a request that its response repeats. Objects are kept as JSON, which can be a tenth the size.
_REPEATED = (
    "instructions",
    "previous_response_id",
    "store",
    "temperature",
    "top_p",
    "top_logprobs",
    "truncation",
)
_REPEATED_AS_JSON = ("tools", "tool_choice", "parallel_tool_calls", "text", "reasoning", "metadata")


class _Translated(NamedTuple):
    fields: ResponseRequest
    request: GenerationRequest
    draft: ResponseObject
    to_store: StoredResponse | None  # with no reply yet


class Responses:
    """The handlers, which share a store."""

    def __init__(self, store: ResponseStore) -> None:
        self._store = store

    async def create(self, llm: AsyncLLM, body: Json, context: RequestContext) -> Result:
        """Answer a conversation, which may continue a stored one"""
        fields, request, draft, to_store = await self._translate(llm, body, context)
        streams, seals = fields.stream, "reasoning.encrypted_content" in fields.include
        namespaced, keep = fields.namespaced(), None
        del fields  # or a waiting request would hold its messages once more
        output = await llm.generate(request, context)
        if to_store:
            context.ticket.hold_bytes(context.ticket.bytes + len(to_store.input))
            keep = partial(self._keep, context.caller, draft.id, to_store)
        kind = ScoringWriter if output.request.logprobs else ResponseWriter
        writer = kind(output, draft, namespaced, keep, seals_reasoning=seals)
        return writer.stream if streams else writer.whole()

    async def count_tokens(self, llm: AsyncLLM, body: Json, context: RequestContext) -> InputTokenCount:
        """Count the tokens of a response's prompt"""
        request = (await self._translate(llm, body, context)).request
        return InputTokenCount(await llm.count_tokens(request, context))

    async def retrieve(self, llm: AsyncLLM, path: Json, context: RequestContext) -> Any:
        """Get a stored response"""
        if path.get("stream", "false").lower() != "false":
            raise unsupported("stream", "A response's events are not stored.")
        if not (stored := self._store.get(context.caller, path["response_id"])):
            raise _not_found(path["response_id"])
        return msgspec.Raw(stored.reply)

    async def delete(self, llm: AsyncLLM, path: Json, context: RequestContext) -> DeletedResponse:
        """Delete a stored response"""
        if not self._store.delete(context.caller, path["response_id"]):
            raise _not_found(path["response_id"])
        return DeletedResponse(path["response_id"])

    async def _translate(self, llm: AsyncLLM, body: Json, context: RequestContext) -> _Translated:
        """Large bodies are read on a thread, and the store only on the loop, so there are two passes."""
        refuse(body, REFUSED)
        fields = await llm.parse(partial(read_fields, llm, body, ResponseRequest), context)
        chain = self._chain(context.caller, fields.previous_response_id)
        given = [self._resolve(context.caller, item) for item in fields.items]
        recalled = sum(len(each.input) + sum(map(len, each.output)) for each in chain)
        if recalled := recalled + sum(len(item) for item in given if isinstance(item, bytes)):
            context.body_bytes += recalled  # so every limit and cost is as if the client had sent it all
            if context.body_bytes > llm.max_body_bytes:
                reason = f"With its stored items, the body is past the limit of {llm.max_body_bytes} bytes."
                raise RequestError(reason, status=413)
            parsed = sum(each.parsed_bytes for each in chain)
            context.ticket.hold_bytes(context.ticket.bytes + recalled + parsed)

        def translate() -> _Translated:
            earlier = [item for each in reversed(chain) for item in _items_of(each)]
            items = [decode(item, type=InputItem) if isinstance(item, bytes) else item for item in given]
            request = fields.translate(llm.processor.tokenizer.template, earlier, items)
            input = encode(items) if fields.store else b""
            to_store = StoredResponse(b"", fields.previous_response_id, input, (), parsed_size(input))
            return _Translated(fields, request, self._draft(llm, fields), to_store if fields.store else None)

        translated = await llm.parse(translate, context)
        if fields.truncation == "auto":
            await drop_oldest_turns(llm, translated.request, context)
        return translated

    def _chain(self, caller: bytes, id: str | None) -> list[StoredResponse]:
        chain = list(islice(self._store.chain(caller, id), MAX_MESSAGES + 1))
        if len(chain) > MAX_MESSAGES:
            raise RequestError(f"A chain has at most {MAX_MESSAGES} responses.", param="previous_response_id")
        if chain and chain[-1] is None:
            which = f"A response before {id!r}" if len(chain) > 1 else f"The previous response {id!r:.100}"
            raise RequestError(
                f"{which} was not found. {_WHY_GONE} Send the whole conversation as `input`.",
                param="previous_response_id",
                code="previous_response_not_found",
            )
        return list(filter(None, chain))

    def _resolve(self, caller: bytes, item: InputItem) -> InputItem | bytes:
        if item.kind != "item_reference":
            return item
        if (stored := self._store.item(caller, id := item.need("id"))) is None:
            reason = f"The item {id[:100]!r} is in no stored response. {_WHY_GONE} Send the item itself."
            raise RequestError(reason, status=404, param="input")
        return stored

    def _keep(
        self, caller: bytes, id: str, begun: StoredResponse, reply: bytes, output: tuple[bytes, ...]
    ) -> None:
        self._store.put(caller, id, replace(begun, reply=reply, output=output))

    def _draft(self, llm: AsyncLLM, fields: ResponseRequest) -> ResponseObject:
        repeated = {name: getattr(fields, name) for name in _REPEATED}
        repeated |= {name: msgspec.Raw(encode(getattr(fields, name))) for name in _REPEATED_AS_JSON}
        id, now = self._store.new_id(), int(time.time())
        model = llm.models.find(fields.model).name
        return ResponseObject(id=id, created_at=now, model=model, max_output_tokens=fields.limit, **repeated)


def _items_of(stored: StoredResponse) -> list[InputItem]:
    given = decode(stored.input, type=list[InputItem])
    return given + [decode(item, type=InputItem) for item in stored.output]


def _not_found(id: str) -> RequestError:
    if "/" in id:  # such as ID/input_items
        return RequestError(f"The route /v1/responses/{id[:100]} is not served.", status=404)
    return RequestError(f"The response {id[:100]!r} was not found. {_WHY_GONE}", status=404)
