"""A real engine process on the CPU, from the front's side."""

import asyncio
import os
import signal
import sys

import msgspec
import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc import client
from nybble.server.engine.ipc.client import Engine
from nybble.server.engine.ipc.messages import EngineOptions, TokenBytes
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle

GREEDY = Sampling(temperature=0)
SESSION_LEN = 32_768  # so that a request can be made to outlast any test


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), max_position_embeddings=SESSION_LEN)
    return EngineOptions(
        folder=str(folder), device="cpu", session_len=SESSION_LEN, kv_tokens=SESSION_LEN, max_batch_size=1
    )


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    monkeypatch.setenv("OPENBLAS_NUM_THREADS", "1")


@pytest.fixture
async def engine(options):
    async with asyncio.timeout(120):
        engine = await Engine.start(options)
    yield engine
    await engine.close()


@pytest.fixture
def plant(tmp_path, monkeypatch):
    """Run some code in the engine process as it starts to load, in place of a library that it imports."""

    def plant(code):
        (tmp_path / "safetensors.py").write_text(code)
        (tmp_path / "ml_dtypes.py").write_text(code)
        monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)

    return plant


@pytest.fixture
def stuck_loading(plant, tmp_path):
    """Makes loading hang. Await the result for the id of the process, once it does."""
    mark = tmp_path / "pid"
    plant(f"import os, time\nos.symlink(str(os.getpid()), {str(mark)!r})\ntime.sleep(600)")

    async def pid():
        async with asyncio.timeout(60):
            while not mark.is_symlink():
                await asyncio.sleep(0.02)
        return int(mark.readlink().name)

    return pid


def endless(engine):
    return engine.generate([1, 2, 3], max_tokens=SESSION_LEN - 3, sampling=GREEDY)


async def read(generation):
    async with asyncio.timeout(60):
        return [output async for output in generation]


def pid_of(engine):
    return engine._child._process.pid


def assert_gone(pid):
    with pytest.raises(ProcessLookupError):
        os.kill(pid, 0)


async def test_outputs_that_pile_up_come_as_one_and_match_the_oracle(engine, options):
    prompt = list(range(40, 110))
    unread = engine.generate(prompt, max_tokens=6, sampling=GREEDY, score_prompt=True)
    streamed = await read(engine.generate(prompt, max_tokens=6, sampling=GREEDY))  # the one slot, afterwards
    (merged,) = await read(unread)

    answer = [token.id for token in merged.tokens]
    expected = oracle.logprobs(options.folder, prompt + answer)[:-1]
    assert answer == expected[-6:].argmax(axis=1).tolist()
    assert [token.id for token in merged.prompt_tokens] == prompt[1:]
    np.testing.assert_allclose(
        [token.logprob for token in merged.prompt_tokens + merged.tokens],
        expected[np.arange(len(expected)), prompt[1:] + answer],
        atol=2e-2,
    )
    assert [token.id for output in streamed for token in output.tokens] == answer
    assert [output.finish for output in streamed] == [None] * (len(streamed) - 1) + ["length"]
    assert (merged.finish, merged.cached_tokens, streamed[-1].cached_tokens) == ("length", 0, 64)
    assert (engine.ready.session_len, engine.ready.vocab_size) == (SESSION_LEN, 320)


async def later(value):
    await asyncio.sleep(0.01)
    if isinstance(value, Exception):
        raise value
    return value


async def test_grammars_biases_and_statistics_cross_the_socket(options):
    pieces = TokenBytes([bytes([byte]) for byte in range(256)] + [b""] * 64, frozenset(), known_tokens=256)
    engine = await Engine.start(later(options), later(pieces))
    try:
        asked = [
            {"logit_bias": {7: 50, 9: 99, 300: 200}, "min_tokens": 2, "stop_ids": [9]},
            {"grammar": 'start: "né" /[0-9]{2}/'},
            {"grammar": "start: nowhere"},
        ]
        answers = [engine.generate([1] * 65, max_tokens=9, **fields) for fields in asked]
        biased, constrained, failed = [await read(answer) for answer in answers]
        assert [token.id for output in biased for token in output.tokens] == [7, 7, 9]
        text = bytes(token.id for output in constrained for token in output.tokens).decode()
        assert (text[:2], text[2:].isdigit(), len(text), constrained[-1].finish) == ("né", True, 4, "stop")
        assert failed[-1].finish == "error"
        assert constrained[0].queue_seconds > biased[0].queue_seconds > 0
        assert (engine.stats.cache_queries, engine.stats.cache_hits, engine.ready.pages) == (130, 64, 512)

        running = endless(engine)
        await anext(running)
        assert engine.stats.running == 1
        running.cancel()
        async with asyncio.timeout(60):
            while engine.stats.running or engine.stats.kv_usage:
                await asyncio.sleep(0.01)
    finally:
        await engine.close()


async def test_a_tokenizer_that_fails_ends_the_start(options):
    with pytest.raises(KeyError, match="lost"):
        await Engine.start(options, later(KeyError("lost")))


