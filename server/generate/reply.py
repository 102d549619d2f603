"""A job's way through the engine, to a plain reply or to chunks."""

from __future__ import annotations

import time
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import UNSET, UnsetType
from msgspec.json import encode

from ..api.openai.choices import ChatChoices, TextChoices
from ..api.openai.errors import ApiError
from ..api.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from ..api.openai.responses import Completion, PromptTokensDetails, Usage
from ..api.openai.whole import GAP, Fragments, WholeChoice, splice
from ..engine.ipc.client import Engine, Generation, hold_freely
from ..engine.ipc.messages import GRAMMAR_FAILED, ImageTile, Output, PackedPrompt
from ..http.admission import reply_too_large
from ..http.metrics import Meter, Metrics
from ..http.record import Record
from ..limits import MAX_REPLY_BYTES
from ..pacer import Pacer
from ..text.tokenizer.vocabulary import Vocabulary
from .answer import Answer
from .echo import Echo
from .job import Job
from .parts import Part

Send = Callable[[bytes], Awaitable[None]]  # takes a chunk, as JSON
Deliver = Callable[[int, Part], Awaitable[None]]  # takes the index of a choice, and its next part

SLICE_MICROSECONDS = 1000  # of work, between one turn at the pacer and the next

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
        pacer: Pacer,
    ) -> None:
        """The request itself is not kept, as its prompt can take many times the job's memory."""
        self.streams = request.stream
        self.record = record
        self._job, self._options, self._max_tokens = job, request.stream_options, _max_tokens(request)
        self._model_name, self._vocabulary = model_name, vocabulary
        self._engine, self._metrics, self._pacer = engine, metrics, pacer
        self._hold = record.place.hold_reply if record.place else hold_freely
        self._answers: list[Answer | None] = [None] * (len(job.prompts) * job.n)  # made as they begin
        self._echoes: dict[int, Echo] = {}  # by prompt
        writer = ChatChoices if isinstance(request, ChatRequest) else TextChoices
        self._choices = writer(vocabulary.pieces, logprobs=job.logprobs, token_ids=request.return_token_ids)
        self._id = f"{writer.id_prefix}-{record.id}"
        self._created = int(time.time())
        self._prompt_tokens = sum(len(prompt.ids) for prompt in job.prompts)
        self._new_tokens = self._cached_tokens = 0
        self._counted = [(0, 0)] * len(self._answers)  # each choice's part of those two
        self._unpaid = 0  # microseconds of work since its last turn at the pacer

    async def whole(self) -> Fragments:
        self._check_size()
        kept = {index: WholeChoice(self._choices, self._hold) for index in range(len(self._answers))}

        async def keep(index: int, part: Part) -> None:
            kept[index].add(part)

        await self.run(keep)
        choices = []
        for index in range(len(kept)):
            if self._owe(20 + kept[index].text_bytes // 256):
                await self._pay()
            choices.append(kept.pop(index).fragments(index))
        kind, gaps = self._choices.whole_object, [GAP] * len(choices)
        return splice(
            Completion(self._id, kind, self._created, self._model_name, gaps, self.usage()), choices
        )

    def _check_size(self) -> None:
        """Refuse at once a plain reply that its own numbers put past the limit."""
        if (job := self._job).logprobs:
            echoed = job.n * self._prompt_tokens if job.echo else 0
            tokens = echoed + len(self._answers) * (self._max_tokens or 1)
            size = tokens * (1 + job.sampling.top_logprobs) * self._choices.logprob_bytes
            if size > MAX_REPLY_BYTES:
                raise reply_too_large(f"could take {size >> 20} MiB, which is past", "logprobs")
        elif job.echo and job.n * self._prompt_tokens > MAX_REPLY_BYTES:  # a token is a byte or more
            raise reply_too_large("would pass", "echo")

    async def stream(self, send: Send) -> None:
        options = self._options
        reusable = not (self._choices.has_token_lists or options.continuous_usage_stats)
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
        """The first error ends all the choices."""
        job = self._job
        try:
            if any(prompt.max_tokens or job.scores(prompt) for prompt in job.prompts):
                async with job.tiles() as tiles:
                    await self._generate(tiles, deliver)
            for index, answer in enumerate(self._answers):
                if answer is None:  # it has no tokens to compute
                    await self._feed(index, Output(0, finish="length"), deliver)
        finally:
            self._note_outcome()

    async def _generate(self, tiles: tuple[ImageTile, ...], deliver: Deliver) -> None:
        job = self._job
        n = job.n if job.prompts[0].max_tokens else 1  # a prompt is scored only once
        generation = self._ask(tiles, n)
        prompts = [prompt for prompt in job.prompts for _ in range(n)]
        meters = {n: Meter(self._metrics, self.record.arrived, len(p.ids)) for n, p in enumerate(prompts)}
        try:
            async for output in generation:
                choice = output.choice
                if choice in meters:
                    meters[choice].saw(output)
                    answer = await self._feed(choice * (job.n // n), output, deliver)
                    if answer.finish:  # a stop string comes before the engine's own end
                        generation.cancel(choice)
                        meters.pop(choice).close(answer.finish, answer.prompt.max_tokens)
                        if not meters:
                            return
                        continue
                if output.finish == "error":
                    error = output.error or "The engine failed."
                    raise ApiError(error, status=400 if error.startswith(GRAMMAR_FAILED) else 500)
        finally:  # an error, a lost client or a cancel; nothing here may wait
            generation.cancel()
            for meter in meters.values():
                meter.close(None, 0)

    def _ask(self, tiles: tuple[ImageTile, ...], n: int) -> Generation:
        job = self._job
        first, *others = job.prompts
        return self._engine.generate(
            first.ids.tolist(),
            max_tokens=first.max_tokens,
            sampling=job.sampling,
            stop_ids=job.stop_ids,
            score_prompt=any(map(job.scores, job.prompts)),
            grammar=job.grammar.text if job.grammar else None,
            logit_bias=job.logit_bias,
            min_tokens=job.min_tokens,
            tiles=tiles,
            more_prompts=[PackedPrompt(each.ids.tobytes(), each.max_tokens) for each in others],
            n=n,
            caller=self.record.caller,
            priority=job.priority,
            cache_salt=job.cache_salt,
            hold=self._hold,
        )

    async def _feed(self, index: int, output: Output, deliver: Deliver) -> Answer:
        answer = self._answers[index] or self._begin(index)
        # A lone choice that keeps up is paced by the engine.
        paced = len(self._answers) > 1 or len(output.tokens) != 1 or self._job.echo
        each = 4 + 2 * self._job.sampling.top_logprobs
        for part in answer.feed(output):
            await deliver(index, part)
            if paced and self._owe(20 + each * len(part.tokens) + len(part.text) // 16):
                await self._pay()
        return answer

    def _begin(self, index: int) -> Answer:
        job, number = self._job, index // self._job.n
        if job.echo and number not in self._echoes:
            self._echoes[number] = Echo(job, job.prompts[number], self._vocabulary, self._hold)
        answer = self._answers[index] = Answer(
            job, job.prompts[number], self._vocabulary, self._echoes.get(number)
        )
        return answer

    def _owe(self, microseconds: int) -> bool:
        """Note some work. True once it comes to a slice."""
        self._unpaid += microseconds
        return self._unpaid >= SLICE_MICROSECONDS

    async def _pay(self) -> None:
        owed, self._unpaid = self._unpaid, 0
        await self._pacer.spend(self.record.caller, owed)

    def usage(self, changed: int | None = None) -> Usage:
        """A prompt counts once, however many times it is answered. `changed` is the only choice with news."""
        for index in range(len(self._answers)) if changed is None else (changed,):
            if (answer := self._answers[index]) is None:
                continue
            new, cached = self._counted[index]
            self._counted[index] = answer.new_tokens, 0 if index % self._job.n else answer.cached_tokens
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
            "finish": ",".join(sorted({(answer and answer.finish) or "none" for answer in self._answers})),
        }


def _max_tokens(request: GenerationRequest) -> int | None:
    """The limit that the client gave, if any."""
    if isinstance(request, ChatRequest | CompletionRequest):
        return request.max_completion_tokens or request.max_tokens
    return None
