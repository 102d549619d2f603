"""From a request's body to its reply: the one path that plain HTTP, SSE and WebSocket share."""

from __future__ import annotations

import gc
import sys
import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar

from msgspec import UNSET

from ..api.openai.errors import ApiError
from ..api.openai.fields import RequestReader
from ..api.openai.requests import DetokenizeRequest, GenerationRequest, Request, RequestType, TokenizeRequest
from ..api.openai.responses import Detokenized, ModelCard, ModelList, Tokenized
from ..api.openai.tokens import detokenize, tokenize
from ..engine.ipc.client import Engine
from ..engine.ipc.messages import cache_scope
from ..http.body import parsed_bytes, read_object
from ..http.metrics import Metrics
from ..http.record import Record
from ..http.workers import Workers
from ..limits import BODY_BYTES, BODY_BYTES_PER_TOKEN, LARGE_TEXT_BYTES, TOKENIZER_THREADS
from ..pacer import Pacer
from ..text.grammar.check import GrammarChecker, GrammarRefused
from ..text.grammar.lark import Grammar
from ..text.templates.allowance import NotQuick, quickly
from .job import Job, make_job, salt_of
from .model import Model, url_bytes
from .reply import Reply

_Request = TypeVar("_Request", bound=Request)
_Result = TypeVar("_Result")

# A body up to this size is tokenized in less time than it takes to hand it to a thread and get it back.
INLINE_BYTES = 8 << 10
INLINE_SECONDS = 0.02  # a chat template that takes longer even so is started again, on a thread
INLINE_PARSE_BYTES = 64 << 10
TOKEN_BYTES = 8  # of a waiting prompt: its id in the front, and again in the engine


def tune_collector() -> None:
    """For a process that has finished loading, and will now hold thousands of requests' objects.

    Otherwise Python would walk all of them, and every module, again and again, and hold up each stream.
    And the loop would wait 5 ms for a busy thread to give up the interpreter lock, at each of its events.
    """
    gc.freeze()
    gc.set_threshold(50_000)
    sys.setswitchinterval(0.001)


