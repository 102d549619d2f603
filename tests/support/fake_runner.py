"""A toy model on a toy device, for testing what schedules them.

A position's cell in the pool is a checksum of its token and of every cell that it reads through its slot's
page table, and picks come from that checksum. So any stale, foreign or unwritten cell changes the answer.
`solo` works out the right answer with no pages at all. The device asserts the rules of spans and limits.
"""

from collections import Counter
from dataclasses import dataclass
from zlib import crc32

import numpy as np

from nybble.gpu.sampling import NOT_FINITE, PICK, Sampling
from nybble.gpu.spans import PAGE_TOKENS
from nybble.server.engine.messages import Token

VOCAB = 40
POISON = VOCAB  # never sampled; once it is in the context, the logits are not finite
CELL_BYTES = 4


def make_cell(context, token):
    return (hash((context, token)) % 2**32).to_bytes(CELL_BYTES, "little")


def make_pick(context, forced, sampling):
    token = hash((context, sampling.seed)) % VOCAB if forced is None else forced
    top = tuple(((context + rank) % VOCAB, -float(rank)) for rank in range(sampling.top_logprobs))
    return Token(token, -float(context % 2**20), top)


def solo(request, session_len):
    """The scored prompt, the answer and the finish that a request is owed."""
    tokens, scored, answer = list(request.prompt), [], []
    context = 0
    for position in range(min(len(tokens) + request.max_tokens, session_len) - 1):
        context = crc32(make_cell(context, tokens[position]), context)
        in_prompt = position + 1 < len(request.prompt)
        if in_prompt and not request.score_prompt:
            continue
        if POISON in tokens[: position + 1]:
            return scored, answer, "error"
        if in_prompt:
            scored.append(make_pick(context, tokens[position + 1], request.sampling))
            continue
        answer.append(make_pick(context, None, request.sampling))
        tokens.append(answer[-1].id)
        if tokens[-1] in request.stop_ids:
            return scored, answer, "stop"
    return scored, answer, "length"


@dataclass
class Slot:
    tokens: list
    prompt_len: int
    pages: list
    sampling: Sampling
    computed: int


class FakeRunner:
    def __init__(self, limits):
        self.limits = limits
        self.steps = []  # the spans of each
        self.reach = Counter()  # by seed: how far any span went
        self.pending = []
        self._slots = {}
        self._pool = [bytearray(b"\xff" * CELL_BYTES * PAGE_TOKENS) for _ in range(limits.pages)]

    def admit(self, slot, tokens, prompt_len, pages, sampling, bias=None):
        assert 0 <= slot < self.limits.slots
        assert prompt_len <= len(tokens) <= self.limits.session_len
        self._slots[slot] = Slot(list(tokens), prompt_len, list(pages), sampling, len(pages) * PAGE_TOKENS)

    def submit(self, spans):
        assert len(self.pending) < 2
        assert 0 < len(spans) == len({span.slot for span in spans})
        assert sum(span.stop - span.start for span in spans) <= self.limits.step_tokens
        assert sum(span.picks for span in spans) <= self.limits.step_picks
        self.steps.append(list(spans))
        for span in spans:
            self._slots[span.slot].pages += span.new_pages
        readers = Counter(page for span in spans for page in self._slots[span.slot].pages)
        for span in spans:
            written = self._slots[span.slot].pages[span.start // PAGE_TOKENS :]
            assert all(readers[page] == 1 for page in written), "a shared page is written"
        self.pending.append(Pending(self, [pick for span in spans for pick in self._compute(span)]))
        return self.pending[-1]

    def _compute(self, span):
        slot = self._slots[span.slot]
        assert span.start == slot.computed < span.stop <= len(slot.tokens)
        assert span.stop < self.limits.session_len
        assert 0 <= span.picks <= span.stop - span.start
        assert len(slot.pages) == -(-span.stop // PAGE_TOKENS)
        slot.computed = span.stop
        self.reach[slot.sampling.seed] = max(self.reach[slot.sampling.seed], span.stop)

        context = crc32(b"".join(self._pool[page] for page in slot.pages)[: span.start * CELL_BYTES])
        for position in range(span.start, span.stop):
            cell = make_cell(context, slot.tokens[position])
            page, row = divmod(position, PAGE_TOKENS)
            self._pool[slot.pages[page]][row * CELL_BYTES : (row + 1) * CELL_BYTES] = cell
            context = crc32(cell, context)
            if position < span.stop - span.picks:
                continue
            in_prompt = position + 1 < slot.prompt_len
            pick = make_pick(context, slot.tokens[position + 1] if in_prompt else None, slot.sampling)
            if POISON in slot.tokens[: position + 1]:
                pick = Token(NOT_FINITE, float("nan"))
            if not in_prompt:
                assert len(slot.tokens) == position + 1, "a token is sampled twice"
                slot.tokens.append(pick.id)
            yield pick


class Pending:
    def __init__(self, runner, picks):
        self._runner = runner
        self._picks = picks

    def result(self):
        assert self._runner.pending.pop(0) is self
        rows = np.zeros(len(self._picks), PICK)
        rows["token"] = [pick.id for pick in self._picks]
        rows["logprob"] = [pick.logprob for pick in self._picks]
        for index, pick in enumerate(self._picks):
            for rank, (token, logprob) in enumerate(pick.top):
                rows["top_tokens"][index, rank], rows["top_logprobs"][index, rank] = token, logprob
        return rows
