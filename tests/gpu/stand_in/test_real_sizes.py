"""The Python that only a GPU runs, at published sizes: start-up, graphs, steps and benchmarks."""

import json
import os
import re
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import pytest
from PIL import Image

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from nybble.tools.gpu_check.benchmarks import RUNS
from nybble.tools.gpu_check.shapes import LLAMA_3_1B, LLAMA_3_8B
from support.drawings import part, user
from support.published import GEMMA_4_26B_A4B, GEMMA_4_31B, GLM_4_7_FLASH, GPT_OSS_20B
from support.served import served

exhaustive = pytest.mark.exhaustive
SHAPES = sorted(Path(os.environ.get("NYBBLE_FIXTURES", os.devnull)).glob("shapes/*/config.json"))

QWEN3_30B_A3B = {
    **{"model_type": "qwen3_moe", "num_hidden_layers": 48, "hidden_size": 2048, "vocab_size": 151936},
    **{
        "num_attention_heads": 32,
        "num_key_value_heads": 4,
        "head_dim": 128,
        "max_position_embeddings": 40960,
    },
    **{"num_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768},
}
QWEN2_72B = {
    **{"model_type": "qwen2", "num_hidden_layers": 80, "hidden_size": 8192, "intermediate_size": 29568},
    **{"num_attention_heads": 64, "num_key_value_heads": 8, "vocab_size": 152064},
    "max_position_embeddings": 32768,
}
QWEN3_6 = {"head_dim": 256, "vocab_size": 248320, "max_position_embeddings": 262144}
QWEN3_6 |= {"full_attention_interval": 4, "linear_num_key_heads": 16}
QWEN3_6_27B = QWEN3_6 | {
    **{"model_type": "qwen3_5_text", "num_hidden_layers": 64, "hidden_size": 5120},
    **{"num_attention_heads": 24, "num_key_value_heads": 4, "linear_num_value_heads": 48},
    "intermediate_size": 17408,
}
QWEN3_6_35B_A3B = QWEN3_6 | {
    **{"model_type": "qwen3_5_moe_text", "num_hidden_layers": 40, "hidden_size": 2048},
    **{"num_attention_heads": 16, "num_key_value_heads": 2, "linear_num_value_heads": 32},
    **{"num_experts": 256, "num_experts_per_tok": 8},
    **{"moe_intermediate_size": 512, "shared_expert_intermediate_size": 512},
}
QWEN3_5_SMALLEST = QWEN3_6 | {
    **{"model_type": "qwen3_5_text", "num_hidden_layers": 24, "hidden_size": 1024, "intermediate_size": 3584},
    **{"num_attention_heads": 8, "num_key_value_heads": 2, "linear_num_value_heads": 16},
    "tie_word_embeddings": True,
}
RTX_4090 = {"STUB_ARCH": "89", "STUB_SMS": "128", "STUB_SHARED": str(99 << 10), "STUB_MIB": "23200"}


def shapes_of(folder, sizes):
    """An AWQ model's config and tokenizer, for --random-weights."""
    config = write_checkpoint(folder, group_size=128, vocab_size=sizes["vocab_size"]) / "config.json"
    written = json.loads(config.read_text())
    if sizes in (GEMMA_4_31B, GEMMA_4_26B_A4B, GPT_OSS_20B, GLM_4_7_FLASH):  # Llama's settings do not suit
        written = {"quantization_config": written["quantization_config"]}
    config.write_text(json.dumps(written | sizes))
    (folder / "model.safetensors").unlink()
    return folder


@pytest.mark.parametrize(
    ("sizes", "flags", "card"),
    [
        pytest.param(LLAMA_3_8B, "--speculate=ngram", {}, id="8B"),
        pytest.param(LLAMA_3_8B, "--kv-cache=int4", {"STUB_MIB": "7000"}, id="8B-tight", marks=exhaustive),
        pytest.param(QWEN3_30B_A3B, "--dtype=bfloat16", {}, id="30B-A3B", marks=exhaustive),
        pytest.param(QWEN2_72B, "--tp=2 --kv-cache=int8", RTX_4090, id="72B-two-4090s", marks=exhaustive),
        pytest.param(QWEN3_6_27B, "--speculate=ngram", RTX_4090, id="hybrid-27B-4090", marks=exhaustive),
        pytest.param(QWEN3_6_27B, "--speculate=mtp", RTX_4090, id="hybrid-27B-4090-mtp", marks=exhaustive),
        pytest.param(GLM_4_7_FLASH, "--speculate=mtp --tp=2", RTX_4090, id="GLM-Flash-mtp", marks=exhaustive),
        pytest.param(QWEN3_6_35B_A3B, "--kv-cache=int8", RTX_4090, id="hybrid-35B-4090", marks=exhaustive),
        pytest.param(GEMMA_4_31B, "--speculate=ngram", RTX_4090, id="gemma-31B-4090", marks=exhaustive),
        pytest.param(GEMMA_4_26B_A4B, "--kv-cache=int8", RTX_4090, id="gemma-26B-4090", marks=exhaustive),
        pytest.param(GPT_OSS_20B, "--kv-cache=int4", RTX_4090, id="gpt-oss-20b-4090", marks=exhaustive),
        pytest.param(GLM_4_7_FLASH, "--speculate=ngram", RTX_4090, id="GLM-Flash-4090", marks=exhaustive),
    ],
)
def test_a_server_fills_the_card_and_runs_every_kind_of_step(tmp_path, monkeypatch, sizes, flags, card):
    for name, value in card.items():
        monkeypatch.setenv(name, value)
    log = run_every_kind_of_step(shapes_of(tmp_path / "model", sizes), *flags.split())
    if sizes is LLAMA_3_8B and not card:
        # Of 80 GiB, the weights take 5.3, and the buffers for a step about 1. A token takes 128 KiB.
        assert 72.4 * 2**30 < int(re.search(r"pool of (\d+) tokens", log)[1]) << 17 < 74.1 * 2**30


@exhaustive
def test_so_does_one_with_a_draft_model(tmp_path):
    draft = shapes_of(tmp_path / "draft", LLAMA_3_1B)
    log = run_every_kind_of_step(
        shapes_of(tmp_path / "model", LLAMA_3_8B), f"--draft-model={draft}", "--kv-cache=int8"
    )
    assert "a draft model of 1.4" in log


@exhaustive
def test_so_does_a_hybrid_with_a_hybrid_draft_model(tmp_path, monkeypatch):
    for name, value in RTX_4090.items():
        monkeypatch.setenv(name, value)
    draft = shapes_of(tmp_path / "draft", QWEN3_5_SMALLEST)
    run_every_kind_of_step(shapes_of(tmp_path / "model", QWEN3_6_27B), f"--draft-model={draft}")


@exhaustive
@pytest.mark.parametrize("config", SHAPES, ids=lambda config: config.parent.name)
def test_so_does_each_config_of_the_fixtures_on_as_few_cards_as_it_fits(nybble, tmp_path, config):
    settings = json.loads(config.read_text())
    settings.pop("vision_config", None)  # the fixtures have no settings for an image processor
    vocab_size = settings.get("padded_vocab_size") or settings.get("text_config", settings)["vocab_size"]
    folder = shapes_of(tmp_path / "model", {"vocab_size": vocab_size})
    (folder / "config.json").write_text(json.dumps(settings))
    fits = (tp for tp in (1, 2, 4) if "fits: yes" in nybble("plan", folder, f"--tp={tp}").stdout)
    run_every_kind_of_step(folder, f"--tp={next(fits)}")


def run_every_kind_of_step(folder, *flags):
    with served(folder, "--random-weights", *flags) as server:
        session_len = int(re.search(r"sessions of (\d+)", server.log)[1])
        bodies = [
            {"prompt": [7] * (session_len - 8)},
            {"prompt": [list(range(n, n + 40)) for n in range(300)], "temperature": 1, "top_p": 0.9},
            {"prompt": list(range(200)), "echo": True, "logprobs": 2},
        ]
        with ThreadPoolExecutor() as pool:
            common = {"route": "/v1/completions", "max_tokens": 8, "ignore_eos": True}
            replies = list(pool.map(lambda body: server.post(**common, **body), bodies))
        log = server.log
    assert [reply["usage"]["completion_tokens"] for reply in replies] == [8, 300 * 8, 8]
    assert re.search(r"Tuned [1-9]\d* operations", log), log
    assert "Stub 0" in log and not re.search("WARNING|made again", log), log
    return log


@exhaustive
def test_the_27b_takes_images_of_any_size_on_one_4090(tmp_path, monkeypatch):
    for name, value in RTX_4090.items():
        monkeypatch.setenv(name, value)
    language = {"vocab_size": QWEN3_6["vocab_size"]}
    folder = write_vision_checkpoint(tmp_path / "model", "qwen3_5", group_size=128, language=language)
    config = json.loads((folder / "config.json").read_text())
    config["text_config"] |= QWEN3_6_27B
    config["vision_config"] = {"out_hidden_size": 5120}  # its other sizes are the defaults
    (folder / "config.json").write_text(json.dumps(config))
    for name in ("model.safetensors", "preprocessor_config.json"):
        (folder / name).unlink()
    with served(folder, "--random-weights") as server:
        chats = [[user(part(Image.new("RGB", size)))] for size in ((4096, 2048), (1920, 1080), (1, 1))]
        ask = partial(server.post, route="/v1/chat/completions", max_tokens=8, ignore_eos=True)
        with ThreadPoolExecutor() as pool:
            counts = [
                reply["usage"]["prompt_tokens"] for reply in pool.map(lambda it: ask(messages=it), chats)
            ]
        assert not re.search("WARNING|made again", server.log), server.log
        assert int(re.search(r"sessions of (\d+)", server.log)[1]) >= 16384
    assert [count - counts[2] + 64 for count in counts] == [2048, 2040, 64]


@pytest.mark.parametrize("name", ["decode", "matmuls"])
def test_a_benchmark_runs_as_gpu_check_runs_it(nybble, tmp_path, name):
    model = shapes_of(tmp_path / "model", LLAMA_3_8B)
    done = nybble("bench", *RUNS[name][0].split(), model, "--random-weights", "--json")
    assert (done.returncode, "WARNING" in done.stderr) == (0, False), done.stderr
    rows = json.loads(done.stdout)["rows"]
    if name == "decode":  # a step reads all the weights but the embedding, and 1,100 tokens of KV
        assert rows[0]["step_bytes"] == pytest.approx(4.68e9 + (1100 << 17), rel=0.01)
    else:
        assert [row["tokens"] for row in rows if row["kernel"] == "layer"] == [1, 8, 16, 64, 256, 2048]


@exhaustive
@pytest.mark.parametrize("flags", ["", "--adapters 2 --rank 128 --batch 64 --rounds 1 --steps 2"])
def test_so_does_the_one_with_adapters(nybble, tmp_path, flags):
    model = shapes_of(tmp_path / "model", LLAMA_3_8B | ({"num_hidden_layers": 2} if flags else {}))
    done = nybble("bench", *RUNS["lora"][0].split(), *flags.split(), model, "--random-weights", "--json")
    assert (done.returncode, "WARNING" in done.stderr) == (0, False), done.stderr
    assert json.loads(done.stdout)["share"] > 0


@exhaustive
def test_the_shards_of_a_mixture_are_tuned_at_every_kind_of_size(nybble, tmp_path):
    model = shapes_of(tmp_path / "model", QWEN3_30B_A3B | {"num_hidden_layers": 2})
    done = nybble("bench", "tune", model, "--tp=2", "--kv-cache=int4", "--tokens=1,64,8192", "--json")
    assert (done.returncode, "WARNING" in done.stderr) == (0, False), done.stderr
    rows = json.loads(done.stdout)
    assert {row["tokens"] for row in rows if "expert" in row["name"]} == {1, 64, 8192}
