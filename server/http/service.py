"""From a request's body to its reply: the one path that plain HTTP, SSE and WebSocket share."""

from __future__ import annotations

import asyncio
import secrets
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

import msgspec
from msgspec import UNSET, UnsetType

from ..engine.client import Engine
from ..engine.messages import Output
from ..text.tokenizer import Tokenizer
from .answer import Answer, Part, join
from .choices import ChatChoices, Choice, Choices
from .job import Job, make_job
from .requests import ChatRequest, Request, RequestReader, RequestType

# A body up to this size is tokenized in less time than it takes to hand it to a thread and get it back.
INLINE_BYTES = 8 << 10


class Usage(msgspec.Struct):
    prompt_tokens: int
    completion_tokens: int
    total_tokens: int


class Completion(msgspec.Struct):
    """A plain reply or one chunk of a stream, for either route."""

    id: str
    object: str
    created: int
    model: str
    choices: list[Choice]
    usage: Usage | UnsetType = UNSET


class Service:
    """A loaded model under its served name."""

    def __init__(self, name: str, tokenizer: Tokenizer, engine: Engine) -> None:
        self.name = name
        self.tokenizer = tokenizer
        self.engine = engine
        self.created = int(time.time())
        self.max_body_bytes = (4 << 20) + 32 * engine.ready.session_len
        self._reader = RequestReader()

    async def accept(self, body: dict[str, Any], shape: RequestType, body_bytes: int) -> Reply:
        """Every fault in a request is an `ApiError` here, before a byte is sent or the engine is asked."""
        request = self._reader.read(body, shape)
        if body_bytes <= INLINE_BYTES:
            job = make_job(request, self.tokenizer, self.engine.ready)
        else:
            job = await asyncio.to_thread(make_job, request, self.tokenizer, self.engine.ready)
        return Reply(self, request, job)


class Reply:
    """Read once, by `whole` or by `chunks`. The engine works on it only while it is being read."""

    def __init__(self, service: Service, request: Request, job: Job) -> None:
        vocabulary = service.tokenizer.vocabulary
        writer = ChatChoices if isinstance(request, ChatRequest) else Choices
        self.request = request
        self._service = service
        self._job = job
        self._answer = Answer(job, vocabulary)
        self._choices = writer(vocabulary.pieces, logprobs=job.logprobs, token_ids=request.return_token_ids)
        self._id = f"{writer.id_prefix}-{secrets.token_hex(12)}"
        self._created = int(time.time())

    async def whole(self) -> Completion:
        choice = self._choices.whole(join([part async for part in self._parts()]))
        kind = self._choices.whole_object
        return Completion(self._id, kind, self._created, self._service.name, [choice], self._usage())

    async def chunks(self) -> AsyncGenerator[Completion]:
        """Closing this generator cancels the work."""
        head = (self._id, self._choices.chunk_object, self._created, self._service.name)
        first = True
        async with aclosing(self._parts()) as parts:
            async for part in parts:
                yield Completion(*head, [self._choices.chunk(part, first=first)])
                first = False
        if self.request.stream_options.include_usage:
            yield Completion(*head, [], self._usage())

    async def _parts(self) -> AsyncGenerator[Part]:
        job = self._job
        if not job.max_tokens and not job.score_prompt:  # nothing to compute
            for part in self._answer.feed(Output(0, finish="length")):
                yield part
            return
        generation = self._service.engine.generate(
            job.prompt,
            max_tokens=job.max_tokens,
            sampling=job.sampling,
            stop_ids=job.stop_ids,
            score_prompt=job.score_prompt,
        )
        try:
            async for output in generation:
                for part in self._answer.feed(output):
                    yield part
                if self._answer.finished:
                    return
        finally:  # a stop string, a lost client or a cancel; nothing here may wait
            generation.cancel()

    def _usage(self) -> Usage:
        prompt_tokens, new_tokens = len(self._job.prompt), self._answer.new_tokens
        return Usage(prompt_tokens, new_tokens, prompt_tokens + new_tokens)
