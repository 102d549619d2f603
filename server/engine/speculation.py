"""Draft tokens for speculative decoding (Leviathan et al., 2023, arXiv:2211.17192), with no draft model.

This is prompt lookup decoding (Saxena, 2023): find the sequence's last n-gram earlier in the sequence, and
propose what followed it. `Choice.verify` accepts or rejects the drafts.
"""

from __future__ import annotations

from collections.abc import Sequence

MIN_NGRAM, MAX_NGRAM = 2, 6  # in tokens
WINDOW_TOKENS = 32768  # bounds the time of a search
MAX_BACKOFF_STEPS = 32


class NgramProposer:
    """For one choice. It backs off exponentially while none of its drafts is accepted."""

    __slots__ = ("_backoff", "_next_backoff", "_seen", "_text")

    def __init__(self) -> None:
        self._text = ""  # the latest tokens, a character for each, so that `str.rfind` does the searching
        self._seen = 0  # tokens
        self._backoff = self._next_backoff = 0  # steps

    def propose(self, tokens: Sequence[int], in_flight: int, limit: int) -> tuple[int, ...]:
        """Up to `limit` tokens to follow `tokens` and the `in_flight` ones that are still on the device."""
        if self._backoff:
            self._backoff -= 1
            return ()
        new = tokens[max(self._seen, len(tokens) - WINDOW_TOKENS) :]
        self._text = text = (self._text + "".join(map(chr, new)))[-WINDOW_TOKENS:]
        self._seen = len(tokens)

        # Wherever a longer suffix matches, the shorter does too. So each search resumes from the last.
        matched, end = 0, len(text) - 1
        for length in range(MIN_NGRAM, MAX_NGRAM + 1):
            if (found := text.rfind(text[-length:], 0, end)) < 0:
                break
            matched, end = length, found + length
        if not matched:
            return ()
        count = in_flight + min(limit, 2 * matched - 1)  # a short match is weak evidence
        continuation = text[end : end + count] * count  # repeats if it reaches the end
        return tuple(map(ord, continuation[in_flight:count]))

    def observe(self, accepted: int) -> None:
        if accepted:
            self._next_backoff = 0
        else:
            self._backoff = self._next_backoff
            self._next_backoff = min(2 * self._backoff or 1, MAX_BACKOFF_STEPS)
