"""A toy model on a toy device, for testing what schedules them.

A position's cell in the pool is a checksum of its token and of every cell that it reads through its slot's
page table, and samples come from that checksum. So any stale, foreign or unwritten cell changes the answer.
`solo` works out the right answer with no pages at all. The device asserts the rules of spans and limits.
With recurrent limits, a state is that checksum of the tokens that it has taken, and must match the pages'.
With a window, each cell is written to the window pool too, where all that a span can see must still be.
With two RoPE tables, all of a slot's pages must have been written with the one that its length asks for.
A cell also depends on the adapter that its slot's adapter slot holds when the step runs.
With a drafter, a draft is the token that an unconstrained request would sample, unless it `slips`.
"""

from collections import Counter
from dataclasses import dataclass, field
from hashlib import sha256
from itertools import count
from zlib import crc32

import numpy as np
from msgspec.structs import replace

from nybble.gpu.sampling import NO_BIAS, NO_TOKEN, NOT_FINITE, REJECTED, SAMPLE, Bias, Sampling
from nybble.gpu.spans import IN_SLOT, PAGE_TOKENS, VERIFY_ROWS
from nybble.server.engine.ipc.messages import ImageTile, Token, TokenBytes
from support.fake_drafter import FakeDrafter

VOCAB = 40
POISON = VOCAB  # never sampled; once it is in the context, the logits are not finite
CELL_BYTES = 4
LETTERS = "abcdefghijklmnopqrstuvwxyz0123456789-+*"
END = VOCAB - 1
PIECES = TokenBytes([*(letter.encode() for letter in LETTERS), b"<end>", b""], frozenset([END]), VOCAB)


def make_cell(context, token, adapter=None):
    return (hash((context, token) if adapter is None else (context, token, adapter)) % 2**32).to_bytes(
        CELL_BYTES, "little"
    )


def embedded(tokens, tiles):
    """What each position reads: its token, or its part of an image."""
    read = list(tokens)
    for tile in tiles:
        for position in range(tile.start, min(tile.stop, len(read))):
            read[position] = crc32(tile.pixels, position - tile.start)
    return read


def make_tile(start, stop, pixels):
    return ImageTile(start, stop, 1, 1, pixels, sha256(pixels).digest())


def make_sample(context, history, forced, sampling, allowed=range(VOCAB)):
    """The token after `history`. A model with `top_k` repeats itself, but for a slip in one of that many."""
    luck = hash((context, sampling.seed))
    if forced is None and not allowed:
        return Token(NO_TOKEN, 0.0)
    if forced is None:
        habit = history[-1] * 7 + 1 if sampling.top_k and luck // 1000 % sampling.top_k else luck
        forced = allowed[habit % len(allowed)]
    top = tuple(((context + rank) % VOCAB, -float(rank)) for rank in range(sampling.top_logprobs))
    return Token(forced, -float(context % 2**20), top)


def solo(request, session_len, spell=None):
    """The scored prompt, the answer and the finish that a request is owed.

    `spell` stands for its grammar: the ids that may follow an answer, or none if that is complete.
    """
    tokens, scored, answer = list(request.prompt), [], []
    context, prompt = 0, embedded(request.prompt, request.tiles)
    for position in range(min(len(tokens) + request.max_tokens, session_len) - 1):
        token = (prompt if position < len(prompt) else tokens)[position]
        context = crc32(make_cell(context, token, request.adapter), context)
        in_prompt = position + 1 < len(request.prompt)
        if in_prompt and not request.score_prompt:
            continue
        if POISON in tokens[: position + 1]:
            return scored, answer, "error"
        if in_prompt:
            scored.append(make_sample(context, None, tokens[position + 1], request.sampling))
            continue
        allowed = spell(tokens[len(request.prompt) :]) if spell else range(VOCAB)
        if len(answer) < request.min_tokens:
            allowed = [id for id in allowed if id not in request.stop_ids]
        answer.append(make_sample(context, tokens, None, request.sampling, allowed))
        tokens.append(answer[-1].id)
        if tokens[-1] in request.stop_ids or (spell and not spell(tokens[len(request.prompt) :])):
            return scored, answer, "stop"
    return scored, answer, "length"


