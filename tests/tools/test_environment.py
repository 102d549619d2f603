import os

import click
import pytest
from click.testing import CliRunner

from nybble.tools.cli import nybble
from nybble.tools.environment import variable_of
from nybble.tools.serve import serve


@pytest.fixture
def parsed(monkeypatch):
    """What `serve` would be called with."""

    def parse(*words, **variables):
        monkeypatch.setattr(os, "environ", variables)
        try:
            return serve.make_context("serve", list(words)).params
        finally:
            monkeypatch.undo()

    return parse


def refusal(*words, **variables):
    result = CliRunner().invoke(nybble, ["serve", *words], env=variables)
    assert result.exit_code == 2, result.output
    return result.output


def trials(option):
    """Pairs of a variable's value and the same on the command line. Some are valid for any kind of flag."""
    if option.is_flag:
        return [("true", option.opts[:1]), ("false", option.secondary_opts[:1])]
    texts = getattr(option.type, "choices", ["3", "0.5", __file__, "http://a:3", "127.0.0.1:3", '{"a": 1}'])
    return [(str(text), [f"{option.opts[0]}={text}"]) for text in texts]


@pytest.mark.parametrize("option", [each for each in serve.params if each.name != "model"], ids=variable_of)
def test_a_variable_does_what_its_flag_does(option, parsed):
    variable = "NYBBLE_SERVE_" + option.opts[0].removeprefix("--").upper().replace("-", "_")
    changes = 0
    for value, words in trials(option):
        try:
            wanted = parsed("m", *words)
        except click.BadParameter:
            with pytest.raises(click.BadParameter) as refused:
                parsed("m", **{variable: value})
            assert f"Invalid value for {variable}:" in refused.value.format_message()
        else:
            assert parsed("m", **{variable: value}) == wanted
            changes += wanted != parsed("m")
    assert changes, "add a value to `trials` that this flag takes"


def test_the_command_line_overrides_the_environment(parsed):
    variables = {"NYBBLE_SERVE_MODEL": "a", "NYBBLE_SERVE_PORT": "bad", "NYBBLE_SERVE_MODEL_NAME": "x"}
    given = parsed("b", "--port=5", "--model-name=y", "--pdl", NYBBLE_SERVE_PDL="0", **variables)
    assert [given[name] for name in ("model", "port", "model_name", "pdl")] == ["b", 5, ("y",), True]
    assert parsed("--port=5", **variables)["model"] == "a"


def test_lists_padding_and_empty_values(parsed):
    given = parsed(
        NYBBLE_SERVE_MODEL="my model\r",
        NYBBLE_SERVE_MODEL_NAME="one name, two",
        NYBBLE_SERVE_DEVICES="2,3\n",
        NYBBLE_SERVE_PORT="",
    )
    assert (given["model"], given["model_name"], given["port"]) == ("my model", ("one name", "two"), 23333)
    assert (given["devices"], given["tp"]) == ((2, 3), 2)


def test_both_variables_give_keys_and_neither_may_be_empty(parsed):
    assert parsed("m", NYBBLE_API_KEYS="a,b")["api_keys"] == ["a", "b"]
    assert parsed("m", NYBBLE_API_KEYS="a", NYBBLE_SERVE_API_KEYS="c, d")["api_keys"] == ["c", "d"]
    assert "NYBBLE_SERVE_API_KEYS: it holds no key" in refusal("m", NYBBLE_SERVE_API_KEYS=" ")


def test_an_error_blames_whichever_gave_the_value():
    assert "Invalid value for NYBBLE_SERVE_PDL" in refusal("m", NYBBLE_SERVE_PDL="maybe")
    assert "Invalid value for '--port'" in refusal("m", "--port=x", NYBBLE_SERVE_PORT="5")
    assert "NYBBLE_SERVE_MODEL" in refusal()


@pytest.mark.parametrize(
    ("variable", "advice"),
    [
        ("NYBBLE_SERVE_API_KEY", "Did you mean NYBBLE_SERVE_API_KEYS?"),
        ("nybble_serve_port", "Did you mean NYBBLE_SERVE_PORT?"),
        ("NYBBLE_SERVE_NO_PDL", "Did you mean NYBBLE_SERVE_PDL=false?"),
        ("NYBBLE_SERVE_ZZZ", "--help"),
    ],
)
def test_a_misspelt_variable_is_refused_without_its_value(variable, advice):
    said = refusal("m", **{variable: "secret"})
    assert f"'{variable}' stands for no flag" in said and advice in said and "secret" not in said


@pytest.mark.parametrize("service", ["NYBBLE", "NYBBLE_SERVE", "NYBBLE_SERVE_LLAMA"])
def test_what_kubernetes_sets_for_a_service_changes_nothing(service, parsed):
    links = {
        "SERVICE_HOST": "192.0.2.1",
        "SERVICE_PORT": "80",
        "SERVICE_PORT_HTTP": "80",
        "PORT": "tcp://192.0.2.1:80",
        "PORT_80_TCP": "tcp://192.0.2.1:80",
        "PORT_80_TCP_ADDR": "192.0.2.1",
    }
    assert parsed("m", **{f"{service}_{name}": value for name, value in links.items()}) == parsed("m")


def test_the_help_tells_of_the_variables_and_shows_none():
    variables = {"NYBBLE_SERVE_API_KEYS": "secret", "NYBBLE_SERVE_ZZZ": "1"}
    result = CliRunner().invoke(nybble, ["serve", "--help"], env=variables)
    assert result.exit_code == 0 and "NYBBLE_SERVE_MODEL" in result.output and "secret" not in result.output
