"""A prepared request's way through the engine, and the parts that come back."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from statistics import fmean
from typing import NamedTuple

from ..engine.ipc.client import Engine, Generation
from ..engine.ipc.messages import GRAMMAR_FAILED, NO_TOKEN_ERROR, ImageTile, Output, PackedPrompt
from ..pacer import Pacer
from .answer import Answer
from .context import RequestContext
from .echo import Echo
from .errors import RequestError
from .names import ServedModel
from .parts import Part, join
from .prepare import PreparedRequest
from .stats import ChoiceTimer, RequestStats

Deliver = Callable[[int, Part], Awaitable[None]]  # takes the index of a choice, and its next part

SLICE_MICROSECONDS = 1000  # of work, between one wait at the pacer and the next


class TokenCounts(NamedTuple):
    """A prompt counts once, however many times it is answered. The names are those in the log."""

    prompt_tokens: int
    cached_tokens: int  # of the prompt's
    new_tokens: int


class OutputStream:
    """Read once, by `run`. The engine works on the request only while it is being read.

    It calls its reader and is not an async iterator, which would cost a further coroutine for each token.
    """

    def __init__(
        self,
        request: PreparedRequest,
        model: ServedModel,
        context: RequestContext,
        engine: Engine,
        stats: RequestStats,
        pacer: Pacer,
    ) -> None:
        self.request, self.model, self.context = request, model, context
        self._engine, self._stats, self._pacer = engine, stats, pacer
        self._answers: list[Answer | None] = [None] * request.choices  # made as they begin
        self._echoes: dict[int, Echo] = {}  # by prompt
        self._embeddings: dict[int, bytes] = {}  # by prompt
        self._cached = self._generated = 0
        self._counted = [(0, 0)] * request.choices  # each choice's share of those two
        self._unpaced = 0  # microseconds of work since the last wait at the pacer

    async def run(self, deliver: Deliver) -> None:
        """The first error ends all the choices."""
        request = self.request
        scores = request.score_prompt and any(len(prompt.ids) > 1 for prompt in request.prompts)
        try:
            if scores or request.embed or any(prompt.max_tokens for prompt in request.prompts):
                async with request.tiles() as tiles:
                    await self._generate(tiles, scores, deliver)
            for index, answer in enumerate(self._answers):
                if answer is None:  # it has no tokens to compute
                    await self._feed(index, Output(0, finish="length"), deliver)
        finally:
            finish = ",".join(sorted({(each and each.finish) or "none" for each in self._answers}))
            self.context.log_fields |= self.count_tokens()._asdict() | {"finish": finish}

    async def collect(self) -> Part:
        """In place of `run`, for a request of one choice: all of its answer as one part."""
        parts = []

        async def keep(index: int, part: Part) -> None:
            parts.append(part)

        await self.run(keep)
        return join(parts)

    async def embeddings(self) -> list[bytes]:
        """In place of `run`, for a request to `embed`: each prompt's, in float32 and not yet normalised."""
        await self.collect()
        return [self._embeddings.pop(index) for index in range(self.request.choices)]

    async def _generate(self, tiles: tuple[ImageTile, ...], scores: bool, deliver: Deliver) -> None:
        request = self.request
        n = request.n if request.prompts[0].max_tokens else 1  # a prompt is scored only once
        generation = self._submit(tiles, scores, n)
        lengths = [len(prompt.ids) for prompt in request.prompts for _ in range(n)]
        stats, arrived, adapter = self._stats, self.context.arrived, self.model.adapter
        timers = {index: ChoiceTimer(stats, arrived, size, adapter) for index, size in enumerate(lengths)}
        lone = request.choices == 1 and not request.echo
        try:
            async for output in generation:
                choice = output.choice
                if choice in timers:
                    timers[choice].observe(output)
                    if lone and len(output.tokens) == 1 and (answer := self._answers[0]):
                        for part in answer.feed(output):  # it keeps up, so the engine paces it
                            await deliver(0, part)
                    else:
                        answer = await self._feed(choice * (request.n // n), output, deliver)
                    if answer.finish:  # a stop string comes before the engine's own end
                        generation.cancel(choice)
                        timers.pop(choice).close(answer.finish, answer.prompt.max_tokens)
                        if not timers:
                            return
                        continue
                if output.finish == "error":
                    error = output.error or "The engine failed."
                    own_fault = error.startswith((GRAMMAR_FAILED, NO_TOKEN_ERROR))
                    raise RequestError(error, status=400 if own_fault else 500)
        finally:  # an error, a lost client or a cancellation; nothing here may wait
            generation.cancel()
            for timer in timers.values():
                timer.close(None, 0)

    def _submit(self, tiles: tuple[ImageTile, ...], scores: bool, n: int) -> Generation:
        request = self.request
        first, *others = request.prompts
        return self._engine.generate(
            first.ids.tolist(),
            max_tokens=first.max_tokens,
            sampling=request.sampling,
            stop_ids=request.stop_ids,
            score_prompt=scores,
            grammar=request.grammar.text if request.grammar else None,
            logit_bias=request.logit_bias,
            rules=request.rules,
            embed=request.embed,
            min_tokens=request.min_tokens,
            tiles=tiles,
            more_prompts=[PackedPrompt(each.ids.tobytes(), each.max_tokens) for each in others],
            n=n,
            caller=self.context.caller,
            priority=request.priority,
            cache_salt=request.cache_salt,
            adapter=self.model.adapter,
            hold=self.context.ticket.hold_reply,
        )

    async def _feed(self, index: int, output: Output, deliver: Deliver) -> Answer:
        answer = self._answers[index] or self._begin(index)
        if output.embedding:
            self.context.ticket.hold_reply(len(output.embedding))
            self._embeddings[index] = output.embedding
        each = 4 + 2 * self.request.sampling.top_logprobs
        for part in answer.feed(output):
            await deliver(index, part)
            if self.charge(20 + each * len(part.tokens) + len(part.text) // 16):
                await self.pace()
        return answer

    def _begin(self, index: int) -> Answer:
        request, number = self.request, index // self.request.n
        prompt = request.prompts[number]
        if request.echo and number not in self._echoes:
            self._echoes[number] = Echo(request, prompt, self.context.ticket)
        answer = self._answers[index] = Answer(request, prompt, self._echoes.get(number))
        return answer

    def charge(self, microseconds: int) -> bool:
        """Count some work on the event loop. True once it is time to `pace`."""
        self._unpaced += microseconds
        return self._unpaced >= SLICE_MICROSECONDS

    async def pace(self) -> None:
        spent, self._unpaced = self._unpaced, 0
        await self._pacer.spend(self.context.caller, spent)

    def stop_string(self, index: int) -> str | None:
        """The one that ended a choice, if any did."""
        return answer.stop_string if (answer := self._answers[index]) else None

    def count_tokens(self, changed: int | None = None) -> TokenCounts:
        """So far. `changed` is the only choice that has advanced since the last call, if that is known."""
        for index in range(len(self._answers)) if changed is None else (changed,):
            if answer := self._answers[index]:
                cached, generated = 0 if index % self.request.n else answer.cached_tokens, answer.new_tokens
                self._cached += cached - self._counted[index][0]
                self._generated += generated - self._counted[index][1]
                self._counted[index] = cached, generated
        return TokenCounts(self.request.prompt_tokens, self._cached, self._generated)


async def cross_entropy(stream: OutputStream) -> float:
    """Of a request that only scores its prompt: the mean over every token but the first, in nats."""
    return -fmean(token.logprob for token in (await stream.collect()).tokens)
