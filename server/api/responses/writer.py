"""A response, whole or as events. Each block of the answer is an output item."""

from __future__ import annotations

import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Iterator, Mapping
from typing import Any

from msgspec import UNSET, Raw
from msgspec.json import encode

from ...engine.ipc.messages import Token
from ...generate.errors import RequestError
from ...generate.parts import Part
from ...generate.request import Json
from ...generate.stream import OutputStream
from ...http.route import Send
from ..blocks import AnswerBlock, BlockWriter, seal
from ..openai.choices import token_logprobs
from . import replies
from .replies import CallItem, ItemStatus, MessageItem, OutputItem, OutputText, ReasoningItem, ReasoningText
from .store import item_id

Keep = Callable[[bytes, tuple[bytes, ...]], None]  # takes the finished response, and each item as an input

# Of each kind of block: the prefix of its id, and the name of its events.
_PREFIXES = {"text": "msg", "reasoning": "rs", "call": "fc"}
_EVENTS = {"text": "output_text", "reasoning": "reasoning_text", "call": "function_call_arguments"}
_NUMBER, _TEXT = Raw(b"%d"), Raw(b"%b")  # the gaps in a delta


class ResponseWriter(BlockWriter):
    call_prefix = "call"

    def __init__(
        self,
        output: OutputStream,
        response: replies.ResponseObject,
        namespaced: Mapping[str, tuple[str, str]],
        keep: Keep | None,
        *,
        seals_reasoning: bool,
    ) -> None:
        """`response` has what it repeats of the request, and is filled in here."""
        super().__init__(output)
        self._response, self._namespaced, self._keep = response, namespaced, keep
        self._seals_reasoning = seals_reasoning

    async def stream(self, send: Send) -> None:
        try:
            await super().stream(send)
        except RequestError as error:  # the transport then adds an `error` event
            await self.open()
            await self.emit([self._event("failed", response=self._failed(error))])
            raise

    def opening(self) -> Iterator[Json]:
        response = Raw(encode(self._response))
        yield self._event("created", response=response)
        yield self._event("in_progress", response=response)

    def start(self, block: AnswerBlock) -> Iterator[Json]:
        item, place = self._item(block, "in_progress"), self._place(block)
        part = None if isinstance(item, CallItem) else item.content.pop()
        yield self._event("output_item.added", output_index=block.index, item=item)
        if part:
            yield self._event("content_part.added", **place, part=part)
        gaps = {"delta": _TEXT} | ({"logprobs": ()} if block.kind == "text" else {})
        head = {"type": f"response.{_EVENTS[block.kind]}.delta", "sequence_number": _NUMBER}
        self.delta = encode(head | place | gaps)

    def stop(self, block: AnswerBlock, *, last: bool) -> Iterator[Json]:
        item, place = self._item(block, self._status(last)), self._place(block)
        done = f"{_EVENTS[block.kind]}.done"
        if isinstance(item, CallItem):
            yield self._event(done, **place, name=item.name, arguments=item.arguments)
        else:
            (part,) = item.content
            scores = {"logprobs": part.logprobs} if isinstance(part, OutputText) else {}
            yield self._event(done, **place, text=part.text, **scores)
            yield self._event("content_part.done", **place, part=part)
        yield self._event("output_item.done", output_index=block.index, item=item)

    def ending(self) -> Iterator[Json]:
        yield self._event(self._status(last=True), response=self.reply())

    def reply(self) -> Raw:
        """It is stored first, since a client may follow it up at once."""
        response, last = self._response, self.blocks[-1]
        response.status = self._status(last=True)
        if response.status == "completed":
            response.completed_at = int(time.time())
        else:
            response.incomplete_details = replies.IncompleteDetails()
        response.output = [self._item(block, self._status(block is last)) for block in self.blocks]
        prompt, cached, generated = self.output.count_tokens()
        details = replies.InputTokensDetails(cached), replies.OutputTokensDetails(self.reasoning_tokens)
        response.usage = replies.ResponseUsage(prompt, details[0], generated, details[1], prompt + generated)
        data = encode(response)
        if self._keep:
            self._keep(data, tuple(map(_as_input, response.output)))
        return Raw(data)

    def _failed(self, error: RequestError) -> replies.ResponseObject:
        response = self._response
        response.status, response.error = "failed", replies.ResponseError("server_error", str(error))
        if error.status < 500:
            response.error.code = "rate_limit_exceeded" if error.status == 429 else "invalid_prompt"
        return response

    def _status(self, last: bool) -> ItemStatus:
        return "incomplete" if last and self.finish == "length" else "completed"

    def _item(self, block: AnswerBlock, status: ItemStatus) -> OutputItem:
        id, text = self._id(block), block.text
        if block.kind == "text":
            return MessageItem(id, status, [OutputText(text, self._all_logprobs(block))])
        if block.kind == "reasoning":
            sealed = seal(text) if self._seals_reasoning and text else UNSET
            return ReasoningItem(id, status, [ReasoningText(text)], encrypted_content=sealed)
        namespace, name = self._namespaced.get(block.name, (UNSET, block.name))
        if status != "in_progress":
            status = "completed" if block.is_whole_call else "incomplete"
        return CallItem(id, status, block.call_id, name, text, namespace)

    def _id(self, block: AnswerBlock) -> str:
        return item_id(_PREFIXES[block.kind], self._response.id, block.index)

    def _place(self, block: AnswerBlock) -> Json:
        place = {"item_id": self._id(block), "output_index": block.index}
        return place if block.kind == "call" else place | {"content_index": 0}

    def _event(self, kind: str, /, **fields: object) -> Json:
        return {"type": f"response.{kind}", "sequence_number": next(self.numbers), **fields}

    def _all_logprobs(self, block: AnswerBlock) -> list[Any]:
        return []


class ScoringWriter(ResponseWriter):
    """With log-probabilities. A token whose text is held back goes with the text that releases it.

    They are kept as JSON, which takes a sixth of the memory.
    """

    def __init__(self, *arguments: Any, **named: Any) -> None:
        super().__init__(*arguments, **named)
        self._waiting: list[Token] = []
        self._new = b""
        self._scores = defaultdict[int, bytearray](bytearray)  # by block

    def deliver(self, choice: int, part: Part) -> Awaitable[None]:
        self._waiting += part.tokens
        if part.text:
            self._new = encode(token_logprobs(self.output.request.vocabulary.pieces, self._waiting))[1:-1]
            self.output.context.ticket.hold_reply(len(self._new))
        if part.text or part.reasoning or part.calls:
            self._waiting.clear()
        return super().deliver(choice, part)

    def add(self, text: str) -> Awaitable[None]:
        if (block := self.blocks[-1]).kind == "text" and self._new:
            scores = self._scores[block.index]
            scores += b"," * bool(scores) + self._new
        if block.kind == "text" and self.delta:  # which ends with its list of them
            self.delta = b"%b[%b]}" % (self.delta.partition(b"[")[0], self._new.replace(b"%", b"%%"))
        return super().add(text)

    def _all_logprobs(self, block: AnswerBlock) -> list[Any]:
        return [Raw(bytes(self._scores[block.index]))]


def _as_input(item: OutputItem) -> bytes:
    """Without what the model does not read."""
    if isinstance(item, CallItem):
        return encode(item)
    text = item.content[0].text
    kind = {"type": "reasoning"} if isinstance(item, ReasoningItem) else {"role": "assistant"}
    return encode(kind | {"content": text})
