import random

from hypothesis import given
from hypothesis import strategies as st

from nybble.server.text.tokenizer.detokenizer import Detokenizer

LETTERS = st.one_of(st.sampled_from(" ab\nthe北é🌧"), st.characters(codec="utf-8"))
TEXTS = st.lists(st.one_of(LETTERS, st.sampled_from(["<s>", "<|im_end|>"])), max_size=20).map("".join)


def streamed(tokenizer, ids, context=(), **options):
    detokenizer = Detokenizer(tokenizer.vocabulary, context)
    return [*(detokenizer.feed(token, **options) for token in ids), detokenizer.flush()]


@given(text=TEXTS, print_special=st.booleans())
def test_the_pieces_join_to_what_the_library_decodes(ours_and_library, text, print_special):
    ours, library = ours_and_library
    ids = library.encode(text).ids
    wanted = library.decode(ids, skip_special_tokens=not print_special)
    assert "".join(streamed(ours, ids, print_special=print_special)) == wanted


@given(text=TEXTS, data=st.data())
def test_an_answer_continues_its_prompt_wherever_they_meet(ours_and_library, text, data):
    ours, library = ours_and_library
    ids = library.encode(text).ids
    cut = data.draw(st.integers(0, len(ids)))
    whole_characters = streamed(ours, ids[:cut])[:-1]
    assert "".join(whole_characters + streamed(ours, ids[cut:], context=ids[:cut])) == library.decode(ids)


def test_any_ids_decode_as_the_library_does(ours_and_library):
    ours, library = ours_and_library
    rng = random.Random(0)
    for _ in range(300):
        ids = rng.choices(range(library.get_vocab_size()), k=8)
        got = "".join(streamed(ours, ids))
        if library.token_to_id("<0x00>") is None:
            assert got == library.decode(ids)
        else:  # the library blanks a whole run of byte tokens if any is bad; we keep the good ones
            assert got == library.decode(ids) or "\ufffd" in got


def test_an_emoji_in_four_tokens_comes_once_and_whole(load):
    ids = [3 + byte for byte in "🌧".encode()]
    assert streamed(load(), ids) == ["", "", "", "🌧", ""]
    assert streamed(load(), ids[:3]) == ["", "", "", "\ufffd"]


def test_the_first_word_keeps_its_space_after_a_prompt_only(load):
    tokenizer = load()
    a, b = tokenizer.encode("a b")
    assert streamed(tokenizer, [b], context=[1, a, 2, 2, 2, 2, 2]) == [" b", ""]
    assert streamed(tokenizer, [b], context=[1]) == ["b", ""]


def test_a_row_with_no_token_prints_nothing(load):
    assert streamed(load(vocab_size=300), [299]) == ["", ""]
