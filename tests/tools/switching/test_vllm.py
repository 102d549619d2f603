"""From vLLM's words to the arguments that our commands are called with, and a server started with them."""

import json
import re
import shlex
import signal
from pathlib import Path

import click
import numpy as np
import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.models.checkpoint import source
from nybble.models.config import read_config
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.launch import LaunchOptions, fetch
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.replicas.deployment_config import DeploymentConfig
from nybble.tools.switching.commands import SERVE, translate
from support import oracle
from support.served import served

CONTEXT = click.Context(nybble, **nybble.context_settings)
PAGE = (Path(__file__).parents[3] / "docs/switching.md").read_text("utf-8")
DOCUMENTED = re.findall(r"^\| `(.+)` \| `(.+)` \|$", PAGE.partition("## From vLLM")[2], re.MULTILINE)


def find(name):
    return nybble.get_command(CONTEXT, name)


def called(words):
    name, *rest = words
    return find(name).make_context(name, rest, CONTEXT).params


def translated(text):
    return called(translate(shlex.split(text), find).argv)


def test_the_documented_table_is_true():
    assert len(DOCUMENTED) > 10
    for theirs, ours in DOCUMENTED:
        assert translated(f"serve M --port 1 {theirs}") == called(shlex.split(f"serve M --port 1 {ours}"))


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (
            "M -tp 2 --max_model_len 4k --dtype half -O3 -cc.mode=3",
            "M --tp 2 --session-len 4000 --dtype float16 --port 8000",
        ),
        ("M --dtype bfloat16 --task embed --generation-config auto", "M --dtype bfloat16 --task embed"),
        (
            "--model M --served-model-name a b --max-model-len auto --port 1",
            "M --model-name a --model-name b --port 1",
        ),
        (
            """M --allowed-origins '["http://a", "http://[::1]"]'""",
            "M --allow-origins http://a,http://[::1] --port 8000",
        ),
        (
            """M --hf-overrides.a.b 1 --hf-overrides.a.c=x""",
            """M --hf-overrides '{"a": {"b": 1, "c": "x"}}'""",
        ),
        (
            """M --rope-scaling '{"factor": 4}' --hf-overrides '{"a": 1}' --port 1""",
            """M --hf-overrides '{"a": 1, "rope_scaling": {"factor": 4}}' --port 1""",
        ),
        (
            "M --default-chat-template-kwargs.thinking True",
            """M --default-chat-template-kwargs '{"thinking": true}'""",
        ),
        (
            "M --num-gpu-blocks-override 10 --block-size 32 --no-async-scheduling",
            "M --kv-tokens 320 --port 8000",
        ),
        (
            """M --limit-mm-per-prompt '{"image": 0, "audio": 0}' --port 1""",
            "M --max-image-tokens 0 --port 1",
        ),
    ],
)
def test_spellings(theirs, ours):
    assert translated(f"serve {theirs}") == called(shlex.split(f"serve {ours}"))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_the_command_line_overrides_a_config_file(tmp_path, encoding):
    lines = [
        "# a comment",
        "model: M",
        "",
        "Tensor_Parallel_Size: 4",
        "no-enable-prefix-caching: true",
        "enforce-eager: false",
        "served-model-name: [a, b]",
        "hf-overrides:\r\n  rope_theta: 5",
        "api-key:",
    ]
    (path := tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode(encoding))
    shared = """--no-prefix-cache --hf-overrides '{"rope_theta": 5}' --port 8000"""
    assert translated(f"serve --config {path}") == called(
        shlex.split(f"serve M --tp 4 --model-name a --model-name b {shared}")
    )
    overridden = translated(f"serve N --tp 2 --config {path} --served-model-name c")
    assert overridden == called(shlex.split(f"serve N --tp 2 --model-name c {shared}"))


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a: [", "not valid YAML"),
        ("[" * 5000, "not valid YAML"),
        ("- a", "a line for each flag"),
        ("a: &a [1]\nb: *a", "alias"),
        ("config: c.yaml", "another config"),
        ("#" * 70_000, "c.yaml"),
        ("pipeline-parallel-size: 2", "--tp alone"),
    ],
    ids=range(7),
)
def test_bad_config_files(tmp_path, text, words):
    (tmp_path / "c.yaml").write_text(text)
    result = CliRunner().invoke(nybble, ["serve", "M", "--config", str(tmp_path / "c.yaml")])
    assert result.exit_code in (1, 2) and words in result.stderr


