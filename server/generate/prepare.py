"""A request made ready for the engine: tokenized, and checked against the model's limits."""

from __future__ import annotations

import secrets
from array import array
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, cast

from msgspec import structs

from ...gpu.sampling import Sampling
from ..engine.ipc.messages import TokenRules
from ..text.grammar.lark import Grammar, make_grammar
from ..text.tools.formats import THINK, MessageFormat, Thinking, Thought, ToolUse
from .constraints import choose_tools, thinking_budget, token_limits
from .errors import RequestError
from .inputs import InputProcessor, no_tiles
from .request import RANDOM_SEED, Conversation, GenerationRequest

if TYPE_CHECKING:
    from ..images.loader import TiledImage

FEWER_TILES = ' Images count as well: send fewer, or give them `"detail": "low"`.'


@dataclass(frozen=True, slots=True)
class TokenizedPrompt:
    ids: array[int]  # a list would take ten times the memory, for as long as the request waits
    added_tokens: int  # how many of the first ids the client did not send
    max_tokens: int


class PreparedRequest:
    """Choice i answers prompt i // n. The request itself is not kept, as it can be many times as large."""

    def __init__(
        self, request: GenerationRequest, prompts: list[TokenizedPrompt], processor: InputProcessor
    ) -> None:
        params, self.vocabulary = request.sampling, processor.tokenizer.vocabulary
        self.prompts, self.n, self.choices = prompts, params.n, len(prompts) * params.n
        self.prompt_tokens = sum(len(prompt.ids) for prompt in prompts)
        self.priority, self.cache_salt = request.priority, request.cache_salt

        self.sampling = _engine_sampling(request, len(self.vocabulary.pieces))
        self.logit_bias, rules = token_limits(request, processor)
        self.rules = rules if rules != TokenRules() else None
        self.grammar: Grammar | None = None
        self.stops = list(filter(None, request.stops))
        self.special_stops = dict(_special_stops(self.stops, processor)) if params.skip_special_tokens else {}
        self.stop_ids = frozenset([*_stop_ids(request, processor), *self.special_stops])
        self.min_tokens = params.min_tokens
        if self.min_tokens > (max_tokens := min(prompt.max_tokens for prompt in prompts)):
            reason = f"The answer cannot have at least {self.min_tokens} tokens and at most {max_tokens}."
            raise RequestError(reason, param=request.param("min_tokens"))

        self.logprobs = request.logprobs is not None
        self.embed = request.embed
        self.includes_stop = params.include_stop_str_in_output
        self.score_prompt, self.echo = request.score_prompt, request.echo
        self.print_special, self.omit_stop_token = not params.skip_special_tokens, request.omit_stop_token
        self.reasoning = request.reasoning

        self.is_chat = request.conversation is not None  # the answer is a message, and not more of the text
        self.continues = not self.is_chat  # its first token may then begin with a space
        self.tiles = no_tiles
        self.thinking: Thinking = "never"
        self.tool_use: ToolUse | None = None
        self.message_format: MessageFormat | None = None  # None if the text is not parsed
        self.answer_stops: list[str] = []  # unlike `stops`, these are not looked for in a thought
        self.marker_ids = frozenset[int]()  # special tokens that the message parser must see


def prepare(
    request: GenerationRequest, processor: InputProcessor, session_len: int, images: Sequence[TiledImage]
) -> PreparedRequest:
    if isinstance(request.inputs, Conversation):
        prepared = _prepare_chat(request, processor, session_len, images)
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
    request: GenerationRequest, processor: InputProcessor, session_len: int, images: Sequence[TiledImage]
) -> PreparedRequest:
    chat, given = processor.chat, cast(Conversation, request.inputs)
    tools, use = choose_tools(request, given, chat.tool_format)
    continues = given.continue_final_message
    text, ids, tiles = processor.chat_prompt(
        given.messages, tools, given.variables, images, continues=continues
    )
    prepared = PreparedRequest(request, [_fit(request, [], ids, processor, session_len)], processor)
    thinking, message = chat.thinking(text, given.messages[-1] if continues else None), chat.message_format
    silenced = given.reasoning_effort == "none" and not given.variables["enable_thinking"]
    budget = 0 if silenced else request.sampling.thinking_token_budget
    thought = message.thought
    if (
        message.has_channels and not use
    ):  # or the model could open another thought. A call has its own header.
        thought = replace(thought, closing=thought.closing + thought.gap + message.opening)
    _limit_thinking(prepared, budget, thinking, thought, processor)
    prepared.tiles, prepared.tool_use, prepared.continues, prepared.thinking = tiles, use, continues, thinking
    if thinking != "never":
        prepared.answer_stops = [stop for stop in prepared.stops if message.thought.closing not in stop]
        prepared.stops = [stop for stop in prepared.stops if message.thought.closing in stop]
    if not request.sampling.ignore_eos:
        prepared.stops += processor.chat_stops
        prepared.stop_ids |= chat.stop_ids
    unopened = replace(message, opening="") if continues and thinking == "never" else message
    prepared.grammar = make_grammar(request.constraint, use, thinking, chat.special_markers, unopened)
    prepared.marker_ids = chat.marker_ids(thinking, use)
    splits = message.opening or (thinking != "never" and request.reasoning != "inline")
    prepared.message_format = message if splits or use or prepared.answer_stops else None
    return prepared


