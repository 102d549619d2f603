"""From LMDeploy's words to the arguments that our commands are called with."""

import re
import shlex

import click
import pytest
from click.testing import CliRunner

from nybble.tools.cli import nybble
from nybble.tools.switching.commands import translate

CONTEXT = click.Context(nybble, **nybble.context_settings)


def find(name):
    return nybble.get_command(CONTEXT, name)


def called(words):
    """The command, and its arguments as click reads them."""
    name, *rest = words
    return name, find(name).make_context(name, rest, CONTEXT).params


@pytest.mark.parametrize(
    ("theirs", "ours", "notices"),
    [
        (
            "lite auto_awq THUDM/glm-4-9b-chat --work-dir ./w4 --search-scale True --batch-size 8",
            "quantize THUDM/glm-4-9b-chat --work-dir w4 --batch-size 8",
            1,
        ),
        (
            "lite auto_awq --search_scale M --w_bits 4 --w_group_size 64 --w-sym False --calib-samples 0",
            "quantize M --work-dir work_dir --group-size 64 --method rtn",
            1,
        ),
        (
            "lite calibrate MODEL --calib_dataset c4 --calib_samples 128 --calib_seqlen 2048 --work_dir ./w4",
            "calibrate MODEL --calib-dataset c4 --calib-samples 128 --calib-seqlen 2048 --work-dir w4",
            0,
        ),
        (
            "lite smooth_quant internlm/internlm-chat-7b --work-dir ./w8",
            "quantize internlm/internlm-chat-7b --work-dir w8 --method smooth",
            0,
        ),
        ("lite auto_gptq --revision v2 --model a/b", "quantize a/b@v2 --work-dir work_dir", 1),
        (
            "convert --model-format awq --group-size 128 --tp 2 qwen Qwen/Qwen2-72B-Instruct-AWQ",
            "convert Qwen/Qwen2-72B-Instruct-AWQ --model-format awq --group-size 128 --dst-path workspace",
            2,
        ),
        (
            "serve api_server ./workspace --model-format awq --tp 2 --max-batch-size 32 --session-len 2048 "
            "--cache-max-entry-count 0.45 --quant-policy 8 --enable-prefix-caching",
            "serve ./workspace --model-format awq --tp 2 --max-batch-size 32 --session-len 2048 "
            "--kv-share 0.45 --kv-cache int8 --host 127.0.0.1 --port 23333",
            1,
        ),
        (
            "serve api_server DIR --backend turbomind --server-name 0.0.0.0 --server-port 9006 "
            "--model-name NAME --chat-template chatml.json",
            "serve DIR --host 0.0.0.0 --port 9006 --model-name NAME --chat-template chatml.json",
            1,
        ),
        (
            "serve api_server M --backend=pytorch --cache_max_entry_count 10 --cache_block_seq_len 128 "
            "--api-keys a b --kv_cache int4 --random_weights TRUE --pdl False --dp 1 --ssl False",
            "serve M --kv-tokens 1280 --api-keys a,b --kv-cache int4 --random-weights --no-pdl",
            2,
        ),
        ("serve api_server M --distributed-executor-backend ray --tp 2", "serve M --executor ray --tp 2", 0),
        ("serve --api-keys a --random-weights=false -- -M", "serve --api-keys a -- -M", 0),
        ("serve api_client http://localhost:23333", "chat http://localhost:23333", 0),
        ("serve api_client localhost:23333 --api_key=k=", "chat http://localhost:23333 --api-key k=", 0),
        (
            "serve gradio http://localhost:23333",
            "page http://localhost:23333 --host 127.0.0.1 --port 6006",
            0,
        ),
        ("serve gradio M --allow-origins http://a", "serve M --port 6006 --allow-origins http://a", 0),
        ("chat turbomind M --meta-instruction '-- be brief'", "chat M '--system=-- be brief'", 1),
        ("plan M --quant_policy 4", "plan M --kv-cache int4", 0),
        ("check-env --dump_file a.json", "check_env --dump-file a.json", 0),
    ],
)
def test_spellings(theirs, ours, notices):
    line = translate(shlex.split(theirs), find)
    assert called(line.argv) == called(shlex.split(ours))
    assert len(line.notices) == notices


def test_what_comes_from_the_environment_or_goes_there(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "4,6")
    line = translate(shlex.split("lite auto_awq M --device cuda:1 --download-dir hub"), find)
    assert line.environment == {"CUDA_VISIBLE_DEVICES": "6", "HF_HUB_CACHE": "hub"}
    monkeypatch.setenv("SSL_CERTFILE", "c.pem")
    monkeypatch.setenv("SSL_KEYFILE", "k.pem")
    options = translate(shlex.split("serve api_server M --ssl"), find).options
    assert options == ["--ssl-certfile=c.pem", "--ssl-keyfile=k.pem"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("serve api_server M --sever_port 1", "no flag --sever_port. Did you mean --server-port?"),
        ("serve api_server M --kv-cahce int8", "Did you mean --kv-cache?"),
        ("serve api_server M --cache-max 0.5", "Did you mean --cache-max-entry-count?"),
        ("lite auto_awq M --serach-scale", "Did you mean --search-scale?"),
        ("serve api_sever M", "Did you mean api_server?"),
        ("lite autoawq M", "Did you mean auto_awq?"),
        ("lite", "takes auto_awq"),
        ("serve proxy", "nybble replicas MODEL"),
        ("serve api_server", "Missing argument 'MODEL'"),
        ("serve api_server M --log-level --tp 2", "--log-level needs a value"),
        ("serve api_server M --ssl=maybe", "True or False, not 'maybe'"),
        ("serve api_server M --ssl", "SSL_CERTFILE is not set"),
        ("serve api_server M --backend vllm", "expected turbomind or pytorch"),
        ("serve api_server M --quant-policy 42", "--quant-policy '42' cannot be honoured"),
        ("serve api_server M --cache-max-entry-count nan", "above 0 and below 1"),
        ("serve api_server M --cache-max-entry-count 1", "above 0 and below 1"),
        ("serve api_server M --dp 2", "nybble replicas MODEL"),
        ("serve api_server M --ep 2", "--tp alone"),
        ("serve api_server M --nnodes 2", "--executor ray"),
        ("serve api_server M --hf-overrides [1]", "expected a JSON object"),
        ("serve gradio M --share", "--share cannot be honoured"),
        ("lite auto_awq M --w-bits 3", "4 bits"),
        ("lite auto_awq M --w-sym", "zero point"),
        ("lite smooth_quant M --quant-dtype fp8", "only int8"),
    ],
)
def test_refusals(words, message):
    result = CliRunner().invoke(nybble, words.split(), env={"SSL_CERTFILE": None})
    assert result.exit_code == 2 and message in result.stderr


@pytest.mark.parametrize(
    ("words", "text"),
    [
        ("lite kv_qparams ./w4 ./workspace --kv_sym False", "not needed.*--quant-policy 8"),
        ("list", "(?m)^chatml$"),
        ("lite auto_awq --help", "--calib-dataset"),
        ("serve api_server -h", "--chat-template"),
    ],
)
def test_commands_that_only_print(words, text):
    result = CliRunner().invoke(nybble, words.split())
    assert result.exit_code == 0 and re.search(text, result.stdout)
