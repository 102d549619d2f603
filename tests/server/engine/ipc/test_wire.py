"""The engine's side of the socket, serving a toy model from a thread to a front that the test plays."""

import socket
import struct
import threading
from contextlib import suppress

import msgspec
import pytest

from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Limits
from nybble.server.engine.ipc.messages import Cancel, Generate, StepOutputs
from nybble.server.engine.ipc.process import serve
from nybble.server.engine.ipc.wire import Channel, FrontDisconnected, frame
from nybble.server.engine.loop import StepLoop
from support.fake_runner import FakeRunner, solo

LIMITS = Limits(slots=4, session_len=100_000, pages=1600, step_tokens=4096, step_samples=4)


class WatchedLoop(StepLoop):
    def __init__(self):
        super().__init__(FakeRunner(LIMITS))
        self.drained = threading.Event()
        self.idle_steps = 0

    def step(self):
        self.idle_steps += not self.busy
        outputs = super().step()
        if not self.busy:
            self.drained.set()
        return outputs


@pytest.fixture
def served():
    front, engine = socket.socketpair()
    engine.setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
    front.settimeout(60)
    loop = WatchedLoop()

    def run():
        with engine, suppress(FrontDisconnected):
            serve(Channel(engine), loop)

    thread = threading.Thread(target=run, daemon=True)
    thread.start()
    with front, front.makefile("rb") as replies:
        yield front, replies, loop
    thread.join(60)
    assert not thread.is_alive()
    assert loop.idle_steps == 0, "the engine spun when it should have slept"


def read_outputs(replies):
    (length,) = struct.unpack("<I", replies.read(4))
    return msgspec.msgpack.decode(replies.read(length), type=StepOutputs).outputs


def read_answer(replies):
    outputs = []
    while not (outputs and outputs[-1].finish):
        outputs += read_outputs(replies)
    return [token for output in outputs for token in output.tokens]


def test_the_engine_finishes_its_work_while_the_front_reads_nothing(served):
    front, replies, loop = served
    request = Generate(0, [1, 2, 3], 500, Sampling(top_logprobs=20))  # thirty times the socket's buffer
    front.sendall(frame(request))
    assert loop.drained.wait(60)
    assert read_answer(replies) == solo(request, LIMITS.session_len)[1]


def test_a_message_may_come_in_pieces_or_be_larger_than_one_read(served):
    front, replies, _ = served
    small, large = Generate(0, [1, 2], 2), Generate(1, [5] * 70_000, 2)
    for byte in frame(small):
        front.sendall(bytes([byte]))
    assert read_answer(replies) == solo(small, LIMITS.session_len)[1]
    front.sendall(frame(large))
    assert read_answer(replies) == solo(large, LIMITS.session_len)[1]


def test_a_cancellation_stops_the_work_and_frees_the_pages(served):
    front, replies, loop = served
    front.sendall(frame(Generate(0, [1], 99_000)))
    read_outputs(replies)
    front.sendall(frame(Cancel(0)) + frame(Cancel(12345)))
    assert loop.drained.wait(60)
    assert loop.free_pages == LIMITS.pages


def test_the_front_may_go_while_the_engine_is_busy(served):
    front, replies, _ = served
    front.sendall(frame(Generate(0, [1], 99_000)))
    read_outputs(replies)
