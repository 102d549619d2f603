"""What the scheduler keeps for each request, and what it returns for each step.

A request has one or more prompts, and each prompt has `n` choices. A choice is what gets scheduled: other
engines call it a sequence. While it runs it has a slot, which is its row in the device's tables.
"""

from __future__ import annotations

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass, field
from hashlib import sha256
from typing import NamedTuple

from msgspec.structs import replace

from ...gpu.sampling import MAX_BANNED, MAX_BIASES, NO_TOKEN, REJECTED, Bias, Sampling
from ...gpu.spans import PAGE_TOKENS, Limits, Span
from .draft_policy import Acceptance
from .ipc.messages import (
    NO_TOKEN_ERROR,
    Finish,
    Generate,
    ImageTile,
    Output,
    PackedPrompt,
    Token,
    cache_scope,
)
from .pages import hash_page
from .speculation import NgramProposer

NOT_FINITE_ERROR = "the model's logits were not finite; if it overflows float16, try --dtype bfloat16"

# At a chat's next turn, a template may change so many of the last tokens: Qwen's drops the opening <think>.
REWRITTEN_TOKENS = 32


def validation_error(message: Generate, limits: Limits) -> str | None:
    """Why a request cannot run, if it does not fit the device's tables."""
    for length in (len(message.prompt), *(len(each.ids) // 4 for each in message.more_prompts)):  # int32
        if not 0 < length <= limits.session_len:
            return f"a prompt must have 1 to {limits.session_len} tokens, not {length}"
    if message.adapter is not None and not 0 <= message.adapter < limits.adapters:
        return f"there is no adapter {message.adapter}: the engine has {limits.adapters}"
    if message.n < 1:
        return f"n must be at least 1, not {message.n}"
    if message.tiles and message.more_prompts:
        return "a request with images must have one prompt"
    if len(message.logit_bias) > MAX_BIASES:
        return f"logit_bias may have {MAX_BIASES} entries, not {len(message.logit_bias)}"
    if not all(map(math.isfinite, message.logit_bias.values())):
        return "the values of logit_bias must be finite"
    if message.min_tokens > 0 and len(message.stop_ids) > MAX_BANNED:
        return f"min_tokens can hold back {MAX_BANNED} stop ids, not {len(message.stop_ids)}"
    edges = [edge for tile in message.tiles for edge in (tile.start, tile.stop - 1)]
    if edges and not (edges == sorted(edges) and edges[0] >= 0 and edges[-1] < len(message.prompt)):
        return "an image's positions must be in order, and within the prompt"
    return None


def _shared_pages(prompt_len: int, limits: Limits) -> int:
    """Each choice needs the logits of the last position, and so computes the page that holds it.

    With a recurrent state, the shared pages end at a snapshot, which must serve a chat's next turn too.
    """
    if not limits.recurrent:
        return (prompt_len - 1) // PAGE_TOKENS
    return max(prompt_len - REWRITTEN_TOKENS, 0) // PAGE_TOKENS if limits.snapshots else 0


@dataclass(slots=True, eq=False)
class SharedPrompt:
    """What the choices of one prompt share. One of them computes its full pages, and the rest hit those."""

    tokens: array[int]
    tiles: tuple[ImageTile, ...]
    root_hash: bytes  # the parent of its first page's hash: the request's cache scope, adapter and RoPE table
    shared_pages: int
    hashes: list[bytes] = field(default_factory=list)  # of its full pages, computed as they are needed
    writer: Choice | None = None  # the running choice that computes the pages that the others will hit
    scorer: Choice | None = None  # the choice that computes the prompt's log-probabilities


@dataclass(slots=True, eq=False)
class EngineRequest:
    id: int
    caller: bytes
    priority: int
    bias: Bias
    stop_ids: frozenset[int]
    has_grammar: bool
    embed: bool = False
    adapter: int | None = None
    unfinished: dict[int, Choice] = field(default_factory=dict)  # by index

    # Kept by the fair queue:
    waiting: list[Choice] = field(default_factory=list)  # by index
    running: int = 0
    arrival: int = 0
    turn: int = 0  # its place in the round-robin order; the lowest is next
    streak: int = 0  # admissions in this turn

    @classmethod
    def of(cls, message: Generate, limits: Limits) -> EngineRequest:
        banned = tuple(message.stop_ids) if message.min_tokens > 0 else ()
        bias = Bias(message.logit_bias, banned, message.min_tokens)
        scope = cache_scope(message.caller, message.cache_salt)
        kinds = message.grammar is not None, message.embed, message.adapter
        request = cls(message.id, message.caller, message.priority, bias, message.stop_ids, *kinds)
        # The image encoder also caches a tile by its digest, so that is salted too.
        tiles = tuple(replace(tile, digest=sha256(scope + tile.digest).digest()) for tile in message.tiles)
        if message.adapter is not None:  # it changes every key, value and state, but not the encoder
            scope = sha256(scope + message.adapter.to_bytes(4)).digest()
        first_prompt = PackedPrompt(array("i", message.prompt).tobytes(), message.max_tokens)
        for each in (first_prompt, *message.more_prompts):
            first, length = len(request.unfinished), len(tokens := array("i", each.ids))
            root_hash = scope + bytes([limits.rope_table_for(length)])
            prompt = SharedPrompt(tokens, tiles, root_hash, _shared_pages(length, limits))
            max_positions = min(length + each.max_tokens, limits.session_len) - 1
            max_positions = length if message.embed else max_positions
            outgrows = limits.rope_table_for(length, max_positions) > root_hash[-1]
            table_stop = limits.short_prompt if outgrows else max_positions
            for index in range(first, first + message.n):
                sampling = message.sampling_of(index)
                request.unfinished[index] = Choice(
                    request,
                    index,
                    prompt,
                    sampling,
                    length,
                    max_positions,
                    table_stop,
                    next_sample=length - 1,
                )
            if message.score_prompt:
                prompt.scorer = request.unfinished[first]
                prompt.scorer.next_sample = 0
        return request


@dataclass(slots=True, eq=False)
class Choice:
    """One sequence. Position p reads token p, and its sample yields token p + 1."""

    request: EngineRequest
    index: int
    prompt: SharedPrompt
    sampling: Sampling
    prompt_len: int
    max_positions: int  # prompt and answer less one, since the last token is never read
    table_stop: int  # the same, or fewer if LongRoPE's short factors serve only so many
    next_sample: int  # the first position still to be sampled; preemption keeps it, so no sample is repeated
    answer: array[int] = field(default_factory=lambda: array("i"))  # as far as it is committed
    answer_hashes: list[bytes] = field(default_factory=list)  # of the full pages after the prompt's
    cached_tokens: int | None = None  # the prefix cache's hit at its first admission

    # While it runs:
    slot: int = 0
    pages: list[int] = field(default_factory=list)  # its page table (in vLLM, the block table)
    num_paged: int = 0  # positions that have a page, in the window pool too
    num_mapped_pages: int = 0  # how many pages the device's copy of that table has
    num_cached_pages: int = 0  # how many have been offered to the prefix cache
    num_computed: int = 0  # positions that are computed or scheduled, as if no draft in flight were wrong
    num_to_recompute: int = 0  # the last of those: accepted drafts, which a recurrent state has yet to take
    encoded_ahead: int = 0  # of the cost of the tile that it waits at
    skipped_steps: int = 0  # since it last ran, while grammar masks were too slow to make for all
    unverified: Span | None = None  # its latest span, if that has drafts and is in flight
    num_drafted: int = 0  # positions that a draft model or layer has computed
    num_drafted_pages: int = 0  # pages that it is known to have filled
    acceptance: Acceptance = field(default_factory=Acceptance)
    proposer: NgramProposer = field(default_factory=NgramProposer)

    @property
    def length(self) -> int:
        """How many of its tokens the host knows."""
        return self.prompt_len + len(self.answer)

    @property
    def blocked(self) -> bool:
        """Whether it waits for another choice to compute or to score their prompt."""
        writer, scorer = self.prompt.writer, self.prompt.scorer
        if scorer and scorer is not self and scorer.next_sample < self.prompt_len - 1:
            return True
        return writer is not None and writer.num_cached_pages < self.prompt.shared_pages

    @property
    def decoding(self) -> bool:
        """Whether its next position reads the token that its last one yielded."""
        return self.num_computed == self.next_sample >= self.prompt_len

    @property
    def prefill_stop(self) -> int:
        """Where a prefill ends: after the prompt and any answer so far, whose last token may be in flight."""
        return min(max(self.prompt_len, self.next_sample + 1), self.max_positions)

    def tokens(self, start: int = 0, stop: int | None = None) -> array[int]:
        stop, skipped = self.length if stop is None else stop, self.prompt_len
        return self.prompt.tokens[start:stop] + self.answer[max(start - skipped, 0) : max(stop - skipped, 0)]

    def page_hashes(self, first: int, last: int) -> list[bytes]:
        """The hashes of its full pages [first, last)."""
        shared, own, split = self.prompt.hashes, self.answer_hashes, self.prompt_len // PAGE_TOKENS
        for page in range(len(shared) + len(own), last):
            parent, start = (own or shared or [self.prompt.root_hash])[-1], page * PAGE_TOKENS
            digest = hash_page(parent, self.tokens(start, start + PAGE_TOKENS), start, self.prompt.tiles)
            (shared if page < split else own).append(digest)
        return shared[first:last] + own[max(first - split, 0) : max(last - split, 0)]

    def take_long_factors(self) -> None:
        """Once it holds no pages. Every key changes, so its hashes become those of a long prompt."""
        self.prompt = SharedPrompt(
            self.prompt.tokens, self.prompt.tiles, self.prompt.root_hash[:-1] + b"\1", 0
        )
        self.answer_hashes, self.table_stop = [], self.max_positions

    def accept(self, stop: int, samples: tuple[Token, ...]) -> Output:
        """Record the samples before `stop`. The last may extend the answer; the rest score the prompt."""
        id, cached = self.request.id, self.cached_tokens or 0
        for sample in samples:
            if sample.id < 0:
                error = NO_TOKEN_ERROR if sample.id == NO_TOKEN else NOT_FINITE_ERROR
                return Output(id, cached_tokens=cached, finish="error", error=error, choice=self.index)
        finish: Finish | None = "length" if stop == self.max_positions else None
        if stop < self.prompt_len:
            return Output(id, (), samples, cached, finish, choice=self.index)
        self.answer.append(token := samples[-1].id)
        finish = "stop" if token in self.request.stop_ids else finish
        return Output(id, samples[-1:], samples[:-1], cached, finish, choice=self.index)

    def verify(self, span: Span, samples: tuple[Token, ...]) -> tuple[int, Output]:
        """Record a decode's samples, and count its drafts that the device accepted.

        Each sample was drawn as in any other step, and is kept only if every token before it was accepted.
        So speculation changes how many tokens a step yields, and never which.
        """
        ids = [sample.id for sample in samples if sample.id != REJECTED]
        rejected = len(samples) - len(ids)
        self.num_computed -= rejected
        self.next_sample -= rejected
        if self.unverified is span:
            self.unverified, self.num_to_recompute = None, max(self.num_to_recompute - rejected, 0)
        last = next((index for index, id in enumerate(ids) if id in self.request.stop_ids), len(ids) - 1)
        self.answer.extend(ids[:last])
        output = self.accept(self.length, samples[last : last + 1])
        return last, replace(output, tokens=samples[:last] + output.tokens)


class SlottedAdapter(NamedTuple):
    adapter: int  # as in `Generate`
    slot: int  # among the device's adapter slots, which are not the choices'


@dataclass(frozen=True, slots=True)
class SlotAdmission:
    """What the device must put in a choice's slot before its first span."""

    choice: Choice
    tokens: Sequence[int]
    pages: tuple[int, ...]  # hit in the prefix cache
    window_pages: tuple[int, ...]  # and in the window pool, for the last of those positions
    tiles: Sequence[ImageTile]  # those that end within these pages have no pixels
    first: bool  # False when it resumes after preemption
    adapter: SlottedAdapter | None


@dataclass(slots=True)
class ScheduledStep:
    """The work of one step, and what is left of its budget."""

    tokens_left: int
    samples_left: int
    tiles_left: int  # of the encoder's work, in tiles of TILE_TOKENS
    admissions: list[SlotAdmission] = field(default_factory=list)
    spans: list[Span] = field(default_factory=list)
    choices: list[Choice] = field(default_factory=list)  # one for each span
    recomputed: int = 0  # positions of accepted drafts, at the start of its decodes
    encode_ahead: tuple[int, float] | None = None  # a slot, and the share of its next tile to have encoded
    has_drafts: bool = False
    draft_passes: list[list[Span]] = field(default_factory=list)  # of a draft model or layer, to run first

    @property
    def has_host_drafts(self) -> bool:
        return self.has_drafts and not self.draft_passes

    @property
    def embeds(self) -> bool:
        return self.choices[0].request.embed

    @property
    def has_room(self) -> bool:
        return bool(self.tokens_left and self.samples_left and self.tiles_left)
