"""Embeddings against sentence-transformers', from the engine's loop and through the `openai` client."""

import json
from dataclasses import replace

import numpy as np
import openai
import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.models.checkpoint.model_files import model_files
from nybble.models.config import for_task, read_config
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.generate.inputs import InputProcessor
from nybble.tools.cli import nybble
from support.draining import drain
from support.embedding_cases import ANSWERS, END, TEXTS, write_embedding_model
from support.ranks import BACKENDS, on_ranks
from support.served import served

WANTED = json.loads(ANSWERS.read_text())


def worst_error(loop, prompts, wanted):
    outputs = drain(loop, *(Generate(n, ids, 0, embed=True) for n, ids in enumerate(prompts)))
    got = np.array([np.frombuffer(outputs[n][0].embedding, np.float32) for n in range(len(prompts))])
    assert all(
        len(each) == 1 and each[0].finish == "stop" and not each[0].tokens for each in outputs.values()
    )
    return np.abs(got / np.linalg.norm(got, axis=1, keepdims=True) - wanted).max()


@pytest.mark.parametrize(
    ("pooling", "backend", "tp", "allowed"),
    [
        ("last", "numpy", 1, 1e-5),
        ("mean", "numpy", 2, 1e-5),
        ("mean", "cpu", 1, 1e-3),
        ("mean", "emulator", 1, 1e-3),
    ],
)
def test_alone_batched_chunked_and_again(tmp_path, pooling, backend, tp, allowed):
    folder, wanted = write_embedding_model(tmp_path, pooling), WANTED[pooling]
    prompts = [[*InputProcessor(folder).tokenizer.encode(text), END] for text in TEXTS]
    with on_ranks(folder, tp, **BACKENDS[backend], session_len=len(prompts[-1])) as (runner, ready):
        loop = StepLoop(runner, prefix_cache=ready.prefix_cache)
        assert worst_error(loop, prompts[2:3], wanted[2:3]) < allowed
        assert worst_error(loop, prompts, wanted) < allowed
        assert loop.stats.cache_hits == (256 if pooling == "last" else 0)
        small = replace(runner.limits, step_tokens=50, mixed_tokens=0, step_samples=4, drafts=0)
        assert (
            worst_error(StepLoop(runner, small, prefix_cache=ready.prefix_cache), prompts, wanted) < allowed
        )


def test_through_the_openai_client(tmp_path):
    wanted = np.array(WANTED["last"])
    with served(write_embedding_model(tmp_path, "last"), "--device", "cpu") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)

        def embed(given, **fields):
            reply = client.embeddings.create(model="", input=given, **fields)
            assert [item.index for item in reply.data] == list(range(len(reply.data)))
            return np.array([item.embedding for item in reply.data]), reply.usage.prompt_tokens

        for fields in ({}, {"encoding_format": "float"}):  # the client asks for base64
            np.testing.assert_allclose(embed(TEXTS, **fields)[0], wanted, atol=1e-3)
        for given, fields in [
            ("a", {}),
            ([ord("a"), END], {}),
            ([[ord("a"), END]], {}),
            ("a and more", {"extra_body": {"truncate_prompt_tokens": 2}}),
        ]:
            got, tokens = embed(given, **fields)
            assert tokens == 2 and np.abs(got - wanted[:1]).max() < 1e-3
        assert embed("x" * 999, extra_body={"truncate_prompt_tokens": -1})[1] == 256
        first = wanted[:, :16] / np.linalg.norm(wanted[:, :16], axis=1, keepdims=True)
        np.testing.assert_allclose(embed(TEXTS, dimensions=16)[0], first, atol=2e-3)

        for route, body, words in [
            ("embeddings", {"input": "a", "dimensions": 65}, "at most the model's 64"),
            ("embeddings", {"input": ["a", ""]}, "empty"),
            ("embeddings", {"input": []}, "empty"),
            ("embeddings", {"input": ["a"] * 2049}, "Split it"),
            ("embeddings", {"input": "x" * 256}, "maximum context length is 256"),
            ("embeddings", {"input": [320]}, "outside"),
            ("embeddings", {"input": "a", "normalize": False}, "normalize"),
            ("completions", {"prompt": "a"}, "use /v1/embeddings"),
        ]:
            with server.open(f"/v1/{route}", body) as response:
                assert response.status == 400 and words in json.load(response)["error"]["message"]


def test_a_model_with_no_head_is_quantized_and_converted(tmp_path):
    folder, small, copy = write_embedding_model(tmp_path / "M", "mean"), tmp_path / "w8", tmp_path / "copy"
    sizes = "--method smooth --calib-samples 2 --calib-seqlen 32 --eval-samples 1 --device cpu"
    for line in (f"quantize {folder} --work-dir {small} {sizes}", f"convert {small} --dst-path {copy}"):
        result = CliRunner().invoke(nybble, line.split())
        assert result.exit_code == 0, result.output
    prompts = [[*InputProcessor(copy).tokenizer.encode(text), END] for text in TEXTS]
    with on_ranks(copy, 1, **BACKENDS["numpy"]) as (runner, _):
        assert worst_error(StepLoop(runner, prefix_cache=False), prompts, WANTED["mean"]) < 0.02


def pooling_of(folder, task="auto", pooling="auto"):
    return for_task(read_config(folder), folder, task, pooling).pooling


def test_the_files_and_flags_choose_the_task(tmp_path):
    folder = write_embedding_model(tmp_path, "mean")
    assert {"modules.json", "1_Pooling/config.json"} < model_files(folder)
    assert [pooling_of(folder, *flags) for flags in ([], ["generate"], ["embed", "last"])] == [
        "mean",
        None,
        "last",
    ]
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "LastToken"}\r\n', "utf-8-sig")
    (folder / "modules.json").write_text((folder / "modules.json").read_text() + "\r\n", "utf-16")
    assert pooling_of(folder) == "last"
    (folder / "modules.json").unlink()
    assert (pooling_of(folder), pooling_of(folder, "embed")) == (None, "last")


@pytest.mark.parametrize(
    ("file", "change", "words"),
    [
        ("modules.json", lambda old: [*old, {"type": "a.Dense", "path": "2_Dense"}], "a module 'Dense'"),
        ("modules.json", lambda old: {}, "not a list"),
        ("1_Pooling/config.json", lambda old: old | {"pooling_mode_cls_token": True}, "cls_token"),
        ("1_Pooling/config.json", lambda old: {"pooling_mode": "max"}, "either lasttoken or mean"),
        ("config.json", lambda old: old | {"is_causal": False}, "only causal"),
        ("sentence_bert_config.json", lambda old: {"do_lower_case": True}, "do_lower_case"),
        ("config_sentence_transformers.json", lambda old: {"default_prompt_name": "query"}, "not applied"),
    ],
)
def test_what_would_change_an_embedding_is_refused(tmp_path, file, change, words):
    path = write_embedding_model(tmp_path, "last") / file
    path.write_text(json.dumps(change(json.loads(path.read_text()) if path.exists() else None)))
    with pytest.raises(NybbleError, match=words):
        pooling_of(tmp_path)
