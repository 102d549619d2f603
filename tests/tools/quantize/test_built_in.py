"""The default calibration text."""

import json
import logging
from pathlib import Path

import numpy as np
import pytest

from nybble.server.text.templates.template import ChatTemplate
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.quantize.built_in import built_in_text
from nybble.tools.quantize.job import Options, quantize
from nybble.tools.quantize.windows import Sizes, from_text


@pytest.fixture
def tokenizer(model):
    return Tokenizer(Path(model), vocab_size=320, stop_ids=())


def runs(windows):
    return {tuple(ids[n : n + 64]) for ids in windows.tolist() for n in range(len(ids) - 64)}


def test_a_few_windows_have_every_kind_of_text_and_none_that_is_held_out(tokenizer):
    found = built_in_text(tokenizer, Sizes(8, 8, 2048))
    assert found.windows.shape == found.held_out.shape == (8, 2048)
    text = b"".join(tokenizer.vocabulary.pieces[id] for id in found.windows.ravel()).decode(errors="ignore")
    assert all(part in text for part in ("The siege of", "import logging", "Le conseil"))
    assert "%%" not in text and "assistant: " not in text
    opening = tokenizer.template.render([{"role": "user", "content": "A bakery"}]).partition("A bakery")[0]
    assert text.startswith(f"{opening}A bakery")
    assert not runs(found.windows) & runs(found.held_out)


def test_with_no_template_a_chat_is_plain_text(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "template", None)
    ids = tokenizer.encode("user: A bakery")
    assert built_in_text(tokenizer, Sizes(1, 0, len(ids))).windows.tolist() == [ids]


def test_a_template_that_writes_the_time_gives_the_same_text_again(tokenizer, monkeypatch, tmp_path):
    source = "{% macro now() %}{{ strftime_now('%f') }}{% endmacro %}Time: {{ now() }} {{ messages }}"
    monkeypatch.setattr(tokenizer, "template", ChatTemplate(source, {}))
    (path := tmp_path / "chats.jsonl").write_text(json.dumps([{"role": "user", "content": "Hi"}]))
    sizes = Sizes(1, 0, 16)
    for make in (lambda: built_in_text(tokenizer, sizes), lambda: from_text(str(path), tokenizer, sizes)):
        first, again = make().windows, make().windows
        assert b"".join(tokenizer.vocabulary.pieces[id] for id in first[0]).startswith(b"Time: ")
        assert np.array_equal(first, again)


def test_a_chat_that_the_template_refuses_is_plain_text(tokenizer, monkeypatch):
    monkeypatch.setattr(tokenizer, "template", ChatTemplate("{{ raise_exception('No') }}", {}))
    ids = tokenizer.encode("user: A bakery")
    assert built_in_text(tokenizer, Sizes(1, 0, len(ids))).windows.tolist() == [ids]


def test_more_windows_than_the_text_holds_are_varied_and_repeatable(tokenizer, caplog):
    with caplog.at_level(logging.INFO):
        found, again = (built_in_text(tokenizer, Sizes(300, 2, 512)).windows for _ in range(2))
    assert "Calibration takes 153600 tokens, and reuses" in caplog.text
    assert np.array_equal(found, again) and found.max() < tokenizer.vocabulary.known_tokens
    assert len(runs(found)) > 0.99 * 300 * (512 - 64)


@pytest.mark.parametrize("sizes", [Sizes(0, 1, 4), Sizes(9, 0, 4), Sizes(1, 200, 512), Sizes(1, 1, 100_000)])
def test_any_size_can_be_had(tokenizer, sizes):
    found = built_in_text(tokenizer, sizes)
    assert found.windows.shape == (sizes.samples, sizes.length)
    assert found.held_out.shape == (sizes.held_out, sizes.length)


def test_the_default_takes_more_windows_of_it_than_of_a_file(model, text, tmp_path):
    def windows(name, dataset):
        options = Options(calib_dataset=dataset, calib_seqlen=8, eval_samples=1, device="cpu")
        return quantize(model, tmp_path / name, options, method="smooth").calibration_windows

    assert (windows("a", None), windows("b", str(text))) == (32, 16)
