"""A toy draft model or layer, for `FakeRunner`. It asserts that every cell which it reads is the right one.

A cell names the text up to its position, and the token that its row read. A layer's cell also says if it came
from the layer's own hidden state, since that serves only one step.
"""

from nybble.gpu.spans import PAGE_TOKENS


class FakeDrafter:
    def __init__(self, limits):
        self.rows = 0  # computed so far
        self.passes = []
        self.shared_rows = 0  # the last of a page, found as a choice with another next token had left it
        self._limits, self._ahead = limits, int(limits.drafter.is_layer)
        self._recurrent, self._states = limits.recurrent_drafter, {}  # by slot: the text that it has taken
        self._pool = [[None] * PAGE_TOKENS for _ in range(limits.pages)]

    def run(self, passes, pages, slots, rejected, guess):
        """`guess(slot)` is the draft after a slot's tokens and drafts."""
        first, pads = True, self._ahead or self._recurrent
        for spans in passes:
            assert 0 < len(spans) == len({span.slot for span in spans})
            assert sum(span.stop - span.start for span in spans) <= self._limits.step_tokens
            self.passes.append(spans)
            for span in spans:
                back, slot = rejected.get(span.slot, 0), slots[span.slot]
                assert back <= span.slack
                start, stop = span.start - back * (not (first and pads)), span.stop - back
                self._compute(slot, pages[span.slot], start, stop, first)
                if self._recurrent:
                    assert not start or self._states[span.slot] == slot.tokens[:start], "its state is stale"
                    self._states[span.slot] = (slot.tokens + slot.drafts)[: stop - len(span.drafts)]
                for position in range(stop, span.stop if first and pads else stop):
                    self._put(pages[span.slot], position, "padding")
                if span.samples:
                    assert stop + self._ahead == len(slot.tokens + slot.drafts), "it drafts at another place"
                    slot.drafts.append(guess(slot))
            first = not spans[0].samples

    def _compute(self, slot, pages, start, stop, first):
        assert 0 <= start < stop
        text, names = slot.tokens + slot.drafts, slot.names
        del names[len(slot.tokens) :]
        for token in text[len(names) :]:
            names.append(hash((names[-1] if names else 0, token)))
        if first:
            held = [cell for page in pages[: start // PAGE_TOKENS + 1] for cell in self._pool[page]][:start]
            wanted = list(zip(names[:start], text[self._ahead :], strict=False))
            for position in range(start) if held != wanted else ():
                if held[position] != wanted[position]:
                    assert self._ahead and position % PAGE_TOKENS == PAGE_TOKENS - 1, "a cell is stale"
                    assert len(held[position]) == 2 and held[position][0] == names[position]
                    self.shared_rows += 1
        own = ("own",) * (self._ahead and not first)
        for position in range(start, stop):
            self._put(pages, position, (names[position], text[position + self._ahead], *own))
        del names[len(slot.tokens) :]
        self.rows += stop - start

    def _put(self, pages, position, cell):
        self._pool[pages[position // PAGE_TOKENS]][position % PAGE_TOKENS] = cell
