"""A request made ready for the engine: tokenized, and checked against the model's limits."""

from __future__ import annotations

import secrets
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from ...gpu.sampling import Sampling
from ..text.grammar.lark import Grammar, make_grammar
from ..text.tools.formats import ToolUse
from ..text.tools.parser import END_THINK, THINK, Thinking
from .constraints import choose_tools, token_biases
from .errors import RequestError, unsupported
from .inputs import ImageTiles, InputProcessor, no_tiles
from .request import RANDOM_SEED, Conversation, GenerationRequest

if TYPE_CHECKING:
    from ..images.loader import TiledImage

FEWER_TILES = ' Images count as well: send fewer, or give them `"detail": "low"`.'


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    ids: array[int]  # a list would take ten times the memory, for as long as the request waits
    added_tokens: int  # how many of the first ids the client did not send
    max_tokens: int


@dataclass(slots=True, kw_only=True)
class PreparedRequest:
    """Choice i answers prompt i // n. The request itself is not kept, as it can be many times as large."""

    prompts: list[TokenizedPrompt]
    n: int
    sampling: Sampling
    logit_bias: dict[int, float]
    min_tokens: int
    stop_ids: frozenset[int]
    stops: list[str]
    logprobs: bool
    score_prompt: bool
    echo: bool
    print_special: bool
    omit_stop_token: bool
    cache_salt: bytes
    priority: int
    grammar: Grammar | None = None
    # Only for a conversation:
    is_chat: bool = False  # the answer is a message of its own, and not more of the prompt's text
    tiles: ImageTiles = no_tiles
    thinking: Thinking = "never"
    shows_reasoning: bool = True
    tool_use: ToolUse | None = None
    marker_ids: frozenset[int] = frozenset()  # special tokens that the message parser must see

    @property
    def choices(self) -> int:
        return len(self.prompts) * self.n

    @property
    def prompt_tokens(self) -> int:
        return sum(len(prompt.ids) for prompt in self.prompts)


def prepare(
    request: GenerationRequest, processor: InputProcessor, session_len: int, images: Sequence[TiledImage]
) -> PreparedRequest:
    if isinstance(request.inputs, Conversation):
        prepared = _prepare_chat(request, request.inputs, processor, session_len, images)
    else:
        prepared = _prepare_texts(request, request.inputs, processor, session_len)
    if prepared.grammar and (request.sampling.ignore_eos or prepared.min_tokens):
        raise RequestError(
            "A format or an enforced tool call decides where the answer ends, "
            "so it cannot go with `ignore_eos` or a least number of tokens.",
            param=request.param("ignore_eos" if request.sampling.ignore_eos else "min_tokens"),
        )
    return prepared


def _prepare_chat(
    request: GenerationRequest,
    conversation: Conversation,
    processor: InputProcessor,
    session_len: int,
    images: Sequence[TiledImage],
) -> PreparedRequest:
    chat = processor.chat
    tools, use = choose_tools(request, conversation, chat.tool_format)
    text, ids, tiles = processor.chat_prompt(
        conversation.messages, tools, conversation.template_kwargs, images
    )
    prepared = _prepare(request, [_fit(request, [], ids, processor, session_len)], processor)
    thinking = chat.thinking(text)
    if thinking != "never" and _could_pass_thinking_budget(request):
        raise _thinking_budget_error()
    markers = [*(use.format.markers if use else ()), *(() if thinking == "never" else (THINK, END_THINK))]
    prepared.is_chat, prepared.tiles, prepared.tool_use = True, tiles, use
    prepared.stops += () if request.sampling.ignore_eos else processor.chat_stops
    prepared.grammar = make_grammar(request.constraint, use, thinking, chat.special_markers)
    prepared.marker_ids = frozenset(id for marker, id in chat.special_markers.items() if marker in markers)
    prepared.thinking = "never" if request.reasoning == "inline" else thinking
    prepared.shows_reasoning = request.reasoning != "hidden"
    return prepared


