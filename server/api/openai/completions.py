"""/v1/chat/completions and /v1/completions: a body to the neutral request, and its parts to JSON."""

from __future__ import annotations

import time
from collections.abc import Awaitable
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.json import encode

from ...generate.context import RequestContext
from ...generate.llm import AsyncLLM
from ...generate.parts import Part
from ...generate.request import GenerationRequest, Json
from ...generate.stream import OutputStream
from ...http.admission import reply_too_large
from ...http.route import Fragments, Result, Send
from ...limits import MAX_REPLY_BYTES
from .choices import ChatChoices, Choices, TextChoices
from .fields import read_fields
from .prompt_logprobs import ENTRY_BYTES, PromptLogprobs
from .requests import ChatRequest, CompletionRequest, StreamOptions
from .responses import Completion, PromptTokensDetails, Usage
from .whole import GAP, WholeChoice, splice

_Fields = ChatRequest | CompletionRequest
_BLANK = "\0"  # stands for the text in a chunk's template


async def chat(llm: AsyncLLM, body: Json, context: RequestContext) -> Result:
    """Answer a conversation"""
    return await _answer(llm, body, context, ChatRequest)


async def complete(llm: AsyncLLM, body: Json, context: RequestContext) -> Result:
    """Continue a text"""
    return await _answer(llm, body, context, CompletionRequest)


async def _answer(llm: AsyncLLM, body: Json, context: RequestContext, shape: type[_Fields]) -> Result:
    def read() -> tuple[_Fields, GenerationRequest]:
        fields = read_fields(llm, body, shape)
        return fields, fields.translate()

    fields, request = await llm.parse(read, context)
    streams, options, token_ids = fields.stream, fields.stream_options, fields.return_token_ids
    max_tokens, prompt_logprobs = fields.limit, fields.prompt_logprobs
    del fields  # or a waiting request would hold its messages once more
    output = await llm.generate(request, context)
    prepared = output.request
    choices = ChatChoices if prepared.is_chat else TextChoices
    formatter = choices(prepared.vocabulary.pieces, logprobs=request.logprobs, token_ids=token_ids)
    writer = CompletionWriter(output, formatter, output.model.name, options)
    return writer.stream if streams else writer.whole(max_tokens, prompt_logprobs)


class CompletionWriter:
    """Reads an output stream once, into chunks or into one plain reply."""

    def __init__(self, output: OutputStream, choices: Choices, model: str, options: StreamOptions) -> None:
        self._output, self._choices, self._model, self._options = output, choices, model, options
        self._id, self._created = f"{choices.id_prefix}-{output.context.id}", int(time.time())

    async def stream(self, send: Send) -> None:
        continuous_usage = self._options.continuous_usage_stats
        reusable = not (self._choices.has_token_lists or continuous_usage)
        begun: set[int] = set()
        # Most chunks differ only in their text, so the bytes on either side of it are kept, for each choice.
        text_frames: dict[int, list[bytes]] = {}
        reasoning_frames: dict[int, list[bytes]] = {}

        def send_part(index: int, part: Part) -> Awaitable[None]:
            first = index not in begun
            if reusable and not (first or part.finish or part.calls):
                frames = reasoning_frames if part.reasoning else text_frames
                if index not in frames:
                    blank = Part(reasoning=_BLANK) if part.reasoning else Part(_BLANK)
                    template = self._chunk([self._choices.chunk(index, blank, first=False)])
                    frames[index] = template.rsplit(encode(_BLANK), 2 if part.reasoning else 1)
                return send(encode(part.reasoning or part.text).join(frames[index]))
            begun.add(index)
            choice = self._choices.chunk(index, part, first=first)
            return send(self._chunk([choice], self._usage(index) if continuous_usage else UNSET))

        await self._output.run(send_part)
        if self._options.include_usage:
            await send(self._chunk([], self._usage()))

    async def whole(self, max_tokens: int | None, prompt_logprobs: int | None = None) -> Fragments:
        """`max_tokens` is the client's own, if it gave one."""
        self._check_size(max_tokens, prompt_logprobs)
        output, request, ticket = self._output, self._output.request, self._output.context.ticket
        kept = {index: WholeChoice(self._choices, ticket) for index in range(request.choices)}
        scores = [
            PromptLogprobs(request.vocabulary.pieces, prompt_logprobs or 0, ticket, echoed=request.echo)
            for _ in (() if prompt_logprobs is None else request.prompts)
        ]

        async def keep(index: int, part: Part) -> None:
            if scores and part.from_prompt and not index % request.n:
                scores[index // request.n].add(part)
            if request.echo or not part.from_prompt:
                kept[index].add(part)

        def scored(index: int) -> Json:
            return {"prompt_logprobs": scores[index // request.n].encoded()} if scores else {}

        await output.run(keep)
        choices = []
        for index in range(len(kept)):
            if output.charge(20 + kept[index].text_bytes // 256):
                await output.pace()
            choices.append(kept.pop(index).fragments(index, **({} if request.is_chat else scored(index))))
        head = self._id, self._choices.whole_object, self._created, self._model
        more = scored(0) if request.is_chat else {}
        return splice(Completion(*head, [GAP] * len(choices), self._usage(), **more), choices)

    def _check_size(self, max_tokens: int | None, prompt_logprobs: int | None) -> None:
        """Refuse at once a plain reply that its own numbers put past the limit."""
        request = self._output.request
        echoed = request.n * request.prompt_tokens if request.echo else 0
        if prompt_logprobs is not None:
            copies = 1 if request.is_chat else request.n
            if (
                size := copies * request.prompt_tokens * (1 + prompt_logprobs) * ENTRY_BYTES
            ) > MAX_REPLY_BYTES:
                raise reply_too_large(f"could take {size >> 20} MiB, which is past", "prompt_logprobs")
        if request.logprobs:
            tokens = echoed + request.choices * (max_tokens or 1)
            size = tokens * (1 + request.sampling.top_logprobs) * self._choices.logprob_bytes
            if size > MAX_REPLY_BYTES:
                raise reply_too_large(f"could take {size >> 20} MiB, which is past", "logprobs")
        elif echoed > MAX_REPLY_BYTES:  # a token is a byte or more
            raise reply_too_large("would pass", "echo")

    def _chunk(self, choices: list[Any], usage: Usage | UnsetType = UNSET) -> bytes:
        kind = self._choices.chunk_object
        return encode(Completion(self._id, kind, self._created, self._model, choices, usage))

    def _usage(self, changed: int | None = None) -> Usage:
        prompt, cached, generated = self._output.count_tokens(changed)
        return Usage(prompt, generated, prompt + generated, PromptTokensDetails(cached))