def test_all_that_cannot_be_honoured_is_named_at_once():
    line = "serve M -dp 8 --uds s --made-up 1 2 --kv-cache-dtype q --speculative-config.method eagle -tp 2"
    result = CliRunner().invoke(nybble, line.split())
    named = re.findall(r"(?m)^(?:Error: )?(?:There is no flag )?(-[\w-]+)", result.stderr)
    assert sorted(named) == ["--kv-cache-dtype", "--made-up", "--speculative-config", "--uds", "-dp"]


def test_a_setting_that_changes_answers_does_not_pass_for_tuning():
    assert translated("serve M --structured-outputs-config.backend xgrammar")
    with pytest.raises(click.UsageError, match="disable_any_whitespace cannot be set"):
        translated("serve M --structured-outputs-config.disable_any_whitespace true")


def test_all_that_does_not_suit_the_model_is_named_at_once(tmp_path):
    flags = {"tp": 63, "session_len": 1 << 30, "model_format": "fp8", "max_image_tokens": 9}
    with pytest.raises(NybbleError) as error:
        fetch(LaunchOptions(EngineOptions(folder=str(write_checkpoint(tmp_path)), **flags), ["M"]))
    assert all(f"--{name.replace('_', '-')}" in str(error.value) for name in flags)


def test_an_override_can_mend_a_config_for_a_hub_model_and_replicas(tmp_path, monkeypatch):
    path = write_checkpoint(tmp_path) / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"is_causal": False}))
    monkeypatch.setattr(source, "download", lambda *wanted, **more: tmp_path)
    parameters = translated("replicas some/one --hf-overrides.is_causal true")
    assert fetch(LaunchOptions(DeploymentConfig.of(**parameters).options, ["M"]))[0] == tmp_path


def test_with_no_prefix_cache_no_snapshots_are_planned(tmp_path):
    line = ["plan", str(write_checkpoint(tmp_path, model_type="qwen3_5")), "--json"]
    results = (CliRunner().invoke(nybble, line + more) for more in ([], ["--no-enable-prefix-caching"]))
    assert [bool(json.loads(each.stdout)["snapshots"]) for each in results] == [True, False]


def test_a_suggestion_is_never_a_flag_that_is_refused():
    refused = {name for name, rule in SERVE.items() if not rule.works}
    with pytest.raises(click.UsageError) as error:
        translate(["serve", "M", *(f"{name}x=1" for name in refused), "--max-modle-len=1"], find)
    suggested = {
        name
        for found in re.findall(r"Did you mean (.*)\?", error.value.message)
        for name in found.split(" or ")
    }
    assert (
        {"--logits-processors", "--uds"} < refused
        and "--max-model-len" in suggested
        and not suggested & refused
    )


def test_plan_takes_any_line_that_serve_does(tmp_path):
    write_checkpoint(tmp_path)
    flags = "--host 0.0.0.0 --port 1 --api-key k --served-model-name a --log-format json"
    sizes = "--max-model-len 512 --gpu-memory-gib 8 --gpu-memory-utilization 0.1 --kv-cache-dtype fp8 --json"
    result = CliRunner().invoke(nybble, f"plan {tmp_path} {flags} {sizes}".split())
    plan = json.loads(result.stdout)
    assert (plan["session_len"], plan["ranks"][0]["memory_bytes"]) == (
        512,
        int(0.1 * 79.1 * 2**30),
    )  # of an H100
    assert "--kv-cache-dtype fp8 gets INT8" in result.stderr


