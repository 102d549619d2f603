"""A job's way through the engine, to a plain reply or to chunks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.json import encode

from ..engine.client import Engine
from ..engine.messages import Output, View
from ..text.vocabulary import Vocabulary
from .answer import Answer, Part, join
from .choices import ChatChoices, TextChoices
from .errors import ApiError
from .job import Job
from .metrics import Meter, Metrics
from .record import Record
from .requests import ChatRequest, GenerationRequest
from .responses import Completion, PromptTokensDetails, Usage

Send = Callable[[bytes], Awaitable[None]]  # takes a chunk, as JSON
Deliver = Callable[[int, Part], Awaitable[None]]  # takes the index of a choice, and its next part

_BLANK = "\0"  # marks where the text goes in a chunk


class Reply:
    """Read once, by `whole`, `stream` or `run`. The engine works on it only while it is being read."""

    def __init__(
        self,
        request: GenerationRequest,
        job: Job,
        record: Record,
        *,
        model_name: str,
        vocabulary: Vocabulary,
        engine: Engine,
        metrics: Metrics,
    ) -> None:
        self.request = request
        self.record = record
        self._job = job
        self._model_name = model_name
        self._engine = engine
        self._metrics = metrics
        self._answers = [Answer(job, each, vocabulary) for each in job.prompts for _ in range(job.samples)]
        writer = ChatChoices if isinstance(request, ChatRequest) else TextChoices
        self._choices = writer(vocabulary.pieces, logprobs=job.logprobs, token_ids=request.return_token_ids)
        self._id = f"{writer.id_prefix}-{record.id}"
        self._created = int(time.time())
        self._prompt_tokens = sum(len(prompt.ids) for prompt in job.prompts)
        self._new_tokens = self._cached_tokens = 0
        self._counted = [(0, 0)] * len(self._answers)  # each choice's part of those two

    async def whole(self) -> Completion[Any]:
        parts: list[list[Part]] = [[] for _ in self._answers]

        async def keep(index: int, part: Part) -> None:
            parts[index].append(part)

        await self.run(keep)
        choices = [self._choices.whole(index, join(each)) for index, each in enumerate(parts)]
        kind = self._choices.whole_object
        return Completion(self._id, kind, self._created, self._model_name, choices, self.usage())

    async def stream(self, send: Send) -> None:
        """Choices send at the same time, and are only ever cancelled together."""
        job, options = self._job, self.request.stream_options
        reusable = not (job.logprobs or self.request.return_token_ids or options.continuous_usage_stats)
        begun: set[int] = set()
        # Most chunks differ only in their text, so the bytes on either side of it are kept, for each choice.
        text_frames: dict[int, list[bytes]] = {}
        reasoning_frames: dict[int, list[bytes]] = {}

        def send_part(index: int, part: Part) -> Awaitable[None]:
            first = index not in begun
            if reusable and not (first or part.finish or part.calls):
                frames = reasoning_frames if part.reasoning else text_frames
                if index not in frames:
                    frames[index] = self._frame(
                        index, Part(reasoning=_BLANK) if part.reasoning else Part(_BLANK)
                    )
                return send(encode(part.reasoning or part.text).join(frames[index]))
            begun.add(index)
            choice = self._choices.chunk(index, part, first=first)
            return send(self._chunk([choice], self.usage(index) if options.continuous_usage_stats else UNSET))

        await self.run(send_part)
        if options.include_usage:
            await send(self._chunk([], self.usage()))

    def _frame(self, index: int, blank: Part) -> list[bytes]:
        """A chunk's bytes before its text, and after."""
        return self._chunk([self._choices.chunk(index, blank, first=False)]).rsplit(encode(_BLANK), 1)

    def _chunk(self, choices: list[Any], usage: Usage | UnsetType = UNSET) -> bytes:
        kind = self._choices.chunk_object
        return encode(Completion(self._id, kind, self._created, self._model_name, choices, usage))

    async def run(self, deliver: Deliver) -> None:
        """The first error ends all the choices.

        Even a lone choice has a task, so that waking it does not pass through every caller's frame.
        """
        tasks = [asyncio.create_task(self._answer(index, deliver)) for index in range(len(self._answers))]
        try:
            await (asyncio.gather(*tasks) if len(tasks) > 1 else tasks[0])
        finally:
            for task in tasks:
                task.cancel()
            self._note_outcome()

    async def _answer(self, index: int, deliver: Deliver) -> None:
        job, answer = self._job, self._answers[index]
        prompt = answer.prompt
        if not prompt.max_tokens and not job.scores(prompt):  # nothing to compute
            for part in answer.feed(Output(0, finish="length")):
                await deliver(index, part)
            return
        async with job.views() as views:
            await self._generate(index, views, deliver)

    async def _generate(self, index: int, views: tuple[View, ...], deliver: Deliver) -> None:
        job, answer = self._job, self._answers[index]
        prompt = answer.prompt
        generation = self._engine.generate(
            prompt.ids,
            max_tokens=prompt.max_tokens,
            sampling=job.sampling_of(index),
            stop_ids=job.stop_ids,
            score_prompt=job.scores(prompt),
            grammar=job.grammar.text if job.grammar else None,
            logit_bias=job.logit_bias,
            min_tokens=job.min_tokens,
            views=views,
        )
        meter = Meter(self._metrics, self.record.arrived, len(prompt.ids))
        try:
            async for output in generation:
                meter.saw(output)
                for part in answer.feed(output):
                    await deliver(index, part)
                if answer.finish:
                    return
                if output.finish == "error":
                    raise ApiError(output.error or "The engine failed.", status=500)
        finally:  # a stop string, a lost client or a cancel; nothing here may wait
            generation.cancel()
            meter.close(answer.finish, prompt.max_tokens)

    def usage(self, changed: int | None = None) -> Usage:
        """A prompt counts once, however many times it is answered. `changed` is the only choice with news."""
        for index in range(len(self._answers)) if changed is None else (changed,):
            answer, (new, cached) = self._answers[index], self._counted[index]
            self._counted[index] = answer.new_tokens, 0 if index % self._job.samples else answer.cached_tokens
            self._new_tokens += answer.new_tokens - new
            self._cached_tokens += self._counted[index][1] - cached
        prompt, new = self._prompt_tokens, self._new_tokens
        return Usage(prompt, new, prompt + new, PromptTokensDetails(self._cached_tokens))

    def _note_outcome(self) -> None:
        usage = self.usage()
        self.record.notes |= {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.prompt_tokens_details.cached_tokens,
            "new_tokens": usage.completion_tokens,
            "finish": ",".join(sorted({answer.finish or "none" for answer in self._answers})),
        }
