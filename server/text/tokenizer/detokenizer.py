"""Token ids to text, a token at a time, in constant time for each."""

from __future__ import annotations

from codecs import utf_8_decode
from collections.abc import Sequence
from itertools import islice

from .vocabulary import Vocabulary

_LONGEST_CHARACTER_BYTES = 4


class Detokenizer:
    """What `feed` and `flush` return joins to what decoding all the ids at once would give.

    With a `context`, that is the text that follows the context's own: a first word keeps its space, and a
    character that the context began is completed. Bytes that are not UTF-8 become U+FFFD.
    """

    def __init__(
        self, vocabulary: Vocabulary, context: Sequence[int] = (), *, verbatim: bool = False
    ) -> None:
        """`verbatim` keeps a first space even with no context, for text that a grammar has chosen."""
        self._pieces = vocabulary.pieces
        self._special_ids = vocabulary.special_ids
        self._strip_space = vocabulary.dummy_space and not verbatim
        self._unfinished = b""  # the first bytes of a character

        printed = (token for token in reversed(context) if token not in self._special_ids)
        for token in reversed(list(islice(printed, _LONGEST_CHARACTER_BYTES))):
            self.feed(token)

    def feed(self, token: int, *, print_special: bool = False) -> str:
        """The characters that this token completes."""
        if token in self._special_ids and not print_special:
            return ""
        data = self._unfinished + self._pieces[token]
        if self._strip_space and data:
            self._strip_space = False
            data = data.removeprefix(b" ")
        text, used = utf_8_decode(data, "replace", False)
        self._unfinished = data[used:]
        return text

    def flush(self) -> str:
        """What is left when the text ends in the middle of a character."""
        data, self._unfinished = self._unfinished, b""
        return data.decode(errors="replace")