@dataclass
class Slot:
    tokens: list
    prompt_len: int
    pages: list
    sampling: Sampling
    bias: Bias
    computed: int
    tiles: list
    window_pages: list
    rope_table: int
    adapter_slot: int | None
    drafts: list = field(default_factory=list)  # the drafter's, for this step
    names: list = field(default_factory=list)  # the drafter's, for its tokens


class FakeRunner:
    def __init__(self, limits, slips=lambda position: position * position % 7 == 1):
        self.limits, self.slips = limits, slips
        self.drafter = FakeDrafter(limits) if limits.drafter else None
        self._rejected = {}  # by slot, in the last step that had drafts
        self.steps = []  # the spans of each
        self.ahead = []  # whether each began before the one before it was read
        self.reach = Counter()  # by seed: how far any span went
        self.longest_hit = 0  # in pages
        self.pending = []
        self.encoded_ahead = []  # the step that each call came before, and its share
        self.resident = dict(enumerate(range(limits.adapter_slots)))  # adapters, by their slots
        self._slots = {}
        self._pool = [bytearray(b"\xff" * CELL_BYTES * PAGE_TOKENS) for _ in range(limits.pages)]
        self._window_pool = [[None] * PAGE_TOKENS for _ in range(limits.window_pages)]
        self._rope_tables = {}  # by page
        self._states = [None] * (limits.slots + limits.snapshots)

    def admit(
        self, slot, tokens, prompt_len, pages, sampling, bias=NO_BIAS, tiles=(), window_pages=(), adapter=None
    ):
        if adapter:
            assert adapter.slot in self.resident
            self.resident[adapter.slot] = adapter.adapter
        assert 0 <= slot < self.limits.slots
        self._rejected.pop(slot, None)
        assert prompt_len <= len(tokens) <= self.limits.session_len
        self.longest_hit = max(self.longest_hit, len(pages))
        table = [None] * (len(pages) - len(window_pages)) + list(window_pages)
        computed, rope = len(pages) * PAGE_TOKENS, self.limits.rope_table_for(prompt_len, len(tokens))
        assert all(self._rope_tables[page] == rope for page in pages), "it hits keys of the other RoPE table"
        self._slots[slot] = Slot(
            list(tokens),
            prompt_len,
            list(pages),
            sampling,
            bias,
            computed,
            tiles,
            table,
            rope,
            adapter and adapter.slot,
        )

    def encode_ahead(self, slot, share):
        own = self._slots[slot]
        assert own.computed in [tile.start for tile in own.tiles if tile.pixels]
        self.encoded_ahead.append((len(self.steps), share))

    def run_drafter(self, passes, spans):
        pages = {span.slot: [*self._slots[span.slot].pages, *span.new_pages] for span in spans}
        rejected = self._rejected if any(span.slack for span in spans) else {}
        self.drafter.run(passes, pages, self._slots, rejected, self._guess)

    def _guess(self, slot):
        text = slot.tokens + slot.drafts
        context = crc32(b"".join(self._pool[page] for page in slot.pages)[: slot.computed * CELL_BYTES])
        for token in text[slot.computed :]:
            context = crc32(make_cell(context, token, self.resident.get(slot.adapter_slot)), context)
        return (max(self._sample(slot, text, context, None).id, 0) + self.slips(len(text))) % VOCAB

    def _rewind(self, span, moves):
        """The span as it runs, without any padding."""
        slot, back = self._slots[span.slot], self._rejected.get(span.slot, 0) * moves
        assert back <= span.slack
        if IN_SLOT in span.drafts:
            assert len(slot.drafts) == len(span.drafts)
            span, slot.drafts = replace(span, drafts=tuple(slot.drafts)), []
        return replace(span, start=span.start - back * (not self.limits.recurrent), stop=span.stop - back)

    def forward_and_read(self, spans):
        self.forward(spans)
        read = []
        for planned, span in zip(spans, self._running, strict=True):
            own = self._slots[span.slot].tokens[span.start : span.stop - len(span.drafts)] + list(span.drafts)
            read += own + [0] * (planned.stop - planned.start - len(own))
        assert len(read) <= VERIFY_ROWS
        self.pending.append(Pending(self, read))
        return self.pending[-1]

    def submit(self, spans):
        self.forward(spans)
        return self.sample(None)

    def forward(self, spans):
        assert len(self.pending) < 2
        self.ahead.append(bool(self.pending))
        if any(span.drafts for span in spans):
            assert sum(span.samples for span in spans) <= VERIFY_ROWS
            assert all(len(span.drafts) <= self.limits.drafts for span in spans)
            assert sum(span.stop - span.start for span in spans) <= VERIFY_ROWS
            recomputed = {span.stop - span.start - 1 - len(span.drafts) for span in spans}
            assert recomputed <= set(range(1 + self.limits.drafts * self.limits.recurrent))
        snapshots = range(self.limits.slots, len(self._states))
        restored = {span.restore for span in spans} - {-1}
        taken = [span.snapshot for span in spans if span.snapshot >= 0]
        assert len(set(taken) - restored) == len(taken), "a snapshot is written twice, or as it is read"
        assert all(entry in snapshots for entry in (*restored, *taken))
        assert 0 < len(spans) == len({span.slot for span in spans})
        assert sum(span.stop - span.start for span in spans) <= self.limits.step_tokens
        assert sum(span.samples for span in spans) <= self.limits.step_samples
        self.steps.append(list(spans))
        for span in spans:
            slot = self._slots[span.slot]
            slot.pages += span.new_pages
            assert not span.new_pages or len(slot.pages) == -(-span.stop // PAGE_TOKENS)
            assert span.stop <= min(len(slot.pages) * PAGE_TOKENS, self.limits.session_len - 1)
            assert slot.rope_table >= self.limits.rope_table_for(slot.prompt_len, span.stop)
            self._rope_tables |= dict.fromkeys(span.new_pages, slot.rope_table)
        moves = any(span.slack for span in spans)
        self._running = spans = [self._rewind(span, moves) for span in spans]
        readers = Counter(page for span in spans for page in self._slots[span.slot].pages)
        for span in spans:
            written = self._slots[span.slot].pages[span.start // PAGE_TOKENS :]
            assert all(readers[page] == 1 for page in written), "a shared page is written"
        if self.limits.window:
            self._check_windows(spans)

    def _check_windows(self, spans):
        """All of a step's cells are written before any is read, so a page that is written has one use."""
        used, written = Counter(), []
        for span in spans:
            slot, oldest = self._slots[span.slot], max(span.start - self.limits.window + 1, 0)
            assert len(span.new_window_pages) == len(span.new_pages)
            table = slot.window_pages = slot.window_pages + list(span.new_window_pages)
            stop = -(-span.stop // PAGE_TOKENS)
            used.update(table[oldest // PAGE_TOKENS : stop])
            written += table[span.start // PAGE_TOKENS : stop]
            for place in range(oldest // PAGE_TOKENS, -(-span.start // PAGE_TOKENS)):
                first, last = max(oldest - place * PAGE_TOKENS, 0), span.start - place * PAGE_TOKENS
                held = b"".join(self._window_pool[table[place]][first:last])
                wanted = self._pool[slot.pages[place]][first * CELL_BYTES : last * CELL_BYTES]
                assert held == wanted, "a window has another's cells"
        assert all(used[page] == 1 for page in written), "a page in a window is overwritten"

    def sample(self, masks):
        each = map(dict(zip(masks.samples, masks.bits.tolist(), strict=True) if masks else ()).get, count())
        computed = {span.slot: list(self._compute(span, each)) for span in self._running}
        if any(span.drafts for span in self._running):
            self._rejected = {slot: [it.id for it in own].count(REJECTED) for slot, own in computed.items()}
        samples = [sample for own in computed.values() for sample in own]
        self.pending.append(Pending(self, samples))
        return self.pending[-1]

    def _compute(self, span, masks):
        slot = self._slots[span.slot]
        first_draft = span.stop - len(span.drafts)
        assert span.start == slot.computed < first_draft <= len(slot.tokens)
        assert span.stop < self.limits.session_len
        assert 0 <= span.samples <= span.stop - span.start
        unused = self.limits.drafts * (2 if self.drafter else 1)
        assert len(slot.pages) * PAGE_TOKENS - unused < span.stop + PAGE_TOKENS
        recurrent = self.limits.recurrent
        slot.computed = first_draft if recurrent else span.stop
        self.reach[slot.sampling.seed] = max(self.reach[slot.sampling.seed], span.stop)

        context = crc32(b"".join(self._pool[page] for page in slot.pages)[: span.start * CELL_BYTES])
        if recurrent and span.start:
            state = self._states[span.slot if span.restore < 0 else span.restore]
            assert state == context, "a state has taken other tokens than those before its span"
        if span.snapshot >= 0:
            assert span.snapshot_at % PAGE_TOKENS == 0 and span.start < span.snapshot_at
            assert span.snapshot_at <= first_draft + span.slack
            self._states[span.snapshot] = "padding"
        read, right, failed = slot.tokens[:first_draft] + list(span.drafts), True, False
        inputs = embedded(read, slot.tiles)
        for position in range(span.start, span.stop):
            cell = make_cell(context, inputs[position], self.resident.get(slot.adapter_slot))
            page, row = divmod(position, PAGE_TOKENS)
            self._pool[slot.pages[page]][row * CELL_BYTES : (row + 1) * CELL_BYTES] = cell
            if self.limits.window:
                self._window_pool[slot.window_pages[page]][row] = cell
            context = crc32(cell, context)
            if position < first_draft:
                self._states[span.slot] = context
            if span.snapshot >= 0 and position + 1 == span.snapshot_at <= first_draft:
                self._states[span.snapshot] = context
            if position < span.stop - span.samples:
                continue
            sample = self._sample(slot, read[: position + 1], context, next(masks))
            right = right and read[position] == slot.tokens[position] and not (failed and span.drafts)
            failed = sample.id < 0
            if position + 1 >= slot.prompt_len and right:
                assert len(slot.tokens) == position + 1, "a token is sampled twice"
                slot.tokens.append(max(sample.id, 0))
                slot.computed = slot.computed if recurrent else position + 1
            yield sample if right else Token(REJECTED, 0.0)

    @staticmethod
    def _sample(slot, history, context, mask):
        if POISON in history:
            return Token(NOT_FINITE, float("nan"))
        if len(history) < slot.prompt_len:
            return make_sample(context, history, slot.tokens[len(history)], slot.sampling)
        allowed = range(VOCAB)
        if mask is not None:
            allowed = [id for id in allowed if mask[id // 32] >> id % 32 & 1]
        if len(history) - slot.prompt_len < slot.bias.min_tokens:
            allowed = [id for id in allowed if id not in slot.bias.banned]
        return make_sample(context, history, None, slot.sampling, allowed)


class Pending:
    def __init__(self, runner, samples):
        self._runner = runner
        self._samples = samples

    def result(self):
        assert self._runner.pending.pop(0) is self
        if self._samples and isinstance(self._samples[0], int):
            return np.array(self._samples)
        rows = np.zeros(len(self._samples), SAMPLE)
        rows["token"] = [sample.id for sample in self._samples]
        rows["logprob"] = [sample.logprob for sample in self._samples]
        for index, sample in enumerate(self._samples):
            for rank, (token, logprob) in enumerate(sample.top):
                rows["top_tokens"][index, rank], rows["top_logprobs"][index, rank] = token, logprob
        return rows