async def test_cancelling_ends_the_iteration_and_frees_the_slot(engine):
    running, waiting = endless(engine), endless(engine)
    reader = asyncio.create_task(read(waiting))
    await anext(running)
    for generation in (waiting, running, running):
        generation.cancel()
    assert await reader == await read(running) == []

    after = engine.generate([1], max_tokens=2, sampling=GREEDY)
    assert (await read(after))[-1].finish == "length"
    after.cancel()


async def test_a_dead_engine_fails_open_and_later_requests(engine):
    running, waiting = endless(engine), endless(engine)
    await anext(running)
    os.kill(pid_of(engine), signal.SIGKILL)
    racing = endless(engine)
    reason = await engine.stopped()
    assert "signal 9" in reason
    for generation in (running, waiting, racing, endless(engine)):
        last = (await read(generation))[-1]
        assert (last.finish, last.error) == ("error", reason)


async def test_closing_ends_the_process_and_its_requests(engine, capfd):
    running = endless(engine)
    await anext(running)
    assert os.getpgid(pid_of(engine)) != os.getpgrp(), "the terminal's Ctrl-C would reach it"
    await engine.close()
    assert_gone(pid_of(engine))
    assert (await read(running))[-1].error == await engine.stopped() == "the engine was shut down"
    assert "Traceback" not in capfd.readouterr().err


async def test_a_fault_in_the_checkpoint_is_one_message_whatever_is_in_the_cwd(tmp_path, monkeypatch, capfd):
    for name in ("models", "numpy", "nybble"):
        (tmp_path / f"{name}.py").write_text("raise SystemExit('the working directory is on the path')")
    monkeypatch.chdir(tmp_path)
    with pytest.raises(NybbleError, match=r"config\.json"):
        await Engine.start(EngineOptions(folder=str(tmp_path), device="cpu"))
    assert "Traceback" not in capfd.readouterr().err


async def test_a_bug_gives_a_message_and_a_traceback_and_notices_are_plain_lines(options, plant, capfd):
    plant(
        "import logging\n"
        "logging.getLogger('nybble.gpu').info('a notice')\n"
        "logging.getLogger('nybble.gpu').debug('a detail')\n"
        "raise KeyError('lost')"
    )
    with pytest.raises(NybbleError, match="the engine failed with KeyError: 'lost'"):
        await Engine.start(options)
    assert capfd.readouterr().err.startswith("nybble: a notice\nTraceback")


async def test_a_crash_while_loading_gives_the_exit_status(options, plant):
    plant("import os\nos._exit(7)")
    with pytest.raises(NybbleError, match="exited with status 7"):
        await Engine.start(options)


async def test_cancelling_the_start_leaves_no_process(options, stuck_loading):
    start = asyncio.create_task(Engine.start(options))
    pid = await stuck_loading()
    start.cancel()
    with pytest.raises(asyncio.CancelledError):
        await start
    assert_gone(pid)


async def test_the_engine_exits_in_mid_load_when_the_front_is_killed(stuck_loading):
    code = """if True:
        import asyncio
        from nybble.server.engine.ipc.client import Engine, EngineOptions
        asyncio.run(Engine.start(EngineOptions(folder=".", device="cpu")))
    """
    front = await asyncio.create_subprocess_exec(sys.executable, "-c", code, stdout=asyncio.subprocess.PIPE)
    try:
        await stuck_loading()  # which also shows that the front itself imports no loader
    finally:
        front.kill()
    async with asyncio.timeout(60):
        await front.communicate()  # the engine shares the pipe, which ends only when both have gone


async def test_a_load_that_works_is_waited_for_and_one_that_has_hung_is_not(options, plant, tmp_path):
    """In place of a slow disk, it does a little now and then, for twice the limit."""
    (tmp_path / "sitecustomize.py").write_text("import nybble.server.limits as it\nit.LOAD_STALL_SECONDS = 1")
    plant(
        "import os, time\n"
        "for _ in range(8):\n"
        "    time.sleep(0.25)\n"
        "    until = time.thread_time() + 0.02\n"
        "    while time.thread_time() < until: pass\n"
        f"os.symlink(str(os.getpid()), {str(tmp_path / 'pid')!r})\n"
        "time.sleep(600)"
    )
    with pytest.raises(NybbleError, match="did no work for 1 s during start-up"):
        await Engine.start(options)
    assert_gone(int((tmp_path / "pid").readlink().name))


async def test_waiting_for_the_front_is_no_stall_and_a_slow_reader_is_cut_off(options, monkeypatch):
    monkeypatch.setattr(client, "MAX_UNREAD_STEPS", 5)
    engine = await Engine.start(msgspec.structs.replace(options, step_timeout=1))
    try:
        await asyncio.sleep(2)
        unread = endless(engine)
        assert (await read(engine.generate([1], max_tokens=2)))[-1].finish == "length"  # in the one slot
        (output,) = await read(unread)
        assert (len(output.tokens), output.finish) == (5, "error") and "too slowly" in output.error
    finally:
        await engine.close()
