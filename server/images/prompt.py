"""Images among a prompt's tokens.

While the chat template runs, an image is a sentinel that no client can guess. So only a real image gets
placeholders, and a marker that a user has typed, such as HTML's <img>, is spelled out as the text that it is.
"""

from __future__ import annotations

from collections.abc import Sequence

from ... import NybbleError
from ..text.tokenizer.control_tokens import Rendered
from ..text.tokenizer.tokenizer import Tokenizer
from .layout import TileLayout
from .tiling import Tiling

PlaceholderRange = tuple[int, int]  # the start and stop of a tile's placeholders


class ImageFormat:
    def __init__(self, tiling: Tiling, tile_tokens: int, tokenizer: Tokenizer) -> None:
        self._tile_tokens = tile_tokens
        self._tokenizer = tokenizer
        self._separator = tiling.separator
        self._placeholder = tiling.markers[0]
        if len(ids := tokenizer.encode(self._placeholder)) != 1:
            raise NybbleError(
                f"the tokenizer has no token {self._placeholder}, which stands for an image: "
                "copy the tokenizer's files from the vision model, not from its language model"
            )
        self._placeholder_id = ids[0]
        encoded = {marker: tokenizer.encode(marker) for marker in tiling.markers}
        self._spellings = {ids[0]: self._spell(marker) for marker, ids in encoded.items() if len(ids) == 1}

    def join(self, sentinel: str, parts: Sequence[str]) -> list[str]:
        """A message's text parts. Each image is the sentinel, which is joined to the texts beside it."""
        before, after = self._separator
        texts: list[list[str]] = []
        for part in filter(None, parts):
            last = texts[-1][-1] if texts else None
            if last is None or sentinel not in (last, part):
                texts.append([part])
            else:
                gap = after if last == sentinel else before
                texts[-1] += [part] if last.endswith(gap) or part.startswith(gap) else [gap, part]
        return list(map("".join, texts))

    def encode(
        self, first: list[int], texts: Sequence[Rendered], layouts: Sequence[TileLayout]
    ) -> tuple[list[int], list[PlaceholderRange]]:
        """After the ids of the text that opens the prompt, each image and the text that follows it."""
        ids, ranges = self._as_text(first), []
        for layout, text in zip(layouts, texts, strict=True):
            count = layout.tile_tokens or self._tile_tokens
            for token in self._tokenizer.encode(layout.text):
                if token == self._placeholder_id:
                    ranges.append((len(ids), len(ids) + count))
                    ids += [token] * count
                else:
                    ids.append(token)
            ids += self._as_text(self._encode_after_image(text))
        return ids, ranges

    def _encode_after_image(self, text: Rendered) -> list[int]:
        """As it is encoded after a marker. Some tokenizers put a space before a text that stands alone."""
        return self._tokenizer.encode_chat(Rendered(*(self._placeholder + each for each in text)))[1:]

    def _spell(self, marker: str) -> list[int]:
        halves = (self._tokenizer.encode(self._placeholder + half)[1:] for half in (marker[0], marker[1:]))
        return [token for half in halves for token in half]

    def _as_text(self, ids: list[int]) -> list[int]:
        if self._spellings.keys().isdisjoint(ids):
            return list(ids)
        return [each for token in ids for each in self._spellings.get(token, (token,))]
