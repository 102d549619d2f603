"""A job's way through the engine, to a plain reply or to chunks."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Any

from ..engine.client import Engine
from ..engine.messages import Output
from ..text.vocabulary import Vocabulary
from .answer import Answer, Part, join
from .choices import ChatChoices, TextChoices
from .job import Job
from .metrics import Meter, Metrics
from .record import Record
from .requests import ChatRequest, GenerationRequest
from .responses import Completion, PromptTokensDetails, Usage

Parts = AsyncGenerator[tuple[int, Part]]  # each with the index of its choice


class Reply:
    """Read once, by `whole` or by `chunks`. The engine works on it only while it is being read."""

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

    async def whole(self) -> Completion[Any]:
        parts: list[list[Part]] = [[] for _ in self._answers]
        try:
            async for index, part in self._all_parts():
                parts[index].append(part)
        finally:
            self._note_outcome()
        choices = [self._choices.whole(index, join(each)) for index, each in enumerate(parts)]
        kind = self._choices.whole_object
        return Completion(self._id, kind, self._created, self._model_name, choices, self._usage())

    async def chunks(self) -> AsyncGenerator[Completion[Any]]:
        """Closing this generator cancels the work."""
        head = (self._id, self._choices.chunk_object, self._created, self._model_name)
        options = self.request.stream_options
        first = [True] * len(self._answers)
        try:
            async with aclosing(self._all_parts()) as parts:
                async for index, part in parts:
                    chunk = Completion(*head, [self._choices.chunk(index, part, first=first[index])])
                    first[index] = False
                    if options.continuous_usage_stats:
                        chunk.usage = self._usage()
                    yield chunk
        finally:
            self._note_outcome()
        if options.include_usage:
            yield Completion(*head, [], self._usage())

    def _all_parts(self) -> Parts:
        streams = [self._parts(index) for index in range(len(self._answers))]
        return streams[0] if len(streams) == 1 else _interleave(streams)

    async def _parts(self, index: int) -> Parts:
        job, answer = self._job, self._answers[index]
        prompt = answer.prompt
        if not prompt.max_tokens and not job.scores(prompt):  # nothing to compute
            for part in answer.feed(Output(0, finish="length")):
                yield index, part
            return
        generation = self._engine.generate(
            prompt.ids,
            max_tokens=prompt.max_tokens,
            sampling=job.sampling_of(index),
            stop_ids=job.stop_ids,
            score_prompt=job.scores(prompt),
            grammar=job.grammar.text if job.grammar else None,
            logit_bias=job.logit_bias,
            min_tokens=job.min_tokens,
        )
        meter = Meter(self._metrics, self.record.arrived, len(prompt.ids))
        try:
            async for output in generation:
                meter.saw(output)
                for part in answer.feed(output):
                    yield index, part
                if answer.finish:
                    return
        finally:  # a stop string, a lost client or a cancel; nothing here may wait
            generation.cancel()
            meter.close(answer.finish, prompt.max_tokens)

    def _usage(self) -> Usage:
        """A prompt counts once, however many times it is answered."""
        firsts = self._answers[:: self._job.samples]
        prompt_tokens = sum(len(answer.prompt.ids) for answer in firsts)
        new_tokens = sum(answer.new_tokens for answer in self._answers)
        details = PromptTokensDetails(sum(answer.cached_tokens for answer in firsts))
        return Usage(prompt_tokens, new_tokens, prompt_tokens + new_tokens, details)

    def _note_outcome(self) -> None:
        usage = self._usage()
        self.record.notes |= {
            "prompt_tokens": usage.prompt_tokens,
            "cached_tokens": usage.prompt_tokens_details.cached_tokens,
            "new_tokens": usage.completion_tokens,
            "finish": ",".join(sorted({answer.finish or "none" for answer in self._answers})),
        }


async def _interleave(streams: list[Parts]) -> Parts:
    """Parts as they come. The first error ends them all."""
    arrivals: asyncio.Queue[tuple[int, Part] | Exception] = asyncio.Queue(len(streams))

    async def forward(stream: Parts) -> None:
        try:
            async with aclosing(stream):
                async for item in stream:
                    await arrivals.put(item)
        except Exception as error:
            await arrivals.put(error)

    tasks = [asyncio.create_task(forward(stream)) for stream in streams]
    try:
        unfinished = len(streams)
        while unfinished:
            item = await arrivals.get()
            if isinstance(item, Exception):
                raise item
            unfinished -= item[1].finish is not None
            yield item
    finally:
        for task in tasks:
            task.cancel()
