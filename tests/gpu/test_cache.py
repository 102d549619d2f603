"""Each of the five caches, under each thing that can go wrong with a cache."""

import ctypes
import errno
import io
import logging
import os
import pwd
import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import SimpleNamespace

import pytest

from nybble import NybbleError
from nybble.gpu import cache
from nybble.gpu.cuda import nvrtc, tuned
from nybble.gpu.cuda.compiler import Compiler, Source
from nybble.gpu.emulator import build
from nybble.gpu.selfcheck.result_cache import SelfCheckResult
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import kv_choice
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint


@pytest.fixture(autouse=True)
def root(tmp_path, monkeypatch):
    for name in ("cache", "tmp", "shm"):
        (tmp_path / name).mkdir()
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("TMPDIR", str(tmp_path / "tmp"))
    monkeypatch.setattr(cache, "SHARED_MEMORY", str(tmp_path / "shm"))
    return tmp_path / "cache"


@pytest.fixture(scope="module")
def inputs(tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("inputs"), num_hidden_layers=1, max_position_embeddings=64
    )
    (folder / "machine.cpp").write_text(
        'extern "C" [[gnu::visibility("default")]] int answer() { return 42; }'
    )
    return folder


@pytest.fixture(params=["cubin", "result", "tuning", "statistics", "emulator"])
def user(request, inputs, monkeypatch):
    """`start` does what a server's start does with one cache, and checks the result. `made` counts misses."""
    made, seen = [], []

    def counted(module, name):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *arguments: made.append(name) or real(*arguments))

    def cubin():
        binary = Compiler(80).compile(Source("a.cu", text="__global__ void f(int* out) { *out = 4200; }"))
        return binary.ptx, binary.cubin.read_bytes()

    def result():
        kept = SelfCheckResult(SimpleNamespace(fingerprint=list, capacity=1), "kernels")
        if not kept.passed_before():
            made.append("result")
            kept.record_pass()
        return kept.passed_before()

    def tuning():
        if tuned.read("card").winners.get("problem") != "plan":
            made.append("tuning")
            tuned.add("card", tuned.Findings({"problem": "plan"}))
        return tuned.read("card").winners["problem"]

    def statistics():
        start_runner(
            EngineOptions(
                folder=str(inputs), device="cpu", dtype="float32", kv_cache="int8", max_batch_size=1
            )
        )
        return [layer.stacked().tobytes() for layer in used[-1]]

    def emulator():
        library = build.build_core()
        alias = shutil.copy(library, inputs.parent / f"{time.monotonic_ns()}.so")  # a path is loaded but once
        return ctypes.CDLL(alias).answer()

    used, choose_bits = [], kv_choice.choose_bits
    monkeypatch.setattr(kv_choice, "choose_bits", lambda *given: used.append(given[0]) or choose_bits(*given))
    monkeypatch.setattr(build, "SOURCE_FOLDER", inputs)
    counted(nvrtc, "build"), counted(kv_choice, "gather_statistics"), counted(build.cxx, "compile_library")
    use = {each.__name__: each for each in (cubin, result, tuning, statistics, emulator)}[request.param]

    def start():
        seen.append(use())
        assert seen[-1] and seen[-1] == seen[0]

    return SimpleNamespace(start=start, made=made, name=request.param)


