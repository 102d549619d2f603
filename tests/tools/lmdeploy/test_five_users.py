"""Five reports against LMDeploy, repeated with its commands on tiny models of the same awkward shapes."""

import json
from contextlib import contextmanager

import numpy as np
import pytest
import tokenizers
from safetensors.numpy import load_file, save_file

from nybble import GenerationConfig, TurbomindEngineConfig, pipeline
from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.device import sources
from nybble.gpu.driver import SHARED_BYTES
from nybble.gpu.formats.dense import DENSE
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.key_bias import add_key_bias
from support.matmuls import G128
from support.served import served


@contextmanager
def api_server(line):
    with served("api_server", *line.split()) as server:
        yield server


def errors(server, reference, prompt, new_tokens=2):
    """Of the log-probability of each token of a prompt and its answer, against the float64 oracle."""
    body = {"max_tokens": new_tokens, "seed": 0, "ignore_eos": True, "return_token_ids": True}
    (choice,) = server.post("/v1/completions", prompt=prompt, echo=True, logprobs=0, **body)["choices"]
    ids = prompt + choice["token_ids"]
    wanted = oracle.logprobs(reference, ids)[np.arange(len(ids) - 1), ids[1:]]
    return np.abs(choice["logprobs"]["token_logprobs"][1:] - wanted)


def tokens(count):
    return np.random.default_rng(0).integers(0, 300, count).tolist()


def test_llama_2_with_awq_and_int8_kv_on_two_v100s(run, tmp_path):
    """They got gibberish and no error, from kernels that needed sm_80."""
    shape = {"num_key_value_heads": 2, "num_hidden_layers": 1, "max_position_embeddings": 96}
    source = write_checkpoint(tmp_path / "llama2", group_size=128, **shape)
    # Or each rank would compile them all, which with a cold cache can outlast the wait for the server.
    Compiler(70).compile_all(sources(np.dtype(np.float16), [DENSE, G128], 64, SHARED_BYTES[70], [16, 8]))
    run("convert llama2 llama2 --model-format awq --group-size 128 --tp 2")
    with api_server(
        "./workspace --model-format awq --tp 2 --max-batch-size 32 --session-len 96 --quant-policy 8 "
        "--cache-max-entry-count 0.45 --enable-prefix-caching --device emulator --arch sm_70"
    ) as server:
        assert errors(server, source, tokens(20)).max() < 0.1
        assert "sm_70" in server.log and "in int8;" in server.log and "WARNING" not in server.log


def test_qwen2_awq_whose_mlp_does_not_divide_by_four(run, hub):
    """They padded it by hand, and got endless repetition from partial sums that were kept in float16."""
    shape = {"model_type": "qwen2", "hidden_size": 256, "num_attention_heads": 4, "num_hidden_layers": 1}
    source = write_checkpoint(
        hub / "Qwen/Qwen2-72B-Instruct-AWQ", group_size=128, intermediate_size=7 * 128, **shape
    )
    # The last group repeats the first with the opposite sign, and both are a thousand times the true sum.
    tensors, mlp = load_file(source / "model.safetensors"), "model.layers.0.mlp"
    for name in (
        f"{mlp}.{matrix}_proj.{part}" for matrix in ("gate", "up") for part in ("qweight", "qzeros", "scales")
    ):
        run_of = tensors[name].shape[1] // 7
        tensors[name][:, -run_of:] = tensors[name][:, :run_of]
    down = {part: tensors[f"{mlp}.down_proj.{part}"] for part in ("qweight", "qzeros", "scales")}
    down["qweight"][-128:], down["qzeros"][-1] = down["qweight"][:128], down["qzeros"][0]
    down["scales"][0], down["scales"][-1] = 64, -64
    save_file(tensors, source / "model.safetensors")

    run("convert --model-format awq --group-size 128 --tp 2 qwen Qwen/Qwen2-72B-Instruct-AWQ")
    # In NumPy: the vector kernels round activations to 8 bits, and then the two groups no longer cancel.
    with api_server("./workspace --tp 4 --max_batch_size 2 --device cpu --dtype float32") as server:
        assert errors(server, source, tokens(20)).max() < 0.008


