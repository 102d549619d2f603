"""The soak passes a sound server, and names each fault that is planted in another."""

import json
import os
import subprocess
import sys

import msgspec
import numpy as np
import pytest

from nybble.server.limits import BODY_BYTES
from nybble.tools.dev.soak import largest
from nybble.tools.dev.soak.answers import Fault, SoakChoice, SoakReply
from nybble.tools.dev.soak.command import usual_tolerance
from nybble.tools.dev.soak.judge import Judge
from nybble.tools.dev.soak.neighbours import Interference
from nybble.tools.dev.soak.traffic import SoakCase

needs_proc = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

# Each process of the server runs this first. Only a batch goes wrong, so the solo runs are sound.
PLANTED = """
import sys

if "serve" in sys.orig_argv:
    import asyncio, itertools, os
    from nybble.server.generate.llm import AsyncLLM

    kept, count, generate = [], itertools.count(), AsyncLLM.generate

    def leaky_generate(self, *arguments):
        kept.append(b"x" * 100_000)
        if (number := next(count)) == 40:
            kept.extend([asyncio.create_task(asyncio.Event().wait()), os.dup(2)])
        assert number not in (41, 42, 43), "a planted bug"
        return generate(self, *arguments)

    AsyncLLM.generate = leaky_generate
elif "nybble.server.engine.ipc.process" in sys.orig_argv:
    from msgspec.structs import replace
    from nybble.server.engine.scheduler import Scheduler

    kept, commit = [], Scheduler.commit

    def wrong_commit(self, step, samples):
        kept.append(b"x" * 20_000)
        if len(step.spans) > 2 and samples:
            if not hasattr(self, "lost") and self.kv.pool.free:
                self.lost = self.kv.pool.allocate(1)
            samples = tuple(replace(sample, id=(sample.id + 1) % 300) for sample in samples)
        return commit(self, step, samples)

    Scheduler.commit = wrong_commit
"""


def soak(*flags, folder=None, planted=""):
    script, environment = "", {}
    if planted:
        (folder / "sitecustomize.py").write_text(planted)
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(folder), os.environ.get("PYTHONPATH")]))
        script = "from nybble.tools.dev.soak import run; run.SETTLE_SECONDS = 0.3"
    command = [sys.executable, "-c", f"{script}\nfrom nybble.tools.cli import main; main()", "bench", "soak"]
    done = subprocess.run(
        [*command, "--device", "cpu", "--json", "--largest=0", *flags],
        env=os.environ | environment,
        capture_output=True,
        text=True,
    )
    assert done.stderr == ""
    return done.returncode, json.loads(done.stdout)


@needs_proc
def test_a_sound_server_passes():
    status, report = soak("--requests", "400", "--clients", "48", "--cases", "24")
    assert (status, report["faults"]) == (0, {})
    assert [each["requests"] for each in report["rounds"]] == [0, 80, 160, 240, 320, 400]
    assert all(sum(counts.values()) for counts in report["scenarios"].values())
    assert len(report["apis"]) == 3 and all(report["apis"].values())
    last = report["rounds"][-1]["idle"]
    assert all(last["peak"][role] > last["memory"][role] > 10 << 20 for role in ("front", "engine"))
    assert report["same_answers"] > 300 and report["refusals"] > 0
    assert last["totals"]["choices abandoned in the engine"] > 5


def test_the_largest_requests_are_just_within_the_limits():
    sizes = [len(msgspec.json.encode(hog.body())) for hog in largest.hogs(512, range(256, 316), 0)]
    assert max(sizes) <= BODY_BYTES and sum(size > 0.95 * BODY_BYTES for size in sizes) == 4


def test_a_pause_or_a_growth_beside_them_is_a_fault():
    row = Interference(
        "X", 1, health_seconds=0.26, stream_seconds=0.3, growth={"front": 2 << 30, "engine": 1 << 30}
    )
    health, front = "/health paused for 0.26 s beside X", "the front grew by 2048 MiB beside X"
    assert row.violations(own_model=True) == [health, front] and len(row.violations(own_model=False)) == 4
    assert not Interference(
        "X", 1, health_seconds=0.24, stream_seconds=0.24, growth={"front": 1 << 30}
    ).violations(False)


@needs_proc
@pytest.mark.exhaustive
def test_a_planted_pause_is_seen_beside_its_own_kind_of_request(tmp_path):
    planted = """
import sys

if "serve" in sys.orig_argv:
    import time
    from nybble.server.api.openai import tokens

    detokenize = tokens.detokenize
    tokens.detokenize = lambda *arguments: time.sleep(1) or detokenize(*arguments)
"""
    flags = ("--requests=5", "--clients=1", "--cases=1", "--largest=2")
    status, report = soak(*flags, folder=tmp_path, planted=planted)
    assert status == 1 and len(report["largest"]) == 13
    assert any("/health paused" in fault and "/detokenize" in fault for fault in report["faults"])
    assert not [fault for fault in report["faults"] if "beside" in fault and "paused" not in fault]


