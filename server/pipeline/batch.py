"""A batch of prompts, on the `EngineThread`. All are checked before any runs, so a bad one wastes no work."""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import replace
from functools import partial

from ..generate.context import RequestContext
from ..generate.errors import RequestError
from ..generate.llm import AsyncLLM
from ..generate.parts import Part
from ..generate.request import GenerationRequest
from ..generate.stream import OutputStream, cross_entropy
from .configs import GenerationConfig
from .responses import Response
from .translate import Prompt, generation_request, scoring_request

log = logging.getLogger(__name__)

MAX_CONCURRENT = 4096  # in the engine, which is as many as it can ever run together
Put = Callable[[Response], None]


async def generate(
    prompts: Sequence[Prompt],
    configs: Sequence[GenerationConfig],
    preprocess: bool,
    model: str,
    llm: AsyncLLM,
    put: Put,
) -> None:
    """Put the deltas of all the answers as they come."""
    pairs = zip(prompts, configs, strict=True)
    requests = [partial(generation_request, *pair, preprocess, llm.processor) for pair in pairs]
    await _run_all(llm, model, requests, partial(_answer, put))


async def score(
    texts: Sequence[str | list[int]], model: str, llm: AsyncLLM, put: Callable[[tuple[int, float]], None]
) -> None:
    """Put the index and the cross-entropy of each text."""

    async def run(index: int, output: OutputStream) -> None:
        put((index, await cross_entropy(output)))

    await _run_all(llm, model, [partial(scoring_request, text) for text in texts], run)


async def _answer(put: Put, index: int, output: OutputStream) -> None:
    """A failure ends this answer alone, so that the batch keeps what it has finished."""
    latest = Response(index=index, input_token_len=output.request.prompt_tokens)

    async def deliver(choice: int, part: Part) -> None:
        if not latest.generate_token_len:
            latest.cached_tokens = output.count_tokens().cached_tokens
        latest.generate_token_len += len(part.tokens)
        delta = replace(latest, text=part.text, token_ids=[token.id for token in part.tokens])
        delta.finish_reason = "stop" if part.finish == "tool_calls" else part.finish
        if output.request.logprobs:
            delta.logprobs = [dict([*token.top, (token.id, token.logprob)]) for token in part.tokens]
        put(delta)

    try:
        await output.run(deliver)
    except RequestError as error:
        log.error("prompt %d failed: %s", index, error)
        put(replace(latest, finish_reason="error", error_message=str(error)))


async def _run_all(
    llm: AsyncLLM,
    model: str,
    requests: Sequence[Callable[[], GenerationRequest]],
    run: Callable[[int, OutputStream], Awaitable[None]],
) -> None:
    """In order, and at most MAX_CONCURRENT together. The first error cancels the rest."""
    if not isinstance(model, str):
        raise RequestError(f"adapter_name must be one adapter's name, not {model!a:.80}.")
    llm.models.find(model, "adapter_name")
    outputs: list[OutputStream] = []
    for translate in requests:
        try:
            context = RequestContext()
            request = await llm.parse(translate, context)
            request.model = model
            outputs.append(await llm.generate(request, context))
        except RequestError as error:
            raise RequestError(f"prompt {len(outputs)}: {error}") from None
        await asyncio.sleep(0)  # for other callers' streams, and for a cancellation
    waiting = enumerate(outputs)  # shared by the workers

    async def work() -> None:
        for index, output in waiting:
            await run(index, output)

    workers = [asyncio.create_task(work()) for _ in outputs[:MAX_CONCURRENT]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
