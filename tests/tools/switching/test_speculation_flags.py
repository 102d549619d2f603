"""LMDeploy's and vLLM's ways to ask for speculation."""

import shlex

import click
import pytest

from nybble import NybbleError, SpeculativeConfig, pipeline
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.switching.commands import translate

CONTEXT = click.Context(nybble, **nybble.context_settings)


def translated(flags, command="serve"):
    line = translate([command, "a/M", *shlex.split(flags)], lambda name: nybble.get_command(CONTEXT, name))
    given = nybble.get_command(CONTEXT, command).make_context(command, line.argv[1:], CONTEXT).params
    return given["speculate"], given["draft_model"], given["draft_tokens"]


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("""-sc '{"method": "deepseek_mtp", "num_speculative_tokens": 2}'""", ("mtp", None, 2)),
        ("""--speculative_config '{"model": "[ngram]", "num_speculative_tokens": 10}'""", ("ngram", None, 7)),
        ("-sc.model a/D -sc.revision r -sc.max_model_len 9", ("draft", "a/D@r", None)),
        ("-sc.model a/M", ("mtp", None, None)),
        ("-sc.method draft_model -sc.model a/M", ("draft", "a/M", None)),
        ("--spec-tokens 3 --spec-model D --spec-method draft_model", ("draft", "D", 3)),
        ("--speculative-model D --num-speculative-tokens 3", ("draft", "D", 3)),
        ("--speculate ngram --spec-tokens 3", ("ngram", None, 3)),
        ("--speculative-num-draft-tokens 1", ("off", None, None)),
    ],
)
def test_each_spelling(flags, wanted):
    assert translated(flags) == wanted


@pytest.mark.parametrize("command", ["serve", "chat", "plan"])
def test_lmdeploys_flags_on_each_command(command):
    flags = (
        "--speculative-algorithm qwen3_5_mtp --speculative-draft-model a/M --speculative-num-draft-tokens 3"
    )
    assert translated(flags, command) == ("mtp", None, 3)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--speculative-algorithm eagle3 --speculative-draft-model D", "eagle3 is not supported"),
        ("-sc.method medusa", "medusa is not supported"),
        ("-sc.method mtp -sc.model D", "own draft layer: leave D out"),
        ("-sc.method draft_model", "needs a model"),
        ("-sc.method mtp --spec-tokens 0", "expected a whole number above 0"),
        ("-sc.model 3", "expected a folder or a hub id"),
        ("-sc.method mtp -sc.rejection_sample_method synthetic", "changes the answer"),
        ("-sc []", "expected a JSON object"),
    ],
)
def test_what_we_lack_is_refused_by_name(flags, message):
    with pytest.raises(click.UsageError, match=message):
        translated(flags)


def test_the_pipeline_takes_lmdeploys_config(tmp_path):
    model, draft = write_checkpoint(tmp_path / "model"), write_checkpoint(tmp_path / "draft", vocab_size=300)
    with pytest.raises(NybbleError, match="another vocabulary"):
        pipeline(model, speculative_config=SpeculativeConfig("draft_model", draft, 2))
    with pytest.raises(NybbleError, match="--speculate mtp needs a draft layer"):
        pipeline(model, speculative_config=SpeculativeConfig(method="deepseek_mtp"))
    with pytest.raises(NybbleError, match="a head for EAGLE"):
        pipeline(model, draft_model="someone/EAGLE3-LLaMA3.1-8B")
