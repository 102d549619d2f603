"""From a request's body to its reply: the one path that plain HTTP, SSE and WebSocket share."""

from __future__ import annotations

import asyncio
import gc
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import partial
from pathlib import PurePosixPath
from typing import Any, TypeVar

from msgspec import UNSET

from ..engine.client import Engine
from ..limits import BODY_BYTES, BODY_BYTES_PER_TOKEN, TOKENIZER_THREADS
from ..text.allowance import NotQuick, quickly
from ..text.grammar import Grammar
from ..text.grammar_check import GrammarChecker, GrammarRefused
from .errors import ApiError
from .fields import RequestReader
from .job import Job, make_job
from .metrics import Metrics
from .model import Model, url_bytes
from .record import Record
from .reply import Reply
from .requests import DetokenizeRequest, GenerationRequest, Request, RequestType, TokenizeRequest
from .responses import Detokenized, ModelCard, ModelList, Tokenized
from .tokens import detokenize, tokenize

_Request = TypeVar("_Request", bound=Request)
_Result = TypeVar("_Result")

# A body up to this size is tokenized in less time than it takes to hand it to a thread and get it back.
INLINE_BYTES = 8 << 10
INLINE_SECONDS = 0.02  # a chat template that takes longer even so is started again, on a thread


def tune_collector() -> None:
    """For a process that has finished loading, and will now hold thousands of requests' objects.

    Otherwise Python would walk all of them, and every module, again and again, and hold up each stream.
    """
    gc.freeze()
    gc.set_threshold(50_000)


class Service:
    """A loaded model under its served names. Every fault in a request is an `ApiError` from here."""

    def __init__(self, names: Sequence[str], model: Model, engine: Engine) -> None:
        """Replies carry the first of the names."""
        self.model = model
        self.engine = engine
        self.metrics = Metrics(names[0], engine)
        self._max_text_bytes = BODY_BYTES + BODY_BYTES_PER_TOKEN * engine.ready.session_len
        self.max_body_bytes = self._max_text_bytes + model.picture_bytes
        self._names = list(dict.fromkeys(names))
        self._accepted_names = {"", *names, *(PurePosixPath(name).name for name in names)}
        self._created = int(time.time())
        self._reader = RequestReader(model.defaults)
        self._grammars = GrammarChecker()
        self._threads = ThreadPoolExecutor(TOKENIZER_THREADS, "tokenizer")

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

    async def accept(self, body: dict[str, Any], shape: RequestType, size: int, record: Record) -> Reply:
        """Nothing has been sent, and the engine has not been asked, until the reply is read."""
        return self.reply(*await self.prepare(body, shape, size, record), record)

    async def prepare(
        self, body: dict[str, Any], shape: RequestType, size: int, record: Record | None = None
    ) -> tuple[GenerationRequest, Job]:
        """Every check, the cheapest first. `size` is that of the body, in bytes."""
        request = self.read(body, shape)
        pictures = await self.model.open_pictures(request)
        job = await self.work(partial(make_job, pictures=pictures), request, size)
        if job.grammar:
            await self._check(job.grammar, "tools" if job.tool_use else "response_format")
        await self.model.check_pictures(pictures)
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
        )

    async def tokenize(self, body: dict[str, Any], size: int, record: Record | None = None) -> Tokenized:
        request = self.read(body, TokenizeRequest)
        pictures = await self.model.open_pictures(request)
        return await self.work(partial(tokenize, pictures=pictures), request, size)

    async def detokenize(self, body: dict[str, Any], size: int, record: Record | None = None) -> Detokenized:
        return await self.work(detokenize, self.read(body, DetokenizeRequest), size)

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
        self,
        task: Callable[[_Request, Model, int], _Result],
        request: _Request,
        size: int,
        record: Record | None = None,
    ) -> _Result:
        """`task(request, model, session_len)`, on a thread if it may be slow. It can be run twice."""
        if size > self._max_text_bytes and size - url_bytes(request) > self._max_text_bytes:
            raise ApiError(
                f"Without its images, the body is larger than the limit of {self._max_text_bytes} bytes.",
                status=413,
            )
        arguments = (request, self.model, self.engine.ready.session_len)
        try:
            if size <= INLINE_BYTES:
                with suppress(NotQuick), quickly(INLINE_SECONDS):
                    return task(*arguments)
            return await asyncio.get_running_loop().run_in_executor(self._threads, task, *arguments)
        except RecursionError:  # the decoder allowed it, with less on the stack
            raise ApiError("The body is nested too deeply.") from None

    async def _check(self, grammar: Grammar, param: str) -> None:
        """`param` takes the blame for a fault of the whole, such as its size."""
        try:
            await self._grammars.check(grammar)
        except GrammarRefused as refusal:
            if culprit := refusal.constraint:
                param = "tools" if culprit.tool else "response_format"
            subject = f"The parameters of {culprit.tool!r}" if culprit and culprit.tool else f"`{param}`"
            raise ApiError(f"{subject} cannot be enforced: {refusal}", param=param) from None
