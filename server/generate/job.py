"""A request made ready for the engine: tokenized, and checked against the model's limits."""

from __future__ import annotations

from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...gpu.sampling import Sampling
from ..api.openai.constraints import answer_constraint, check_thinking_budget, choose_tools, token_biases
from ..api.openai.errors import ApiError
from ..api.openai.requests import ChatRequest, CompletionRequest, GenerationRequest
from ..text.grammar.lark import Grammar, make_grammar
from ..text.tools.formats import ToolUse
from ..text.tools.parser import END_THINK, THINK, Thinking
from .model import ImageTiles, Model, no_tiles

if TYPE_CHECKING:
    from ..images.intake import TiledImage

DEFAULT_COMPLETION_TOKENS = 16  # OpenAI's; a chat has no default but the end of the session
FEWER_TILES = ' Images count as well: send fewer, or give them `"detail": "low"`.'


@dataclass(frozen=True, slots=True)
class Prompt:
    ids: array[int]  # a list would take ten times the memory, for as long as the request waits
    added_tokens: int  # how many of the first ids the client did not send
    max_tokens: int


@dataclass(slots=True, kw_only=True)
class Job:
    """Each prompt is answered `n` times. Choice i answers prompt i // n."""

    prompts: list[Prompt]
    n: int
    sampling: Sampling
    logit_bias: dict[int, float]
    min_tokens: int
    stop_ids: frozenset[int]
    stops: list[str]
    logprobs: bool
    print_special: bool
    cache_salt: bytes
    priority: int
    grammar: Grammar | None = None
    # Completions
    continues_prompt: bool = False  # the answer is more of the prompt's text, and not a message of its own
    echo: bool = False
    # Chat
    tiles: ImageTiles = no_tiles
    thinking: Thinking = "never"
    shows_reasoning: bool = True
    tool_use: ToolUse | None = None
    marker_ids: frozenset[int] = frozenset()  # special tokens that the message parser must see

    def scores(self, prompt: Prompt) -> bool:
        """Whether the engine must give the log-probabilities of the prompt's own tokens."""
        return self.echo and self.logprobs and len(prompt.ids) > 1


def make_job(
    request: ChatRequest | CompletionRequest,
    model: Model,
    session_len: int,
    images: Sequence[TiledImage] = (),
) -> Job:
    if isinstance(request, ChatRequest):
        job = _chat_job(request, model, session_len, images)
    else:
        job = _completion_job(request, model, session_len)
        check_thinking_budget(request, model, job.thinking)
    if job.grammar and (request.ignore_eos or job.min_tokens):
        raise ApiError(
            "A format or an enforced tool call decides where the answer ends, "
            "so it cannot go with `ignore_eos` or a least number of tokens.",
            param="ignore_eos" if request.ignore_eos else _min_tokens_field(request),
        )
    return job


def _chat_job(request: ChatRequest, model: Model, session_len: int, images: Sequence[TiledImage]) -> Job:
    chat = model.chat
    tools, use = choose_tools(request, chat.tool_format)
    text, ids, tiles = model.chat_prompt(request.messages, tools, request.chat_template_kwargs, images)
    prompt = _prompt([], ids, request, model, session_len, FEWER_TILES if images else "")
    job = _job(request, [prompt], request.top_logprobs if request.logprobs else None, model)
    job.stops = [*job.stops, *(() if request.ignore_eos else model.chat_stops)]
    job.tiles, job.thinking, job.tool_use = tiles, chat.thinking(text), use
    check_thinking_budget(request, model, job.thinking)
    job.grammar = make_grammar(
        answer_constraint(request.response_format), use, job.thinking, chat.special_markers
    )
    markers = [*(use.format.markers if use else ()), *(() if job.thinking == "never" else (THINK, END_THINK))]
    job.marker_ids = frozenset(token for marker, token in chat.special_markers.items() if marker in markers)
    job.shows_reasoning = request.include_reasoning
    if request.include_reasoning and not request.separate_reasoning:  # the thought stays in the content
        job.thinking = "never"
    return job


def _completion_job(request: CompletionRequest, model: Model, session_len: int) -> Job:
    prompts = []
    for given in request.prompts():
        ids = model.tokenizer.encode(given) if isinstance(given, str) else given
        opened = isinstance(given, str) and request.add_special_tokens  # ids are taken exactly as they are
        added = model.tokenizer.missing_opening(ids) if opened else []
        prompts.append(_prompt(added, ids, request, model, session_len))
    job = _job(request, prompts, request.logprobs, model)
    job.continues_prompt, job.echo = True, request.echo
    job.grammar = make_grammar(answer_constraint(request.response_format))
    return job


def _job(
    request: ChatRequest | CompletionRequest, prompts: list[Prompt], top_logprobs: int | None, model: Model
) -> Job:
    biases = token_biases(request, model)
    model.check_ids(request.stop_token_ids, "stop_token_ids")
    min_tokens = max(request.min_tokens, request.min_new_tokens)
    if min_tokens > (most := min(prompt.max_tokens for prompt in prompts)):
        raise ApiError(
            f"The answer cannot have at least {min_tokens} tokens and at most {most}.",
            param=_min_tokens_field(request),
        )
    return Job(
        prompts=prompts,
        n=request.n,
        sampling=request.sampling(len(model.tokenizer.vocabulary.pieces), top_logprobs or 0),
        logit_bias=biases,
        min_tokens=min_tokens,
        stop_ids=frozenset(_stop_ids(request, model)),
        stops=request.stops(),
        logprobs=top_logprobs is not None,
        print_special=not request.skip_special_tokens,
        cache_salt=salt_of(request),
        priority=request.priority,
    )


def salt_of(request: GenerationRequest) -> bytes:
    return request.cache_salt.encode(errors="surrogatepass")


def _stop_ids(request: GenerationRequest, model: Model) -> Iterator[int]:
    tokenizer = model.tokenizer
    yield from request.stop_token_ids
    yield from () if request.ignore_eos else tokenizer.stop_ids
    if request.skip_special_tokens:  # a special token is then not printed, so a stop string cannot match it
        for ids in map(tokenizer.encode, filter(None, request.stops())):
            if len(ids) == 1 and ids[0] in tokenizer.vocabulary.special_ids:
                yield ids[0]


def _prompt(
    added: list[int],
    given: list[int],
    request: ChatRequest | CompletionRequest,
    model: Model,
    session_len: int,
    advice: str = "",
) -> Prompt:
    if isinstance(request, ChatRequest):
        param, default_tokens = "messages", session_len
    else:
        param = "prompt"
        default_tokens = max(DEFAULT_COMPLETION_TOKENS, request.min_tokens, request.min_new_tokens)
    if not given:
        raise ApiError("The prompt is empty.", param=param)
    length = len(added) + len(given)
    asked = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    room = session_len - length
    max_tokens = max(1, min(default_tokens, room)) if asked is None else asked
    if max_tokens > room:
        raise ApiError(
            f"This model's maximum context length is {session_len} tokens, but the request needs "
            f"{length + max_tokens}: {length} for the prompt and {max_tokens} for the answer.{advice}",
            param=param,
            code="context_length_exceeded",
        )
    model.check_ids(given, param)
    return Prompt(array("i", added + given), len(added), max_tokens)


def _min_tokens_field(request: ChatRequest | CompletionRequest) -> str:
    return "min_tokens" if request.min_tokens > request.min_new_tokens else "min_new_tokens"
