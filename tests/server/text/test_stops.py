from hypothesis import given, settings
from hypothesis import strategies as st

from nybble.server.text.stops import StopStrings


def before_first_stop(text, stops):
    """By the definition: read a character at a time until the text ends with a stop string."""
    for end in range(len(text) + 1):
        if lengths := [len(stop) for stop in stops if stop and text[:end].endswith(stop)]:
            return text[: end - max(lengths)]
    return None


@settings(max_examples=400)
@given(pieces=st.lists(st.text("ab北", max_size=4)), stops=st.lists(st.text("ab北", max_size=5), max_size=4))
def test_exactly_the_text_that_cannot_begin_a_stop_is_let_through(pieces, stops):
    matcher, seen, sent = StopStrings(stops), "", ""
    for piece in pieces:
        seen += piece
        sent += matcher.feed(piece)
        wanted = before_first_stop(seen, stops)
        assert matcher.found == (wanted is not None)
        if matcher.found:
            assert sent + matcher.flush() == wanted
            return
        doubtful = [n for n in range(len(seen)) if any(stop.startswith(seen[n:]) for stop in stops)]
        assert sent == seen[: min(doubtful, default=len(seen))]
    assert sent + matcher.flush() == seen


def test_a_stop_across_three_pieces_is_not_sent():
    matcher = StopStrings(["END"])
    assert [matcher.feed(piece) for piece in ["aE", "Nd", "E", "N", "Dx"]] == ["a", "ENd", "", "", ""]
    assert matcher.found
