"""Generation as LMDeploy's callers expect it: unparsed text with its token ids, in a budget cut to fit."""

from __future__ import annotations

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from statistics import fmean
from typing import Any

from ..api.openai.errors import ApiError
from ..api.openai.requests import ChatRequest, CompletionRequest
from ..http.record import Record
from .job import Job
from .parts import Part
from .reply import Reply
from .service import Service


@dataclass(frozen=True, slots=True)
class RawReply:
    job: Job
    reply: Reply

    @property
    def prompt_tokens(self) -> int:
        return len(self.job.prompts[0].ids)

    async def run(self, deliver: Callable[[Part, int], Awaitable[None]]) -> None:
        """Deliver each part with the count of tokens so far. The token that stops the answer is left out."""
        so_far = 0

        def trimmed(index: int, part: Part) -> Awaitable[None]:
            nonlocal so_far
            if part.tokens and part.tokens[-1].id in self.job.stop_ids:
                part.tokens = part.tokens[:-1]
            so_far += len(part.tokens)
            return deliver(part, so_far)

        await self.reply.run(trimmed)


async def accept_raw(
    service: Service, body: dict[str, Any], budget: int, size: int, record: Record
) -> RawReply:
    """`body` asks for one choice of a chat or a completion, and has no `max_tokens`."""
    shape = ChatRequest if "messages" in body else CompletionRequest
    request, job = await service.prepare(body, shape, size, record)
    if request.n != 1:
        raise ApiError("`n` must be 1 here. Send the prompt once for each answer.", param="n")
    if job.min_tokens > budget:
        raise ApiError(f"The answer cannot have at least {job.min_tokens} tokens and at most {budget}.")
    (prompt,) = job.prompts
    job.prompts = [
        replace(prompt, max_tokens=min(budget, service.engine.ready.session_len - len(prompt.ids)))
    ]
    job.thinking = "never"
    return RawReply(job, service.reply(request, job, record))


async def accept_scoring(
    service: Service, text: str | list[int], size: int, record: Record, fields: dict[str, Any] | None = None
) -> Reply:
    """`fields` are more of a completion's."""
    body = (fields or {}) | {"prompt": text, "echo": True, "logprobs": 0, "max_tokens": 0}
    request, job = await service.prepare(body, CompletionRequest, size, record)
    if len(job.prompts) != 1 or not job.scores(job.prompts[0]):
        raise ApiError("A text needs at least 2 tokens to be scored.", param="input")
    return service.reply(request, job, record)


async def cross_entropy(scoring: Reply) -> float:
    """The mean over every token but the first, in nats. LMDeploy calls this `ppl`."""
    logprobs: list[float] = []

    async def keep(index: int, part: Part) -> None:
        logprobs.extend(token.logprob for token in part.tokens)

    await scoring.run(keep)
    return -fmean(logprobs[1:])