@pytest.mark.parametrize(
    ("command", "family", "most"),
    [
        ("auto_awq THUDM/glm-4-9b-chat --work-dir ./out --search-scale True --batch-size 8", "chatglm", 0.4),
        ("smooth_quant internlm/internlm-chat-7b --work-dir ./out", "internlm", 0.06),
    ],
)
def test_whatever_serves_also_quantizes(run, hub, command, family, most):
    """They got a TypeError on GLM-4, and for W8A8 a KeyError from the wrong engine and format flag."""
    source = write_checkpoint(hub / command.split()[1], model_type=family, num_hidden_layers=1)
    run(f"lite {command} --calib-samples 8 --calib-seqlen 64 --device cpu")
    assert "leave the flag out" in run("convert ./out --model-format hf", status=1).stderr
    with pipeline("./out", TurbomindEngineConfig(), device="cpu") as pipe:
        prompts = [f"{number} is a number" for number in range(8)]
        answers = pipe(prompts, GenerationConfig(max_new_tokens=8, ignore_eos=True, logprobs=0), False)
        tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json")).compile()
    misses = []
    for prompt, answer in zip(prompts, answers, strict=True):
        rows = oracle.logprobs(source, tokenizer.encode(prompt).ids + answer.token_ids)[-9:-1]
        misses += [top[id] - row[id] for top, row in zip(answer.logprobs, rows, strict=True) for id in top]
    assert 0.001 < np.abs(misses).mean() < most


def test_llama_2_with_an_odd_vocabulary_on_eight_ranks(run, tmp_path):
    """They had added one token, and got a warning about sizes, gibberish, and then a crash."""
    shape = {"hidden_size": 64, "num_attention_heads": 8, "head_dim": 64, "num_key_value_heads": 8}
    source = write_checkpoint(tmp_path / "llama2", vocab_size=32001, num_hidden_layers=1, **shape)
    with api_server("llama2 --tp 8 --max-batch-size 2 --device cpu --dtype float32") as server:
        assert errors(server, source, [32000, 0, 31999, 4000, 4001, 32000]).max() < 2e-5

    config = json.loads((source / "config.json").read_text())
    (source / "config.json").write_text(json.dumps(config | {"vocab_size": 32000}))
    refusal = run("convert llama2 llama2 --tp 8", status=1).stderr
    assert "model.embed_tokens.weight has shape [32001, 64], the config needs [32000, 64]" in refusal


def test_qwen2_72b_on_two_24_gb_cards(run, tmp_path):
    """They ran out of memory while loading and at 8k of context, and found INT4 KV faster but worse."""
    tiny = write_checkpoint(
        tmp_path / "tiny",
        model_type="qwen2",
        group_size=128,
        num_attention_heads=4,
        num_key_value_heads=2,
        hidden_size=256,
    )
    real = {"hidden_size": 8192, "intermediate_size": 29568, "num_hidden_layers": 80, "vocab_size": 152064}
    real |= {"num_attention_heads": 64, "num_key_value_heads": 8, "max_position_embeddings": 32768}
    (tmp_path / "72b").mkdir()
    (tmp_path / "72b/config.json").write_text(
        json.dumps(json.loads((tiny / "config.json").read_text()) | real)
    )

    def plan(flags):
        return json.loads(run(f"plan 72b --gpu_memory_gib 23.65 --json {flags}").stdout)

    fitted = plan("--tp 2 --session-len 8192 --cache-max-entry-count 0.8")
    assert fitted["fits"] and fitted["kv_tokens"] >= 8192
    assert all(rank["weights_bytes"] < 20 * 2**30 for rank in fitted["ranks"])  # of nearly 39 in all
    refused = plan("--tp 2 --session-len 32768")
    assert not refused["fits"] and "--kv-cache int8" in refused["remedies"]

    add_key_bias(tiny, 30)  # with which plain min-max INT4 is off by 2 nats a token
    with api_server("tiny --tp 2 --quant-policy 4 --max-batch-size 2 --device cpu") as server:
        assert errors(server, tiny, tokens(200)).mean() < 0.5 and "in int4;" in server.log
