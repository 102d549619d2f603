"""`bench host` and `bench speculate`, and what a step asks of the driver."""

import json
from types import SimpleNamespace

import pytest
from click.testing import CliRunner

from nybble.gpu.spans import Limits
from nybble.models.config import read_config
from nybble.server.engine.ipc.messages import Generate, TokenBytes
from nybble.server.engine.loop import StepLoop
from nybble.tools.cli import nybble
from nybble.tools.dev import host
from nybble.tools.dev.synthetic.decoder import write_checkpoint


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=1024)


def bench(*arguments):
    return CliRunner().invoke(nybble, ["bench", *map(str, arguments)], catch_exceptions=False)


def test_the_host_is_timed_for_each_step_beside_a_floor_that_grows_by_the_cache(folder, monkeypatch):
    ticks = iter(range(10**6))
    monkeypatch.setattr(host, "time", SimpleNamespace(thread_time=lambda: next(ticks) * 5e-6))
    one, three = json.loads(bench("host", folder, "--batch", "1,3", "--context", "100", "--json").stdout)
    assert (one["host_us"], three["graph_launches"], three["copies"]) == (pytest.approx(5), 2, 2)
    config = read_config(folder)
    token_bytes = sum(len(block.kv_heads) * block.head_size * 2 * 2 for block in config.attention_blocks)
    assert three["floor_us"] - one["floor_us"] == pytest.approx(200 * token_bytes / 3.35e6)
    assert "the most is 511" in bench("host", folder, "--batch", "512").stderr


def test_a_step_with_drafts_masks_and_biases_is_two_graphs_and_three_copies(folder):
    runner, driver, _ = host.instant_runner(read_config(folder), Limits(4, 512, 32, 64, 64, drafts=7))
    loop = StepLoop(runner, pieces=TokenBytes([b"a"] + [b""] * 319, frozenset(), 1))
    for id in range(4):
        loop.add(Generate(id, [0] * 9, 500, grammar='start: "a"+' if id else None, logit_bias={0: 1}))
    for _, compiled in loop._matchers.compiling.values():
        compiled.result()
    for _ in range(3):
        loop.step()
    driver.calls.clear()
    assert [len(output.tokens) for _ in range(9) for output in loop.step()] == [8] * 36
    assert driver.calls == {"launches": 2 * 9, "copies": 3 * 9}


def test_speculation_is_compared_with_plain_decoding(folder):
    rows = json.loads(bench("speculate", folder, "--device", "cpu", "--max-tokens", 12, "--json").stdout)
    assert len(rows) == 3
    assert all(row["same_text"] and row["tokens"] == row["steps"] + row["accepted"] for row in rows)


def test_so_is_a_draft_model_also_where_its_drafts_are_poor(folder):
    flags = ("--device", "cpu", "--draft-model", folder, "--max-tokens", 6, "--json")
    *_, chat, poor = rows = json.loads(bench("speculate", folder, *flags).stdout)
    assert len(rows) == 4 and all(row["same_text"] for row in rows)
    assert chat["accepted"] == chat["drafted"] > 0 and poor["accepted"] < poor["drafted"]