def _prepare_texts(
    request: GenerationRequest, texts: Sequence[str | list[int]], processor: InputProcessor, session_len: int
) -> PreparedRequest:
    tokenizer, prompts = processor.tokenizer, []
    for text in texts:
        ids = tokenizer.encode(text) if isinstance(text, str) else text
        wraps = isinstance(text, str) and request.add_special_tokens
        added = tokenizer.missing_prefix(ids) if wraps else []
        suffix = tokenizer.suffix if wraps and request.embed else []  # last-token pooling reads it
        prompts.append(_fit(request, added, ids, processor, session_len, suffix))
    prepared = PreparedRequest(request, prompts, processor)
    # The text is not parsed, but it may have reasoning all the same.
    if request.sampling.thinking_token_budget >= 0 and THINK.closing.encode() in tokenizer.vocabulary.pieces:
        _limit_thinking(prepared, request.sampling.thinking_token_budget, "maybe", THINK, processor)
    prepared.grammar = make_grammar(request.constraint)
    return prepared


def _fit(
    request: GenerationRequest,
    added: list[int],
    ids: list[int],
    processor: InputProcessor,
    session_len: int,
    suffix: Sequence[int] = (),
) -> TokenizedPrompt:
    """Check that a prompt and its answer fit in a session."""
    param = request.param("messages" if request.conversation else "prompt")
    if request.truncate_to is not None:
        ids = _truncated(request, ids, len(added) + len(suffix), session_len)
    length = len(added) + len(ids) + len(suffix)
    if not ids:
        raise RequestError("The prompt is empty.", param=param)
    if request.score_prompt and length < 2 and request.max_tokens == 0 and not request.echo:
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
    return TokenizedPrompt(
        array("i", [*added, *ids, *suffix] if suffix else added + ids), len(added), max_tokens
    )


def _truncated(request: GenerationRequest, ids: list[int], added: int, session_len: int) -> list[int]:
    """The tokens that the tokenizer adds are kept, and count."""
    param, limit = request.param("truncate_to"), request.truncate_to or 0
    answer = 1 if request.max_tokens is None else request.max_tokens
    kept = (limit if limit >= 0 else session_len - answer) - added
    if len(ids) <= kept or (kept <= 0 and limit < 0):  # no cut makes room for that answer
        return ids
    if kept <= 0:
        raise RequestError(f"`{param}` must be more than the {added} tokens that are added.", param=param)
    if request.conversation and request.conversation.images():
        raise RequestError("A prompt with images cannot be truncated.", param=param)
    return ids[-kept:] if request.truncation_side == "left" else ids[:kept]


def _engine_sampling(request: GenerationRequest, vocab_size: int) -> Sampling:
    params = request.sampling
    return Sampling(
        repetition_penalty=params.repetition_penalty,
        presence_penalty=params.presence_penalty,
        frequency_penalty=params.frequency_penalty,
        temperature=0.0 if params.greedy else params.temperature,
        top_k=params.top_k if 0 < params.top_k < vocab_size else 0,
        top_p=params.top_p,
        min_p=params.min_p,
        seed=engine_seed(params.seed),
        top_logprobs=max(request.logprobs or 0, request.prompt_logprobs),
    )


def engine_seed(seed: int) -> int:
    return secrets.randbits(64) if seed == RANDOM_SEED else seed % 2**64


def _stop_ids(request: GenerationRequest, processor: InputProcessor) -> Iterator[int]:
    params, tokenizer = request.sampling, processor.tokenizer
    processor.check_ids(params.stop_token_ids, "stop_token_ids")
    yield from params.stop_token_ids
    yield from () if params.ignore_eos else tokenizer.stop_ids


def _special_stops(stops: list[str], processor: InputProcessor) -> Iterator[tuple[int, str]]:
    """The stop strings that are special tokens, by id. Unless those are printed, no text can match them."""
    for stop in stops:
        ids = processor.tokenizer.encode(stop)
        if len(ids) == 1 and ids[0] in processor.tokenizer.vocabulary.special_ids:
            yield ids[0], stop


def _limit_thinking(
    prepared: PreparedRequest, tokens: int, thinking: Thinking, thought: Thought, processor: InputProcessor
) -> None:
    if thinking != "never" and 0 <= tokens < max(prompt.max_tokens for prompt in prepared.prompts):
        opening = "" if thinking == "begun" else thought.opening.strip()
        budget = thinking_budget(tokens, opening, thought.closing, processor.tokenizer)
        prepared.rules = structs.replace(prepared.rules or TokenRules(), thinking=budget)
