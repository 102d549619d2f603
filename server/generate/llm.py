"""A loaded model, as every API and `pipeline` use it: a request goes in, and a stream comes out."""

from __future__ import annotations

import logging
import sys
import time
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import TypeVar

from ..engine.ipc.client import Engine
from ..engine.ipc.messages import cache_scope
from ..limits import BODY_BYTES, BODY_BYTES_PER_TOKEN, IMAGE_BODY_BYTES, MAX_LOGGED_FIELDS
from ..pacer import Pacer
from ..text.grammar.check import GrammarChecker, GrammarRefused
from .context import RequestContext
from .errors import RequestError
from .inputs import InputProcessor
from .names import ModelNames
from .prepare import prepare
from .request import GenerationRequest, ImageInput
from .stats import RequestStats
from .stream import OutputStream
from .workers import Workers

log = logging.getLogger(__name__)

_Result = TypeVar("_Result")

TOKEN_BYTES = 8  # of a waiting prompt: its id in the front process, and again in the engine process


class AsyncLLM:
    """For one event loop. Every fault in a request is a `RequestError`."""

    def __init__(
        self,
        names: Sequence[str],
        processor: InputProcessor,
        engine: Engine,
        unlisted: Sequence[str] = (),
        adapters: Iterable[str] = (),
    ) -> None:
        self.names = list(dict.fromkeys(names))  # of the base model; its replies carry the first
        self.models = ModelNames(names, unlisted, adapters)
        self.processor, self.engine = processor, engine
        self.session_len = engine.ready.session_len
        self.created = int(time.time())
        self.stats, self.workers = RequestStats(), Workers()
        self._max_text_bytes = BODY_BYTES + BODY_BYTES_PER_TOKEN * self.session_len
        self.max_body_bytes = self._max_text_bytes + (IMAGE_BODY_BYTES if processor.is_multimodal else 0)
        self._grammars = GrammarChecker()
        self._output_pacer = Pacer()  # not the workers', so that new requests do not hold up running ones
        self._unknown_fields: set[str] = set()

    async def generate(self, request: GenerationRequest, context: RequestContext) -> OutputStream:
        """Make every check, the cheapest first. The engine gets nothing until the stream is read."""
        ticket, conversation, model = context.ticket, request.conversation, self.models.find(request.model)
        if request.model in self.models.adapters:
            context.log_fields["adapter"] = model.name
        if request.embed and not self.processor.config.pooling:
            raise RequestError("This server generates text. For embeddings, start one with --task embed.")
        if self.processor.config.pooling and not request.embed:
            raise RequestError(
                "This server gives embeddings: use /v1/embeddings, or start it with --task generate."
            )
        prompts = len(request.inputs) if isinstance(request.inputs, Sequence) else 1
        ticket.hold_sequences(prompts, request.sampling.n)
        scope = cache_scope(context.caller, request.cache_salt)
        sources = conversation.images() if conversation else []
        images = await self.processor.open_images(sources, context.caller, scope)
        task = partial(prepare, request, self.processor, self.session_len, images)
        prepared = await self.tokenize(task, context, sources)
        # Of the parsed body, only the tools are kept from here on.
        kept = ticket.bytes if prepared.tool_use else context.body_bytes
        ticket.hold_bytes(max(kept, TOKEN_BYTES * prepared.prompt_tokens))
        if prepared.grammar:
            try:
                prepared.grammar = await self._grammars.check(prepared.grammar, context.caller, scope)
            except GrammarRefused as refusal:
                raise _unenforceable(refusal, request, has_tools=bool(prepared.tool_use)) from None
        await self.processor.check_images(images)
        await self.workers.pacer.spend(context.caller + b"start", 10 * prepared.choices)
        return OutputStream(prepared, model, context, self.engine, self.stats, self._output_pacer)

    async def count_tokens(self, request: GenerationRequest, context: RequestContext) -> int:
        """Of the prompt that `generate` would make, even if that would not fit the session."""
        sources = request.conversation.images() if request.conversation else []
        scope = cache_scope(context.caller, request.cache_salt)
        images = await self.processor.open_images(sources, context.caller, scope)
        task = partial(prepare, request, self.processor, sys.maxsize, images)
        return (await self.tokenize(task, context, sources)).prompt_tokens

    async def parse(self, task: Callable[[], _Result], context: RequestContext) -> _Result:
        """Run a task that translates a body, on a thread if the body is large."""
        return await self.workers.parse(task, context.body_bytes, context.caller + b"translate")

    async def tokenize(
        self, task: Callable[[], _Result], context: RequestContext, images: Sequence[ImageInput] = ()
    ) -> _Result:
        """Run a task that uses the tokenizer, on a thread if the body is large. It may be run twice."""
        size = context.body_bytes
        text_bytes = size - sum(len(image.source) for image in images if isinstance(image.source, str))
        if text_bytes > self._max_text_bytes:
            reason = f"Without its images, the body is larger than the limit of {self._max_text_bytes} bytes."
            raise RequestError(reason, status=413)
        return await self.workers.tokenize(task, size, text_bytes, context.caller)

    def log_unknown_field(self, name: str) -> None:
        """Only the first time that it is sent."""
        if name not in self._unknown_fields and len(self._unknown_fields) < MAX_LOGGED_FIELDS:
            self._unknown_fields.add(name)
            log.info("ignoring the unknown request field %a", name)

    async def close(self) -> None:
        """End the engine process. Open requests end with an error."""
        await self.engine.close()
        self._grammars.close()


def _unenforceable(refusal: GrammarRefused, request: GenerationRequest, *, has_tools: bool) -> RequestError:
    """A fault of the whole grammar, such as its size, is the tools' if there are any."""
    tool = refusal.constraint and refusal.constraint.tool
    param = request.param("tools" if tool or (has_tools and not refusal.constraint) else "constraint")
    subject = f"The parameters of {tool!r}" if tool else f"`{param}`"
    return RequestError(f"{subject} cannot be enforced: {refusal}", param=param)
