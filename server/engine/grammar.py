"""Constrained decoding with llguidance: the bitmask of the tokens that a grammar allows next."""

from __future__ import annotations

import copy
import os
from collections.abc import Sequence
from itertools import accumulate
from types import SimpleNamespace

import msgspec
import numpy as np
from llguidance import LLExecutor, LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper
from llguidance.numpy import fill_next_token_bitmask, fill_next_token_bitmask_par
from numpy.typing import NDArray

from ...gpu.sampling import mask_words
from ..text.grammar.lark import MATCHER_LIMITS
from .ipc.messages import GRAMMAR_FAILED, NO_TOKEN_ERROR, Output, TokenBytes

# By default llguidance tokenizes the text that a grammar forces, and allows only those tokens. With this the
# model chooses among the tokenizations, so the engine needs no tokenizer.
NO_FORCING = '%llguidance {"no_forcing": true}\n'
MASK_THREADS, PARALLEL_MASKS = 8, 8  # fewer masks are not worth waking the threads for


class _Vocabulary(SimpleNamespace):
    """What llguidance takes for a tokenizer. It encodes nothing."""

    def __call__(self, text: bytes) -> list[int]:
        return []


class GrammarBackend:
    """What all matchers share: the vocabulary, and the threads that fill masks."""

    def __init__(self, pieces: TokenBytes) -> None:
        end = len(pieces.pieces)  # an id past the model's, since each request has its own stop ids
        special = [id for id in pieces.special_ids if id < end and pieces.pieces[id]]
        vocabulary = _Vocabulary(
            tokens=[*pieces.pieces, b"<end>"],
            special_token_ids=[*special, end],
            eos_token_id=end,
            bos_token_id=None,
        )
        self.tokenizer = LLTokenizer(TokenizerWrapper(vocabulary))
        self._words = mask_words(end)
        self._threads = LLExecutor(min(len(os.sched_getaffinity(0)), MASK_THREADS))

    def masks(self, constrained: Sequence[tuple[GrammarMatcher, Sequence[int]]]) -> NDArray[np.int32]:
        """For each matcher in turn: a mask for its next token, and one after each of its drafts."""
        *firsts, count = accumulate((1 + len(drafts) for _, drafts in constrained), initial=0)
        bits = np.zeros((count, self._words), np.int32)
        matchers = [(each.matcher, first) for (each, _), first in zip(constrained, firsts, strict=True)]
        if len(matchers) >= PARALLEL_MASKS:
            fill_next_token_bitmask_par(self._threads, matchers, bits)
        else:
            for matcher, first in matchers:
                fill_next_token_bitmask(matcher, bits, first)
        for (each, drafts), first in zip(constrained, firsts, strict=True):
            each.finish_masks(bits[first : first + 1 + len(drafts)], drafts)
        return bits


class GrammarMatcher:
    """One choice's state in its grammar. Only committed tokens advance it, so it survives preemption.

    Making one may take seconds, but releases the GIL. An error shows as a mask that allows nothing.
    """

    def __init__(self, tokenizer: LLTokenizer, grammar: str, stop_ids: frozenset[int]) -> None:
        limits = LLParserLimits(**MATCHER_LIMITS)
        self.matcher = LLMatcher(tokenizer, NO_FORCING + grammar, log_level=0, limits=limits)
        self._end = tokenizer.eos_token
        self._stop_ids = [id for id in stop_ids if 0 <= id < self._end]
        self.matcher.compute_bitmask()  # the first is the slowest, and the matcher caches it
        self.error = _error_of(self.matcher)

    def fork(self) -> GrammarMatcher:
        """An independent copy. It shares the compiled grammar, and so is cheap."""
        forked = copy.copy(self)
        forked.matcher = self.matcher.deep_copy()
        return forked

    def finish_masks(self, masks: NDArray[np.int32], drafts: Sequence[int]) -> None:
        """Given the matcher's mask and then zeros, make one for the next token, and one after each draft."""
        self.error = None
        matcher = self.matcher.deep_copy() if drafts else self.matcher
        for index, words in enumerate(masks.view(np.uint32)):
            if matcher.is_error():
                self.error, words[:] = _error_of(matcher), 0
                return
            self._mask_stop_ids(matcher, words.data)
            if index == len(drafts) or not _allows(words.data, drafts[index]):
                return  # a draft that is not allowed is not sampled, so no later sample counts
            matcher.consume_token(drafts[index])
            fill_next_token_bitmask(matcher, masks, index + 1)

    def advance(self, output: Output) -> Output:
        """Consume an output's tokens. The result finishes where the grammar does, or has its error."""
        matcher = self.matcher
        for index, token in enumerate(output.tokens[: -1 if output.finish == "stop" else None]):
            if not matcher.consume_token(token.id):
                tokens, error = output.tokens[:index], _error_of(matcher)
                return msgspec.structs.replace(output, tokens=tokens, finish="error", error=error)
            if matcher.is_stopped():
                tokens = output.tokens[: index + 1]
                return msgspec.structs.replace(output, tokens=tokens, finish="stop", error=None)
        if output.error != NO_TOKEN_ERROR:
            return output
        if not self.error and matcher.is_accepting():  # it is complete, and the request has no stop id
            return msgspec.structs.replace(output, finish="stop", error=None)
        return msgspec.structs.replace(output, error=self.error or NO_TOKEN_ERROR)

    def _mask_stop_ids(self, matcher: LLMatcher, words: memoryview) -> None:
        """A stop id ends the answer, so it is allowed only where the grammar ends before or after it."""
        complete = _allows(words, self._end)
        for id in self._stop_ids:
            if complete:
                words[id // 32] |= 1 << id % 32
            elif _allows(words, id) and matcher.validate_tokens([id, self._end]) < 2:
                words[id // 32] ^= 1 << id % 32


def _allows(words: memoryview, id: int) -> bool:
    return bool(words[id // 32] >> id % 32 & 1)


def _error_of(matcher: LLMatcher) -> str | None:
    """The first line of llguidance's message. The rest is the parser's state and the whole grammar."""
    if not matcher.is_error():
        return None
    reason = matcher.get_error().partition("\n")[0][:300]
    return f"{GRAMMAR_FAILED} ({reason}); try a simpler schema or pattern"
