"""A request made ready for the engine: tokenized, and checked against the model's limits."""

from __future__ import annotations

from dataclasses import dataclass

from ...gpu.sampling import Sampling
from ..engine.messages import Ready
from ..text.template import ConversationRefused
from ..text.tokenizer import Tokenizer
from .errors import ApiError
from .requests import ChatRequest, CompletionRequest

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat has no default but the end of the session


@dataclass(frozen=True, slots=True)
class Job:
    prompt: list[int]
    added_tokens: int  # how many of the prompt's first ids the client did not send
    continues_prompt: bool  # the answer is more of the prompt's text, and not a message of its own
    max_tokens: int
    sampling: Sampling
    stop_ids: frozenset[int]
    stops: list[str]
    echo: bool
    logprobs: bool

    @property
    def score_prompt(self) -> bool:
        return self.echo and self.logprobs and len(self.prompt) > 1


def make_job(request: ChatRequest | CompletionRequest, tokenizer: Tokenizer, ready: Ready) -> Job:
    if isinstance(request, ChatRequest):
        param, default_tokens = "messages", ready.session_len
        added, given = list[int](), _chat_ids(request, tokenizer)
        top_logprobs = request.top_logprobs if request.logprobs else None
    else:
        param, default_tokens = "prompt", DEFAULT_COMPLETION_TOKENS
        added, given = _completion_ids(request, tokenizer)
        top_logprobs = request.logprobs
    _check_ids(given, ready.vocab_size, param)
    prompt = added + given

    asked = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    room = ready.session_len - len(prompt)
    max_tokens = max(1, min(default_tokens, room)) if asked is None else asked
    if max_tokens > room:
        raise ApiError(
            f"This model's maximum context length is {ready.session_len} tokens, but the request needs "
            f"{len(prompt) + max_tokens}: {len(prompt)} for the prompt and {max_tokens} for the answer.",
            param=param,
            code="context_length_exceeded",
        )
    return Job(
        prompt=prompt,
        added_tokens=len(added),
        continues_prompt=isinstance(request, CompletionRequest),
        max_tokens=max_tokens,
        sampling=request.sampling(ready.vocab_size, top_logprobs or 0),
        stop_ids=frozenset() if request.ignore_eos else tokenizer.stop_ids,
        stops=request.stops(),
        echo=request.echo,
        logprobs=top_logprobs is not None,
    )


def _chat_ids(request: ChatRequest, tokenizer: Tokenizer) -> list[int]:
    if tokenizer.template is None:
        raise ApiError("This model has no chat template. Use /v1/completions.", param="messages")
    messages = [message.for_template() for message in request.messages]
    try:
        return tokenizer.encode(tokenizer.template.render(messages))
    except ConversationRefused as error:
        raise ApiError(f"The model's chat template refused the messages: {error}", param="messages") from None


def _completion_ids(request: CompletionRequest, tokenizer: Tokenizer) -> tuple[list[int], list[int]]:
    """The ids to put first, and the prompt's own. A prompt of ids is taken exactly as it is."""
    prompt = request.single_prompt()
    if not isinstance(prompt, str):
        return [], prompt
    ids = tokenizer.encode(prompt)
    return tokenizer.missing_opening(ids), ids


def _check_ids(ids: list[int], vocab_size: int, param: str) -> None:
    if not ids:
        raise ApiError("The prompt is empty.", param=param)
    for token in (min(ids), max(ids)):
        if not 0 <= token < vocab_size:
            raise ApiError(
                f"Token id {token} is outside the model's vocabulary of {vocab_size}.", param=param
            )
