"""`nybble eval` against the float64 oracle, and what it refuses."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle

TEXT = "The quick brown fox jumps over the lazy dog; größer, 更大.\n" * 20


@pytest.fixture
def model(tmp_path):
    return write_checkpoint(tmp_path / "model")


@pytest.fixture
def evaluate(tmp_path, model):
    def evaluate(*flags, text=None):
        (tmp_path / "text").write_bytes(TEXT.encode() if text is None else text)
        command = ["eval", model, "--text", tmp_path / "text", "--device", "cpu", *flags]
        return CliRunner().invoke(nybble, list(map(str, command)))

    return evaluate


def test_every_figure_matches_the_oracle(tmp_path, model, evaluate):
    reference = write_checkpoint(tmp_path / "reference", rope_theta=9000.0)
    flags = ["--windows", 2, "--window-tokens", 300, "--dtype", "float32", "--json"]
    result = json.loads(evaluate("--reference", reference, *flags).stdout)
    windows = np.reshape(Tokenizer(model, vocab_size=320, stop_ids=()).encode(TEXT)[:600], (2, 300))
    ours, theirs = (
        np.vstack([oracle.logprobs(m, list(w))[:-1] for w in windows]) for m in (model, reference)
    )
    targets = np.arange(598), windows[:, 1:].ravel()
    assert result["scored_tokens"] == 598
    assert result["perplexity"] == pytest.approx(np.exp(-ours[targets].mean()), rel=1e-4)
    assert result["reference_perplexity"] == pytest.approx(np.exp(-theirs[targets].mean()), rel=1e-4)
    assert result["kl"] == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(axis=1).mean(), rel=1e-3)
    assert result["top1_agreement"] == pytest.approx((ours.argmax(1) == theirs.argmax(1)).mean())
    assert result["top1_agreement"] < 1


@pytest.mark.parametrize(("family", "opening"), [("gemma4", [317]), ("llama", [])])
def test_a_gemmas_windows_open_with_bos_though_its_tokenizer_adds_none(model, evaluate, family, opening):
    write_checkpoint(model, model_type=family)
    settings = json.loads((path := model / "tokenizer_config.json").read_text())
    path.write_text(json.dumps(settings | {"bos_token": "<|endoftext|>", "add_bos_token": False}))
    tokenizer = Tokenizer(model, vocab_size=320, stop_ids=())
    assert tokenizer.missing_prefix([5]) == opening  # as for a raw prompt, and for calibration
    result = json.loads(evaluate("--windows", 2, "--window-tokens", 9, "--dtype", "float32", "--json").stdout)
    bodies = np.reshape(tokenizer.encode(TEXT)[: 2 * (9 - len(opening))], (2, -1))
    windows = [opening + body for body in bodies.tolist()]
    scores = [oracle.logprobs(model, window)[np.arange(8), window[1:]] for window in windows]
    assert result["scored_tokens"] == 16
    assert result["perplexity"] == pytest.approx(np.exp(-np.mean(scores)), rel=1e-4)


def test_with_no_reference_it_gives_perplexity_over_the_windows_that_there_are(evaluate):
    printed = evaluate().stdout
    assert "1022 tokens scored, in 2 windows of 512" in printed
    assert "perplexity" in printed
    assert "kl" not in printed.split()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_reads_like_a_clean_one(evaluate, encoding):
    saved = TEXT.replace("\n", "\r\n").encode(encoding)
    assert evaluate("--json", text=saved).stdout == evaluate("--json").stdout


@pytest.mark.parametrize(
    ("flags", "text", "message"),
    [
        ([], b"", "has 0 tokens, and 1 x 512 = 512 are needed"),
        (["--windows", 3, "--window-tokens", 4], b"0123456789", "has 10 tokens, and 3 x 4 = 12 are needed"),
        ([], "größer".encode("latin-1"), "is not UTF-8"),
        (["--windows", 10**20], b"0123456789", "has 10 tokens"),
        (["--window-tokens", 2000], None, "takes at most 1024"),
        (["--session-len", 100], None, "--window-tokens is 512, and --session-len is only 100"),
    ],
)
def test_what_cannot_be_measured_is_refused_with_the_figures(evaluate, flags, text, message):
    result = evaluate(*flags, text=text)
    assert (result.exit_code, result.stdout) == (1, "")
    assert message in result.stderr


def test_the_claimed_format_is_the_models_and_not_the_references(tmp_path, evaluate):
    reference = write_checkpoint(tmp_path / "reference", group_size=64)
    flags = ["--reference", reference, "--windows", 1, "--window-tokens", 4, "--model-format"]
    assert evaluate(*flags, "hf").exit_code == 0
    assert "the weights are not quantized" in evaluate(*flags, "awq").stderr


def test_a_reference_with_another_vocabulary_is_refused(tmp_path, evaluate):
    result = evaluate("--reference", write_checkpoint(tmp_path / "other", vocab_size=400))
    assert result.exit_code == 1
    assert "the model has 320 tokens and the reference 400" in result.stderr


def test_a_token_that_the_model_has_no_row_for_is_refused(tmp_path, model, evaluate):
    larger = write_checkpoint(tmp_path / "larger", vocab_size=321)
    (larger / "tokenizer.json").replace(model / "tokenizer.json")
    result = evaluate("--window-tokens", 3, text=b"a<|im_end|>b")
    assert "holds token 320, and the model has only 320" in result.stderr
