"""The `driver` stage: the contract of gpu/driver.py, with no launcher in between."""

from __future__ import annotations

import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from ....gpu.cuda.compiler import Compiler, Source
from ....gpu.driver import Argument, DeviceError, Driver, KernelFunction
from ..check import Check, CheckFailed, Target, require

Words = NDArray[np.uint32]


def checks(target: Target) -> Iterator[Check]:
    for name, check in {
        "allocation": _allocation,
        "copies and fills": _copies_and_fills,
        "arguments": _arguments,
        "shared memory": _shared_memory,
        "events": _events,
        "graphs": _graphs,
    }.items():
        yield Check(name, check, target.driver)


def _allocation(driver: Driver) -> str:
    sizes = (1, 1000, 64 << 20)
    addresses = [driver.allocate(size) for size in sizes]
    for address in addresses:
        driver.release(address)
    require(not any(address % 256 for address in addresses), f"{addresses} are not aligned to 256 bytes")
    try:
        driver.allocate(1 << 46)
    except DeviceError as error:
        require("out of device memory" in str(error), f"asking for 64 TiB gave: {error}")
    else:
        raise CheckFailed("64 TiB were allocated")
    driver.release(driver.allocate(1000))
    return f"aligned, and usable after running out; {driver.free_bytes() / 2**30:.1f} GiB free"


def _copies_and_fills(driver: Driver) -> str:
    words = _random(1 << 20)
    address = _upload(driver, words)
    require(np.array_equal(_download(driver, address, len(words)), words), "4 MiB came back changed")
    driver.fill(address + 3, 0xA7, 1001)
    driver.fill(address + 2000, 0, 0)
    words.view(np.uint8)[3:1004] = 0xA7
    require(np.array_equal(_download(driver, address, len(words)), words), "a fill set the wrong bytes")
    require(np.array_equal(_download(driver, address + 400, 7), words[100:107]), "a slice came back changed")
    return "4 MiB there and back, and a fill at an odd address"


def _arguments(driver: Driver) -> str:
    out = driver.allocate(40)
    values: list[Argument] = [
        np.int32(-2),
        np.uint64(0xFEDCBA98_76543210),
        np.float32(1.0),
        np.uint32(0x80000001),
        np.uint64(out),
        np.float32(-1e-5),
    ]
    _load(driver, "echo").launch((2, 3, 5), 96, 0, values)
    got = _download(driver, out, 10).tolist()
    wanted = [0xFFFFFFFE, 0x76543210, 0xFEDCBA98, 0x3F800000, 0x80000001, 0xB727C5AC, 2, 3, 5, 96]
    require(got == wanted, f"the kernel saw {list(map(hex, got))}, expected {list(map(hex, wanted))}")
    return "int32, uint32, uint64, float32, a pointer, the grid and the block all arrive"


def _shared_memory(driver: Driver) -> str:
    nbytes = driver.card.shared_bytes
    words = _random(nbytes // 4)
    address = _upload(driver, words)
    _load(driver, "reverse").launch((1, 1, 1), 256, nbytes, [np.uint64(address), np.int32(len(words))])
    require(np.array_equal(_download(driver, address, len(words)), words[::-1]), "the words came back wrong")
    return f"one block used all {nbytes >> 10} KiB"


def _events(driver: Driver) -> str:
    nbytes = 32 << 20
    address, pinned = driver.allocate(nbytes), driver.allocate_pinned(nbytes)
    pinned[:] = 0
    started, before = time.perf_counter(), driver.record()
    driver.fill(address, 1, nbytes)
    driver.copy_to_host(pinned, address)
    after = driver.record()
    after.wait()
    host_seconds = time.perf_counter() - started
    require(pinned[-1] and pinned.all(), "the wait ended before the copy")
    seconds = after.seconds_since(before)
    # No link to a host carries 3 TB/s. The bounds are loose, and still catch a wrong unit either way.
    require(1e-5 < seconds < 2 * host_seconds, f"events say {seconds:g} s, and the host {host_seconds:g} s")
    return f"a fill and a copy took {seconds * 1e3:.2f} ms by events, {host_seconds * 1e3:.2f} by the host"


def _graphs(driver: Driver) -> str:
    add_scaled, count = _load(driver, "add_scaled"), 128
    total, source = _upload(driver, np.full(count, 9, np.uint32)), driver.allocate(4 * count)
    arguments: list[Argument] = [np.uint64(total), np.uint64(source), np.uint32(0)]

    def enqueue() -> None:
        driver.fill(total, 0, 4 * count)
        for factor in (3, 4):
            arguments[2] = np.uint32(factor)
            add_scaled.launch((1, 1, 1), count, 0, arguments)

    graph = driver.capture(enqueue)
    require((_download(driver, total, count) == 9).all(), "capturing ran the work")
    arguments[2] = np.uint32(100)
    for words in _random(3 * count).reshape(3, count):
        driver.copy_to_device(source, _pinned(driver, words))
        graph.replay()
        require(np.array_equal(_download(driver, total, count), 7 * words), "a replay gave the wrong sums")
    return "replays keep their arguments, and see new data"


def _load(driver: Driver, entry: str) -> KernelFunction:
    source = Source("driver.cu", text=Path(__file__).with_suffix(".cu").read_text("utf-8"))
    return driver.load(Compiler(driver.card.arch).compile(source), entry)


def _random(count: int) -> Words:
    return np.random.default_rng(0).integers(1 << 32, size=count, dtype=np.uint32)


def _pinned(driver: Driver, words: Words) -> NDArray[np.uint8]:
    pinned = driver.allocate_pinned(words.nbytes)
    pinned[:] = words.view(np.uint8)
    return pinned


def _upload(driver: Driver, words: Words) -> int:
    address = driver.allocate(words.nbytes)
    driver.copy_to_device(address, _pinned(driver, words))
    return address


def _download(driver: Driver, address: int, count: int) -> Words:
    pinned = driver.allocate_pinned(4 * count)
    driver.copy_to_host(pinned, address)
    driver.record().wait()
    return pinned.view(np.uint32)
