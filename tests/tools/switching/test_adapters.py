"""LMDeploy's and vLLM's ways to give LoRA adapters."""

import shlex

import click
import pytest
from click.testing import CliRunner

from nybble.tools.cli import nybble
from nybble.tools.switching.commands import translate

CONTEXT = click.Context(nybble, **nybble.context_settings)
TWO = {"a": "x", "owner/b": "owner/y@v1"}
JSON_FORM = """'{"name": "owner/b", "path": "owner/y@v1", "base_model_name": "M"}'"""


def parameters(text):
    name, *rest = translate(shlex.split(text), lambda name: nybble.get_command(CONTEXT, name)).argv
    return nybble.get_command(CONTEXT, name).make_context(name, rest, CONTEXT).params


@pytest.mark.parametrize(
    ("line", "adapters"),
    [
        ("serve M", None),
        ("serve M --enable-lora --max-loras 4", None),
        ("serve api_server M --adapters a=x owner/b=owner/y@v1 --tp 1", TWO),
        ("chat --adapters a=x M --adapters owner/b=owner/y@v1", TWO),
        ("plan M --adapters some/folder", {"default": "some/folder"}),
        ("serve M --adapters lr=1,r=8", {"default": "lr=1,r=8"}),
        ("serve M --adapters a=lr=1,r=8", {"a": "lr=1,r=8"}),
        ("replicas M --enable-lora --lora-modules a=x owner/b=owner/y@v1 --max-lora-rank 64", TWO),
        (f"serve M --lora-modules a=x {JSON_FORM} --max-cpu-loras 9 --fully-sharded-loras", TWO),
        (f"serve M --lora-modules {JSON_FORM} a=x", TWO),
        ("serve M --config c.yaml", TWO),
        ("serve --lora-modules a=x owner/b=owner/y@v1 --max-lora-cls-labels 2 --model M", TWO),
        ("serve M --adapters a=x, owner/b=owner/y@v1", TWO),
        ("serve M --adapters 'a=x, owner/b=owner/y@v1,'", TWO),
        ("serve M --lora-modules ''", None),
    ],
)
def test_forms(tmp_path, monkeypatch, line, adapters):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "lr=1,r=8").mkdir()
    (tmp_path / "c.yaml").write_text("lora-modules:\n- a=x\n- {name: owner/b, path: owner/y@v1}")
    assert parameters(line)["adapters"] == adapters


def test_they_can_come_from_the_environment(monkeypatch):
    monkeypatch.setenv("NYBBLE_SERVE_ADAPTERS", "a=x, owner/b=owner/y@v1")
    assert parameters("serve M")["adapters"] == TWO


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--adapters a=x --lora-modules a=y", "two adapters are named 'a'"),
        ("--adapters x y", "two adapters are named 'default'"),
        ("--adapters =x", "an adapter's name"),
        ("--adapters a=", "needs a path"),
        ("--adapters M=x", "names both the model and an adapter"),
        ("--adapters a=nowhere", "the adapter 'a': there is no folder 'nowhere'"),
        ('--lora-modules \'{"name": "a"}\'', "expected {"),
        ("--lora-modules {", "expected {"),
        ("--lora-modules [{}]", "not in a JSON list"),
        ("--adapters ''", "needs a path"),
        ("--lora-target-modules q_proj", "all its targets"),
    ],
)
def test_refusals(tmp_path, flags, message):
    (tmp_path / "M").mkdir()
    result = CliRunner().invoke(
        nybble, ["chat" if "lora" not in flags else "serve", str(tmp_path / "M"), *shlex.split(flags)]
    )
    assert result.exit_code in (1, 2) and message in result.stderr