class Service:
    """A loaded model under its served names. Every fault in a request is an `ApiError` from here.

    Each stage of a request takes turns in a line of its own. In one line, all of a burst would be parsed
    before any was tokenized, and a parsed body takes the most memory.
    """

    def __init__(self, names: Sequence[str], model: Model, engine: Engine) -> None:
        """Replies carry the first of the names."""
        self.model = model
        self.engine = engine
        self.metrics = Metrics(names[0], engine)
        self._max_text_bytes = BODY_BYTES + BODY_BYTES_PER_TOKEN * engine.ready.session_len
        self.max_body_bytes = self._max_text_bytes + model.image_bytes
        self._names = list(dict.fromkeys(names))
        self._accepted_names = {"", *names, *(PurePosixPath(name).name for name in names)}
        self._created = int(time.time())
        self._reader = RequestReader(model.defaults)
        self._grammars = GrammarChecker()
        self._parser = Workers(1, "parser")
        self._tokenizers, self._large_tokenizer = Workers(TOKENIZER_THREADS, "tokenizer"), Workers(1, "large")
        self._intake, self._replies = Pacer(), Pacer()  # apart, so that new requests do not hold up old ones

    def close(self) -> None:
        self._grammars.close()

    def models(self) -> ModelList:
        return ModelList(data=[self.card(name) for name in self._names])

    def card(self, name: str) -> ModelCard:
        self._check_name(name)
        return ModelCard(
            id=name,
            created=self._created,
            max_model_len=self.engine.ready.session_len,
            input_modalities=["text", "image"] if self.model.sees else UNSET,
        )

    async def parse(self, data: bytes, caller: bytes) -> tuple[dict[str, Any], int]:
        """A body, and about how much memory it takes."""
        return await self._parse(
            lambda: (read_object(data), parsed_bytes(data)), len(data), caller + b"parse"
        )

    async def accept(self, body: dict[str, Any], shape: RequestType, size: int, record: Record) -> Reply:
        """Nothing has been sent, and the engine has not been asked, until the reply is read."""
        return self.reply(*await self.prepare(body, shape, size, record), record)

    async def prepare(
        self, body: dict[str, Any], shape: RequestType, size: int, record: Record
    ) -> tuple[GenerationRequest, Job]:
        """Every check, the cheapest first. `size` is that of the body, in bytes."""
        request = await self._read(body, shape, size, record)
        scope = cache_scope(record.caller, salt_of(request))
        images = await self.model.open_images(request, record.caller, scope)
        job = await self.work(partial(make_job, images=images), request, size, record)
        if place := record.place:  # of the parsed body, the job keeps only the tools
            tokens = sum(len(prompt.ids) for prompt in job.prompts)
            place.hold_bytes(max(place.bytes if job.tool_use else size, TOKEN_BYTES * tokens))
        if job.grammar:
            param = "tools" if job.tool_use else "response_format"
            job.grammar = await self._check(job.grammar, param, record.caller, scope)
        await self.model.check_images(images)
        await self._intake.spend(record.caller + b"start", 10 * len(job.prompts) * job.n)
        return request, job

    def reply(self, request: GenerationRequest, job: Job, record: Record) -> Reply:
        return Reply(
            request,
            job,
            record,
            model_name=self._names[0],
            vocabulary=self.model.tokenizer.vocabulary,
            engine=self.engine,
            metrics=self.metrics,
            pacer=self._replies,
        )

    async def tokenize(self, body: dict[str, Any], size: int, record: Record) -> Tokenized:
        request = await self._read(body, TokenizeRequest, size, record)
        images = await self.model.open_images(request, record.caller, cache_scope(record.caller, b""))
        return await self.work(partial(tokenize, images=images), request, size, record)

    async def detokenize(self, body: dict[str, Any], size: int, record: Record) -> Detokenized:
        return await self.work(
            detokenize, await self._read(body, DetokenizeRequest, size, record), size, record
        )

    def read(self, body: dict[str, Any], shape: type[_Request]) -> _Request:
        request = self._reader.read(body, shape)
        self._check_name(request.model)
        return request

    def _check_name(self, name: str) -> None:
        if name not in self._accepted_names:
            raise ApiError(
                f"There is no model {name[:200]!r}. This server has {self._names[0]!r}; "
                "--model-name gives it other names.",
                status=404,
                param="model",
                code="model_not_found",
            )

    async def work(
        self, task: Callable[[_Request, Model, int], _Result], request: _Request, size: int, record: Record
    ) -> _Result:
        """`task(request, model, session_len)`, on a thread if it may be slow. It can be run twice."""
        text_bytes = size - url_bytes(request) if size > LARGE_TEXT_BYTES else size
        if text_bytes > self._max_text_bytes:
            raise ApiError(
                f"Without its images, the body is larger than the limit of {self._max_text_bytes} bytes.",
                status=413,
            )
        call = partial(task, request, self.model, self.engine.ready.session_len)
        try:
            if size <= INLINE_BYTES:
                await self._intake.spend(record.caller + b"work", 200 + size // 4)
                with suppress(NotQuick), quickly(INLINE_SECONDS):
                    return call()
            workers = self._large_tokenizer if text_bytes > LARGE_TEXT_BYTES else self._tokenizers
            return await workers.run(record.caller, call)
        except RecursionError:  # the decoder allowed it, with less on the stack
            raise ApiError("The body is nested too deeply.") from None

    async def _read(self, body: dict[str, Any], shape: type[_Request], size: int, record: Record) -> _Request:
        return await self._parse(partial(self.read, body, shape), size, record.caller + b"read")

    async def _parse(self, task: Callable[[], _Result], size: int, line: bytes) -> _Result:
        if size > INLINE_PARSE_BYTES:
            return await self._parser.run(line, task)
        await self._intake.spend(line, 20 + size // 32)
        return task()

    async def _check(self, grammar: Grammar, param: str, caller: bytes, scope: bytes) -> Grammar:
        """The grammar for the engine. `param` takes the blame for a fault of the whole, such as its size."""
        try:
            return await self._grammars.check(grammar, caller, scope)
        except GrammarRefused as refusal:
            if culprit := refusal.constraint:
                param = "tools" if culprit.tool else "response_format"
            subject = f"The parameters of {culprit.tool!r}" if culprit and culprit.tool else f"`{param}`"
            raise ApiError(f"{subject} cannot be enforced: {refusal}", param=param) from None