@pytest.fixture
def forbid(monkeypatch):
    """Modes would not stop root. A full disk still makes folders and empty files, and takes half a write."""

    def forbid(folder, number):
        real_mkdir, real_open, real_write = os.mkdir, io.open, Path.write_bytes

        def check(path):
            if not isinstance(path, int) and Path(path).is_relative_to(folder):
                raise OSError(number, os.strerror(number))

        def write_bytes(path, data):
            real_write(path, data[: len(data) // 2])
            return check(path) or real_write(path, data)

        def mkdir(path, *rest):
            return (None if Path(path).exists() else check(path)) or real_mkdir(path, *rest)

        def open(path, mode="r", *rest, **options):
            return (None if "r" in mode else check(path)) or real_open(path, mode, *rest, **options)

        monkeypatch.setattr(Path, "write_bytes", write_bytes)
        if number != errno.ENOSPC:
            monkeypatch.setattr(os, "mkdir", mkdir)
            monkeypatch.setattr(io, "open", open)

    return forbid


def files_in(folder):
    return [path for path in folder.rglob("*") if path.is_file()]


def cut(path):
    os.truncate(path, path.stat().st_size // 2)


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)


def make_a_folder(path):
    path.unlink()
    (path / "inner").mkdir(parents=True)


def test_a_damaged_entry_is_made_again_and_then_found(user, root):
    user.start()
    for damage in (cut, flip, make_a_folder):
        for path in files_in(root):
            user.made.clear()
            damage(path)
            user.start()
            assert len(user.made) == 1, (damage, path)
    user.start()
    assert len(user.made) == 1


@pytest.mark.parametrize("number", [errno.ENOSPC, errno.EROFS], ids=["full", "read-only"])
def test_a_cache_that_takes_nothing_costs_one_warning(user, root, forbid, number, caplog):
    forbid(root, number)
    user.start(), user.start()
    assert (len(user.made), files_in(root)) == (1, [])
    (warning,) = (record.getMessage() for record in caplog.records if record.levelno >= logging.WARNING)
    assert os.strerror(number) in warning and "NYBBLE_CACHE_DIR" in warning


def test_a_read_only_cache_is_read_in_silence(user, root, forbid, caplog):
    user.start()
    forbid(root, errno.EROFS)
    user.start()
    assert len(user.made) == 1 and "cannot write" not in caplog.text


def test_a_user_with_no_home(user, tmp_path, monkeypatch, forbid):
    for name in ("NYBBLE_CACHE_DIR", "XDG_CACHE_HOME", "HOME"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(pwd, "getpwuid", {}.__getitem__)
    forbid(Path("/nonexistent"), errno.EACCES)
    user.start(), user.start()
    assert len(user.made) == 1 and files_in(tmp_path / "tmp")


def test_two_starts_at_once(user, root):
    together = threading.Barrier(2)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda _: (together.wait(), user.start()), range(2)))
    if user.name in ("cubin", "emulator"):  # the others need a device of their own, or cost nothing
        assert len(user.made) == 1
    user.made.clear()
    user.start()
    assert not user.made and not [*root.rglob("*.lock"), *root.glob("*/tmp*")]


def test_tunings_that_are_added_at_once_are_all_kept():
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda n: tuned.add("card", tuned.Findings({str(n): "plan"})), range(32)))
    assert len(tuned.read("card").winners) == 32


def test_a_frozen_maker_is_not_waited_for_without_end(root, monkeypatch):
    monkeypatch.setattr(cache, "LOCK_SECONDS", 0.05)
    with cache.making(root / "entry"):
        began = time.monotonic()
        with cache.making(root / "entry"):
            assert time.monotonic() - began >= 0.05
        assert (root / "entry.lock").exists()  # still the first one's


def test_a_spare_that_others_could_write_to_is_not_used(root, tmp_path, forbid):
    forbid(root, errno.ENOSPC)
    first = cache.write_atomically(root / "entry", cache.sealed(b"code"))
    assert first.is_relative_to(tmp_path / "tmp") and cache.find_sealed(root / "entry") == (first, b"code")
    first.parent.parent.chmod(0o777)
    assert cache.find_sealed(root / "entry") is None
    assert cache.write_atomically(root / "entry", b"code").is_relative_to(tmp_path / "shm")


def test_with_no_room_anywhere_only_what_must_be_a_file_is_an_error(root, tmp_path, forbid, caplog):
    forbid(tmp_path, errno.ENOSPC)
    cache.remember(root / "entry", b"result")
    assert "No space left" in caplog.text
    with pytest.raises(NybbleError, match=r"No space left.*NYBBLE_CACHE_DIR"):
        cache.write_atomically(root / "entry", b"cubin")


def test_a_command_that_fills_the_cache_gets_no_spare(root, forbid):
    assert cache.require_writable("kernels") == root / "kernels"
    forbid(root, errno.EROFS)
    with pytest.raises(NybbleError, match="Read-only"):
        cache.require_writable("tunings")
