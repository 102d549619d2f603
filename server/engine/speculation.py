"""Guesses a request's next tokens from its own: what followed the last time that it ended as it does now."""

from __future__ import annotations

from collections.abc import Sequence

SHORTEST_MATCH, LONGEST_MATCH = 2, 6  # in tokens
WINDOW_TOKENS = 32768  # bounds the time of a search
MAX_REST_STEPS = 32


class Drafter:
    """For one request. After each miss in a row, it sits out twice as many steps."""

    __slots__ = ("_next_rest", "_rest", "_seen", "_text")

    def __init__(self) -> None:
        self._text = ""  # the latest tokens, a character for each, so that `str.rfind` does the searching
        self._seen = 0  # tokens
        self._rest = self._next_rest = 0  # steps

    def propose(self, tokens: Sequence[int], unseen: int, most: int) -> tuple[int, ...]:
        """Up to `most` tokens to follow `tokens` and the `unseen` ones that are still on the device."""
        if self._rest:
            self._rest -= 1
            return ()
        fresh = tokens[max(self._seen, len(tokens) - WINDOW_TOKENS) :]
        self._text = text = (self._text + "".join(map(chr, fresh)))[-WINDOW_TOKENS:]
        self._seen = len(tokens)

        # Wherever a longer ending matches, the shorter does too. So each search goes on from the last.
        matched, end = 0, len(text) - 1
        for length in range(SHORTEST_MATCH, LONGEST_MATCH + 1):
            if (found := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, found + length
        if not matched:
            return ()
        count = unseen + min(most, 2 * matched - 1)  # a short match is weak evidence
        sequel = text[end : end + count] * count  # one that reaches the present goes round again
        return tuple(map(ord, sequel[unseen:count]))

    def observe(self, accepted: int) -> None:
        if accepted:
            self._next_rest = 0
        else:
            self._rest, self._next_rest = self._next_rest, min(2 * self._next_rest or 1, MAX_REST_STEPS)
