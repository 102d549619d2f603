"""Masks that depend only on the answer so far: allowed tokens, bad words, and the budget for reasoning."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from functools import cached_property

import numpy as np
from numpy.typing import NDArray

from ...gpu.sampling import mask_words
from .ipc.messages import ThinkingBudget, TokenRules


class RuleMasks:
    """One request's rules. Its choices' answers only ever grow, and drafts leave no trace."""

    def __init__(self, rules: TokenRules, pieces: Sequence[bytes]) -> None:
        self._rules, self._pieces = rules, pieces
        self._done_thinking: set[int] = set()  # choices
        # By the token before its last: each bad word's prefix, and the token that would complete it.
        self._bad_words = defaultdict[int, list[tuple[list[int], int]]](list)
        for *prefix, last in rules.bad_words:
            self._bad_words[prefix[-1]].append((prefix, last))

    def restrict(
        self, masks: NDArray[np.int32], choice: int, answer: Sequence[int], drafts: Sequence[int]
    ) -> None:
        """Clear bits in the mask for the next token, and in the one after each draft."""
        budget = self._rules.thinking
        for count, words in enumerate(masks.view(np.uint32)):
            tokens = [*answer, *drafts[:count]] if count else answer
            if budget and len(tokens) >= budget.tokens and self._is_thinking(budget, choice, tokens, count):
                forced = _next_of(budget.end_ids, tokens)
                if words[forced // 32] >> forced % 32 & 1:  # or a grammar is inside a character
                    words[:] = 0
                    words[forced // 32] = 1 << forced % 32
                    continue
            if self._rules.allowed:
                words &= self._allowed
            for prefix, last in self._bad_words.get(tokens[-1], ()) if tokens else ():
                if list(tokens[-len(prefix) :]) == prefix:
                    words[last // 32] &= ~np.uint32(1 << last % 32)

    @cached_property
    def _allowed(self) -> NDArray[np.uint32]:
        bits = np.zeros(32 * mask_words(len(self._pieces)), bool)
        bits[np.frombuffer(self._rules.allowed, np.int32)] = True
        return np.packbits(bits, bitorder="little").view(np.uint32)

    def _is_thinking(self, budget: ThinkingBudget, choice: int, tokens: Sequence[int], drafts: int) -> bool:
        """By their text, since a model may spell a marker with other tokens than the tokenizer would."""
        if choice in self._done_thinking:
            return False
        text = b"".join(self._pieces[token] for token in tokens).lstrip()
        thinking = text.startswith(budget.opening) and budget.end.lstrip() not in text
        if not (thinking or drafts or budget.opening.startswith(text)):
            self._done_thinking.add(choice)
        return thinking


def _next_of(marker: Sequence[int], tokens: Sequence[int]) -> int:
    """The marker's next token, after as much of it as the tokens end in."""
    lengths = range(len(marker) - 1, 0, -1)
    return marker[next((n for n in lengths if tuple(tokens[-n:]) == marker[:n]), 0)]
