"""LMDeploy's commands, run. Those that quantize, convert or split a model are in test_five_users.py."""

import gzip
import json
import logging

import numpy as np
import pytest

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.served import served


def test_api_server_and_its_client_say_what_chat_says(run, tmp_path):
    model = write_checkpoint(tmp_path / "DIR", group_size=64)
    markers = {
        "user": "<|im_start|>U",
        "eoh": "<|im_end|>",
        "assistant": "<|im_start|>A",
        "eoa": "<|im_end|>",
    }
    (tmp_path / "chatml.json").write_text(json.dumps({"model_name": "mine", **markers}))
    flags = "--backend turbomind --server-name 127.0.0.1 --model-name NAME --chat-template chatml.json"
    talk = {"typed": "X\nY\n\nZ\n\nexit\n"}
    with served("api_server", "DIR", *flags.split(), "--device", "cpu", "--dtype", "float32") as server:
        ids = server.post("/v1/encode", model="NAME", input="X\nY", do_preprocess=True)["input_ids"]
        assert ids == [318, *b"UX\nY", 319, 318, *b"A"]
        answer = server.post("/generate", input_ids=ids, max_tokens=5, top_k=1)["output_ids"]
        ids += answer
        rows = oracle.logprobs(model, ids)[:-1]
        assert answer == rows[-5:].argmax(1).tolist()
        wanted = -rows[np.arange(len(rows)), ids[1:]].mean()
        assert server.post("/get_ppl", input=ids)["ppl"] == pytest.approx(wanted, abs=1e-5)
        remote = run(f"serve api_client {server.url} --temperature 0 --max_tokens 5", **talk)
    assert remote.stderr.count("The reply reached its limit of tokens.") == 2
    flags = "--chat_template chatml.json --temperature 0 --max-tokens 5 --device cpu --dtype float32"
    local = run(f"chat DIR {flags}", **talk)
    assert local.stdout == remote.stdout and len(local.stdout) > 10


def test_cache_max_entry_count_is_a_share_of_what_the_weights_leave(run, tmp_path):
    write_checkpoint(tmp_path / "M", num_hidden_layers=1, max_position_embeddings=1 << 20)

    def plan(flags):
        return json.loads(run(f"plan M --gpu-memory-gib 2 --json {flags}").stdout)

    # Sessions so long that the batch could use all of the memory.
    whole = plan("--session-len 65536")["kv_tokens"]
    share = plan("--session-len 65536 --cache-max-entry-count 0.45")["kv_tokens"]
    assert share == pytest.approx(0.45 * whole, abs=64)
    assert "--kv-share 0.8" in plan("--session-len 1000000 --cache-max-entry-count 0.1")["remedies"]


def test_log_level(run):
    try:
        run("serve api_server --log-level error --help")
        assert not logging.getLogger("nybble").isEnabledFor(logging.WARNING)
        assert logging.getLogger("nybble").isEnabledFor(logging.ERROR)
    finally:
        logging.disable(logging.NOTSET)


def test_calibrate_and_then_auto_awq_in_the_same_folder(run, hub, tmp_path):
    write_checkpoint(tmp_path / "MODEL", num_hidden_layers=1)
    (c4 := hub / "allenai/c4/en/c4-validation.00000-of-00008.json.gz").parent.mkdir(parents=True)
    rng = np.random.default_rng(0)
    lines = [json.dumps({"text": "".join(rng.choice(list("etaoin shrdlu "), 900))}) for _ in range(20)]
    c4.write_bytes(gzip.compress("\n".join(lines).encode()))
    sizes = "--calib_samples 8 --calib_seqlen 64"
    run(f"lite calibrate MODEL --calib_dataset c4 {sizes} --work_dir ./w4 --device cpu")
    c4.unlink()
    run("lite auto_awq MODEL --w_bits 4 --w_group_size 64 --work_dir ./w4 --device cpu")
    stored = json.loads((tmp_path / "w4/config.json").read_text())["quantization_config"]
    assert (stored["quant_method"], stored["group_size"]) == ("awq", 64)
