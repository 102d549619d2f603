"""Whether two checkpoints mean the same by each token id."""

from __future__ import annotations

from itertools import zip_longest
from pathlib import Path

from .files import FILES
from .tokenizer import Tokenizer

Checkpoint = tuple[Path, int]  # a folder, and the rows of its embedding


def first_difference(one: Checkpoint, other: Checkpoint) -> str | None:
    """Such as "token 7 is 'a' in it, and 'b'". Embeddings may be padded to different sizes, and a marker may
    be missing from one, as an image's is from a text model. A folder with only a config is taken on trust.
    """
    if not all(any((folder / name).exists() for name in FILES) for folder, _ in (one, other)):
        return None
    ours, theirs = (
        Tokenizer(folder, vocab_size=size, stop_ids=(), template="-").vocabulary
        for folder, size in (one, other)
    )
    markers = ours.special_ids | theirs.special_ids
    for token, pieces in enumerate(zip_longest(ours.pieces, theirs.pieces, fillvalue=b"")):
        if pieces[0] != pieces[1] and (all(pieces) or token not in markers):
            first, second = (repr(it.decode(errors="backslashreplace")) if it else "missing" for it in pieces)
            return f"token {token} is {first} in it, and {second}"
    return None
