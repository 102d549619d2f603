"""A batch of prompts, on the host's thread. All are checked before any runs, so a bad one wastes no work.

There is no body, so each request's size is given as 0, and it takes no place in a queue.
"""

from __future__ import annotations

import asyncio
import logging
from collections.abc import Awaitable, Callable, Iterable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, TypeVar

from ..api.openai.errors import ApiError
from ..generate.parts import Part
from ..generate.raw import RawReply, accept_raw, accept_scoring, cross_entropy
from ..generate.reply import Reply
from ..generate.service import Service
from ..http.record import Record
from ..text.tokenizer.chosen import split_stop_words
from .configs import GenerationConfig
from .responses import Response

log = logging.getLogger(__name__)

_Task = TypeVar("_Task")
Prompt = str | tuple[Any, Any] | Sequence[Mapping[str, Any]]  # a tuple is a text and its images

AT_ONCE = 4096  # in the engine, which is as many as it can ever run together


async def generate(
    prompts: Sequence[Prompt],
    configs: Sequence[GenerationConfig],
    preprocess: bool,
    service: Service,
    put: Callable[[Response], None],
) -> None:
    """Put the pieces of all the answers as they come."""
    accepted = await _accept_all(
        _accept(service, prompt, config, preprocess) for prompt, config in zip(prompts, configs, strict=True)
    )
    await _run_all(accepted, partial(_answer, put))


async def score(
    texts: Sequence[str | list[int]], service: Service, put: Callable[[tuple[int, float]], None]
) -> None:
    """Put the index and the cross-entropy of each text."""

    async def accept(text: str | list[int]) -> Reply:
        checked = _whole(text, "A text") if isinstance(text, str) else text
        return await accept_scoring(service, checked, 0, Record("get_ppl"))

    async def run(index: int, scoring: Reply) -> None:
        put((index, await cross_entropy(scoring)))

    await _run_all(await _accept_all(map(accept, texts)), run)


async def _accept_all(pending: Iterable[Awaitable[_Task]]) -> list[_Task]:
    accepted: list[_Task] = []
    for each in pending:
        try:
            accepted.append(await each)
        except ApiError as error:
            raise ApiError(f"prompt {len(accepted)}: {error}") from None
        await asyncio.sleep(0)  # for other callers' streams, and for a cancellation
    return accepted


async def _accept(service: Service, prompt: Prompt, config: GenerationConfig, preprocess: bool) -> RawReply:
    model = service.model
    if not (preprocess or isinstance(prompt, str)):
        raise ApiError("`do_preprocess=False` is for strings. Messages and images need the chat template.")
    wraps = preprocess and model.template_choice.wraps_strings and model.tokenizer.template is not None
    if isinstance(prompt, str) and wraps:
        prompt = [{"role": "user", "content": prompt}]
    stop_ids, stops = split_stop_words(_words(config.stop_words), model.tokenizer)
    stop_ids += _ids(config.stop_token_ids, "stop_token_ids")
    body = config.fields() | {"stop": stops, "stop_token_ids": stop_ids}
    if isinstance(prompt, str):
        body |= {"prompt": _whole(prompt, "A prompt"), "logprobs": config.logprobs}
    else:
        body |= {"messages": prompt, "logprobs": config.logprobs is not None, "top_logprobs": config.logprobs}
    body["bad_words"] = _words(config.bad_words)
    body["bad_token_ids"] = _ids(config.bad_token_ids, "bad_token_ids")
    return await accept_raw(service, body, config.max_new_tokens, 0, Record("pipeline"))


def _whole(text: object, what: str) -> str:
    """Unlike a request's JSON, a Python string may hold half a surrogate pair, which no tokenizer takes."""
    if not isinstance(text, str) or text.encode(errors="replace").decode() != text:
        raise ApiError(f"{what} must be a string of whole characters, not {text!a:.80}.")
    return text


def _words(given: Sequence[str] | None) -> list[str]:
    words = [given] if isinstance(given, str) else given or ()
    return [_whole(word, "A stop word or a bad word") for word in words]


def _ids(given: Sequence[int] | None, field: str) -> list[int]:
    try:
        return [] if given is None else list(map(int, given))
    except (TypeError, ValueError):
        raise ApiError(f"`{field}` must be a list of token ids, not {given!a:.80}.") from None


async def _answer(put: Callable[[Response], None], index: int, raw: RawReply) -> None:
    """A failure ends this answer alone, so that the batch keeps what it has finished."""
    latest = Response(index=index, input_token_len=raw.prompt_tokens)

    async def deliver(part: Part, so_far: int) -> None:
        if not latest.generate_token_len:
            latest.cached_tokens = raw.reply.usage().prompt_tokens_details.cached_tokens
        latest.generate_token_len = so_far
        piece = replace(latest, text=part.text, token_ids=[token.id for token in part.tokens])
        piece.finish_reason = "stop" if part.finish == "tool_calls" else part.finish
        if raw.job.logprobs:
            piece.logprobs = [dict([*token.top, (token.id, token.logprob)]) for token in part.tokens]
        put(piece)

    try:
        await raw.run(deliver)
    except ApiError as error:
        log.error("prompt %d failed: %s", index, error)
        put(replace(latest, finish_reason="error", error_message=str(error)))


async def _run_all(tasks: Sequence[_Task], run: Callable[[int, _Task], Awaitable[None]]) -> None:
    """In order, and at most AT_ONCE together. The first fault cancels the rest."""
    waiting = enumerate(tasks)  # shared by the workers

    async def work() -> None:
        for index, task in waiting:
            await run(index, task)

    workers = [asyncio.create_task(work()) for _ in tasks[:AT_ONCE]]
    try:
        await asyncio.gather(*workers)
    finally:
        for worker in workers:
            worker.cancel()
