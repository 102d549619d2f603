"""Stop strings, found in text that arrives in pieces."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Iterable


class StopStrings:
    """Lets text through up to the first stop string, and holds back only what may yet become one.

    The first is the one that ends first, and then the longest, so how the text is chunked does not matter.
    """

    def __init__(self, stops: Iterable[str], *, inclusive: bool = False) -> None:
        """If `inclusive`, the stop string is let through too."""
        self._inclusive = inclusive
        self._stops = sorted({stop for stop in stops if stop})
        self._by_last_character: dict[str, tuple[str, ...]] = {}
        for stop in self._stops:
            self._by_last_character[stop[-1]] = (*self._by_last_character.get(stop[-1], ()), stop)
        self._held = ""
        self.found = False
        self.matched: str | None = None

    def feed(self, text: str) -> str:
        """The text that is now known to come before any stop string. Not to be called once one is found."""
        if not self._stops:
            return text
        end, new, text = len(self._held), text, self._held + text
        for character in new:  # only a new character can end one, so held text is never searched again
            end += 1
            if (stops := self._by_last_character.get(character)) and text.endswith(stops, 0, end):
                self.found, self._held = True, ""
                self.matched = max((stop for stop in stops if text.endswith(stop, 0, end)), key=len)
                return text[: end if self._inclusive else end - len(self.matched)]
        safe = 0
        while not self._begins_a_stop(text[safe:]):  # ends, since "" begins them all
            safe += 1
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        """The held text, once no more will come."""
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str) -> bool:
        # In sorted order, the strings that begin with a text come straight after it.
        index = bisect_left(self._stops, text)
        return index < len(self._stops) and self._stops[index].startswith(text)