@needs_proc
def test_planted_faults_are_each_named(tmp_path):
    status, report = soak("--requests=120", "--clients=12", "--cases=12", folder=tmp_path, planted=PLANTED)
    assert status == 1
    for words in (
        "wrong answer: token",
        "wrong answer: it has",
        "leaked pages: 1 ",
        "leaked tasks",
        "leaked descriptors",
        "leaked memory: the front",
        "leaked memory: the engine",
        "internal error",
        "the server logged: AssertionError: a planted bug",
    ):
        assert any(words in fault for fault in report["faults"]), (words, report["faults"])


@needs_proc
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("action", "words"), [("await asyncio.Event().wait()", "hang"), ("os._exit(3)", "status 3")]
)
def test_a_hang_or_a_death_ends_the_run(tmp_path, action, words):
    planted = f"""
import sys

if "serve" in sys.orig_argv:
    import asyncio, itertools, os
    from nybble.server.api.openai.completions import CompletionWriter

    count, whole = itertools.count(), CompletionWriter.whole

    async def broken(self, *arguments):
        if next(count) >= 10:
            {action}
        return await whole(self, *arguments)

    CompletionWriter.whole = broken
"""
    flags = ("--requests=100000", "--clients=4", "--cases=4", "--timeout=10")
    status, report = soak(*flags, folder=tmp_path, planted=planted)
    assert status == 1 and any(words in fault for fault in report["faults"]), report["faults"]


@pytest.mark.parametrize(
    ("engine", "tolerance"),
    [
        ("cpu, float32, KV pool of 64 tokens (1 MiB) in float32", 0.001),
        ("cpu, float32, KV pool of 64 tokens (1 MiB) in int4", 0.1),
        ("cpu, W8A8, float32, KV pool of 64 tokens (1 MiB) in float32", 0.1),
        ("cpu (avx2 kernels, 2 threads), float32, KV pool of 64 tokens (1 MiB) in float16", 0.001),
        ("NVIDIA H100, bfloat16, KV pool of 64 tokens (1 MiB) in bfloat16", 0.1),
    ],
)
def test_the_tolerance_follows_the_engine_and_not_the_models_name(engine, tolerance):
    assert usual_tolerance(f"serving a-float16 at http://127.0.0.1:1 ({engine})") == tolerance


async def ask_model(route, body):
    """A greedy model of three tokens. After a 0, tokens 1 and 2 all but tie, and then each repeats."""
    logits = np.array([[0, 5, 4.9995], [0, 5, 4.99], [0, 4.99, 5]])
    bias, ids = [body["logit_bias"].get(token, 0) for token in range(3)], list(body["prompt"])
    for _ in range(body["max_tokens"]):
        ids.append(int(np.argmax(logits[ids[-1]] + bias)))
    return {"choices": [{"token_ids": ids[len(body["prompt"]) :]}]}


def reply(whole=True, usage=(1, 3), **changes):
    fields = {"text": "aaa", "ids": [1, 1, 1], "logprobs": [-1.0] * 3, "finish": "length"} | changes
    return SoakReply(choices={0: SoakChoice(**fields)}, usage=usage, whole=whole)


async def judged(got):
    judge = Judge(tolerance=0.001)
    judge.compare(SoakCase({"prompt": [0], "return_token_ids": True}, reply()), got)
    while judge.mismatches:
        await judge.recheck_one(ask_model)
    return judge.same, judge.near_ties


async def test_rounding_and_a_near_tie_are_right():
    assert await judged(reply(logprobs=[-1.0015] * 3)) == (1, 0)
    assert await judged(reply(False, None, text="a", ids=[1], logprobs=[-1.0], finish=None)) == (1, 0)
    assert await judged(reply(text="bbb", ids=[2, 2, 2], logprobs=[-2.0] * 3)) == (0, 1)


@pytest.mark.parametrize(
    "got",
    [
        reply(ids=[0, 1, 1]),
        reply(ids=[1, 2, 2]),  # close, and not close enough
        reply(ids=[2, 2, 1]),  # a near-tie excuses nothing after it
        reply(ids=[1, 1]),
        reply(ids=[1, 1, 1, 1]),
        reply(text="aab"),
        reply(logprobs=[-1.0, -1.003, -1.0]),
        reply(logprobs=[-1.0, float("nan"), -1.0]),
        reply(logprobs=[]),
        reply(finish="stop"),
        reply(finish=None),
        reply(usage=(1, 4)),
        reply(False, None, text="b", ids=[1], logprobs=[-1.0], finish=None),
        SoakReply(whole=True, usage=(1, 3)),
    ],
)
async def test_anything_else_is_wrong(got):
    with pytest.raises(Fault, match="wrong answer"):
        await judged(got)