YARN = {"rope_type": "yarn", "factor": 4, "original_max_position_embeddings": 1024}


@pytest.mark.parametrize(
    ("written", "overrides", "wanted"),
    [
        ({"rope_parameters": {"rope_theta": 500}}, {"rope_parameters": YARN}, ("yarn", 500)),
        ({"rope_parameters": {"rope_theta": 500}}, {"rope_scaling": YARN}, ("yarn", 500)),
        ({"rope_parameters": {"rope_theta": 500}}, {"rope_theta": 700}, ("default", 700)),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_parameters": YARN}, ("yarn", 10000)),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, {"rope_scaling": None}, ("default", 10000)),
        ({"model_type": "qwen3_5"}, {"text_config": {"rope_theta": 700}}, ("default", 700)),
        ({"model_type": "qwen3_5"}, {"rope_theta": 700}, ("default", 700)),
    ],
)
def test_an_override_always_takes_effect(tmp_path, written, overrides, wanted):
    rope = read_config(write_checkpoint(tmp_path, **written), overrides).attention_blocks[0].rope
    assert (rope.kind, rope.base) == wanted


@pytest.fixture
def hears_hang_ups():
    """Under nohup, a server would inherit that they are ignored."""
    before = signal.signal(signal.SIGHUP, signal.SIG_DFL)
    yield
    signal.signal(signal.SIGHUP, before)


def test_a_server_from_such_a_line(tmp_path, hears_hang_ups):
    model = write_checkpoint(tmp_path / "M")
    same = write_checkpoint(tmp_path / "same", rope_theta=50)
    (template := tmp_path / "t.jinja").write_text("{{ a }}{{ b }}{{ messages[0].content }}")
    flags = (
        f"--device cpu --dtype float --chat-template {template} --no-enable-prefix-caching --log-format json "
        "--hf-overrides.rope_theta 50 --override-generation-config.temperature 0 --enforce-eager "
        "--default-chat-template-kwargs.a A --default-chat-template-kwargs.b B --gpu-memory-utilization 0.9"
    )
    with served(model, *flags.split()) as server:
        ids = [*b"AC", *b"x" * 70]
        body = {"messages": [{"role": "user", "content": "x" * 70}], "chat_template_kwargs": {"b": "C"}}
        for _ in range(2):
            reply = server.post(
                "/v1/chat/completions", **body, max_tokens=4, return_token_ids=True, prompt_logprobs=0
            )
            answer = reply["choices"][0]["token_ids"]
            rows = oracle.logprobs(same, ids + answer)[:-1]
            assert answer == rows[-4:].argmax(1).tolist()
            scores = [
                each[str(id)]["logprob"]
                for each, id in zip(reply["prompt_logprobs"][1:], ids[1:], strict=True)
            ]
            np.testing.assert_allclose(scores, rows[range(71), ids[1:]], atol=1e-4)
        assert server.post("/v1/chat/completions", **body, max_tokens=1)["usage"][
            "prompt_tokens_details"
        ] == {"cached_tokens": 0}
        server.process.send_signal(signal.SIGHUP)
        assert server.exit_status() == 0
        lines = list(map(json.loads, server.log.splitlines()))
    assert all(
        re.fullmatch(r"\d{4}-.*T.*\+00:00", line["time"]) and line["level"] == "INFO" for line in lines
    )
    wanted = {"method": "POST", "path": "/v1/chat/completions", "status": 200, "client": "127.0.0.1"}
    assert lines[-1].items() > wanted.items() and "--enforce-eager" in lines[0]["message"]


def test_vllms_variable_for_a_key_is_not_dropped(monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "theirs")
    assert (translated("serve M")["api_keys"], translated("serve M --api-key ours")["api_keys"]) == (
        ["theirs"],
        ["ours"],
    )