def _prepare_texts(
    request: GenerationRequest, texts: Sequence[str | list[int]], processor: InputProcessor, session_len: int
) -> PreparedRequest:
    tokenizer, prompts = processor.tokenizer, []
    for text in texts:
        ids = tokenizer.encode(text) if isinstance(text, str) else text
        added = tokenizer.missing_opening(ids) if isinstance(text, str) and request.add_special_tokens else []
        prompts.append(_fit(request, added, ids, processor, session_len))
    prepared = _prepare(request, prompts, processor)
    # The text is not parsed, but it may have reasoning all the same.
    if _could_pass_thinking_budget(request) and END_THINK.encode() in tokenizer.vocabulary.pieces:
        raise _thinking_budget_error()
    prepared.grammar = make_grammar(request.constraint)
    return prepared


def _fit(
    request: GenerationRequest, added: list[int], ids: list[int], processor: InputProcessor, session_len: int
) -> TokenizedPrompt:
    """Check that a prompt and its answer fit in a session."""
    param, length = request.param("messages" if request.conversation else "prompt"), len(added) + len(ids)
    if not ids:
        raise RequestError("The prompt is empty.", param=param)
    if request.score_prompt and length < 2 and not request.echo:
        raise RequestError("A text needs at least 2 tokens to be scored.", param=param)
    room, max_tokens = session_len - length, request.max_tokens
    if max_tokens is None or request.clamp_max_tokens:
        max_tokens = max(1, min(max_tokens or room, room))
    if max_tokens > room:
        advice = FEWER_TILES if request.conversation and request.conversation.images() else ""
        raise RequestError(
            f"This model's maximum context length is {session_len} tokens, but the request needs "
            f"{length + max_tokens}: {length} for the prompt and {max_tokens} for the answer.{advice}",
            param=param,
            code="context_length_exceeded",
        )
    processor.check_ids(ids, param)
    return TokenizedPrompt(array("i", added + ids), len(added), max_tokens)


def _prepare(
    request: GenerationRequest, prompts: list[TokenizedPrompt], processor: InputProcessor
) -> PreparedRequest:
    params, biases = request.sampling, token_biases(request, processor)
    processor.check_ids(params.stop_token_ids, "stop_token_ids")
    if params.min_tokens > (max_tokens := min(prompt.max_tokens for prompt in prompts)):
        raise RequestError(
            f"The answer cannot have at least {params.min_tokens} tokens and at most {max_tokens}.",
            param=request.param("min_tokens"),
        )
    sampling = Sampling(
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        temperature=0.0 if params.greedy else params.temperature,
        top_k=params.top_k if 0 < params.top_k < len(processor.tokenizer.vocabulary.pieces) else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        seed=engine_seed(params.seed),
        top_logprobs=request.logprobs or 0,
    )
    return PreparedRequest(
        prompts=prompts,
        n=params.n,
        sampling=sampling,
        logit_bias=biases,
        min_tokens=params.min_tokens,
        stop_ids=frozenset(_stop_ids(request, processor)),
        stops=list(request.stops),
        logprobs=request.logprobs is not None,
        score_prompt=request.score_prompt,
        echo=request.echo,
        print_special=not params.skip_special_tokens,
        omit_stop_token=request.omit_stop_token,
        cache_salt=request.cache_salt,
        priority=request.priority,
    )


def engine_seed(seed: int) -> int:
    return secrets.randbits(64) if seed == RANDOM_SEED else seed % 2**64


def _stop_ids(request: GenerationRequest, processor: InputProcessor) -> Iterator[int]:
    params, tokenizer = request.sampling, processor.tokenizer
    yield from params.stop_token_ids
    yield from () if params.ignore_eos else tokenizer.stop_ids
    if params.skip_special_tokens:  # a special token is then not printed, so a stop string cannot match it
        for ids in map(tokenizer.encode, filter(None, request.stops)):
            if len(ids) == 1 and ids[0] in tokenizer.vocabulary.special_ids:
                yield ids[0]


def _could_pass_thinking_budget(request: GenerationRequest) -> bool:
    """Reasoning is never cut short, so a budget is accepted only if no reasoning could pass it."""
    budget = request.sampling.thinking_token_budget
    return budget >= 0 and (request.max_tokens is None or request.max_tokens > budget)


def _thinking_budget_error() -> RequestError:
    return unsupported("thinking_token_budget", "Use `max_tokens`, or `enable_thinking: false`.")
