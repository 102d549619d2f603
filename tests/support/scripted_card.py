"""The emulator with a clock that a script drives, for the tuner. Its values are real."""

from dataclasses import replace
from functools import cache
from types import SimpleNamespace

from nybble.gpu.cuda import stopwatch, tuned
from nybble.gpu.cuda.kernel import Kernel
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.gpu.cuda.tuning import Tuning
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator import stream
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.selfcheck import result_cache

USUAL_SECONDS = 2e-3


@cache
class LazyDriver(EmulatedDriver):
    """There is one, which decodes each kernel once, when it first runs. Decoding takes most of a start."""

    def __init__(self):
        super().__init__(memory_bytes=1 << 40)
        self.first_card, self._functions = self.card, {}

    def load(self, binary, entry):
        def launch(*arguments):
            if binary.digest not in self._functions:
                captured, self._stream._captured = self._stream._captured, None
                self._functions[binary.digest] = EmulatedDriver.load(self, binary, entry)
                self._stream._captured = captured
            self._functions[binary.digest].launch(*arguments)

        self._stream.forbid_in_capture("loading a kernel")
        return SimpleNamespace(launch=launch)


class ScriptedCard:
    """`shares` and `faults` are by a part of a candidate's name, and bear on the kernels that it launches.

    A share is of USUAL_SECONDS. A fault is a function that takes the place of a launch.
    """

    def __init__(self, monkeypatch, folder):
        self.shares, self.faults, self.overlap_share = {}, {}, 1.0
        self.now, self.dead, self.launched, self._chosen = 0.0, None, [], {}
        self.runs_graphs = False  # a timing needs only the clock
        choose, launch, wait = Tuning.choose, Kernel.launch, stream.EmulatedEvent.wait

        def noting_choose(*arguments):
            chosen = choose(*arguments)
            self._chosen["gem" if isinstance(arguments[1], MatmulProblem) else "att"] = str(chosen)
            return chosen

        def scripted_launch(kernel, *shape, **given):
            name = self._chosen.get(kernel.entry[:3], "")
            share = next((share for part, share in self.shares.items() if part in name), 1)
            fault = next((fault for part, fault in self.faults.items() if part in name), None)
            self.launched.append((kernel.entry, name, kernel.overlaps()))
            share *= self.overlap_share if kernel.overlaps() else 1
            self.driver._stream.enqueue(lambda: setattr(self, "now", self.now + share * USUAL_SECONDS))

            def run():
                if self.runs_graphs or self.driver._stream._captured is None:
                    launch(kernel, *shape, **given)

            fault(self, run, given) if fault else run()

        def sticky_wait(event):
            wait(event)
            if self.dead:
                raise DeviceError(self.dead)

        monkeypatch.setattr(Tuning, "choose", noting_choose)
        monkeypatch.setattr(Kernel, "launch", scripted_launch)
        monkeypatch.setattr(stream.EmulatedEvent, "wait", sticky_wait)
        monkeypatch.setattr(stream, "time", SimpleNamespace(perf_counter=lambda: self.now))
        monkeypatch.setattr(stopwatch, "monotonic", lambda: self.now)
        for module in (tuned, result_cache):
            monkeypatch.setattr(module, "cache_folder", lambda name: folder / name)

    def backend(self, *, wgmma=False, **card):
        """As a new process would find it."""
        self.driver, self.dead, self.launched = LazyDriver(), None, []
        self.driver.record().wait()
        self.driver._free_bytes = 1 << 30
        self.driver.card = replace(self.driver.first_card, real_arch=None if wgmma else 90, **card)
        backend = EmulatorBackend(self.driver)
        backend.tunes_at_start = True
        return backend


def writes_nothing(card, run, given):
    pass


def spoils_the_last_value(card, run, given):
    run()
    out = given["out"]
    card.driver.fill(out.address + out.nbytes - out.dtype.itemsize, 0x47, out.dtype.itemsize)


def forgets_the_residual(card, run, given):
    card.driver.fill(given["out"].address, 0, given["out"].nbytes)
    run()


def leaves_a_counter(card, run, given):
    run()
    card.driver.fill(given["counters"].address, 1, 1)


def is_refused(card, run, given):
    raise DeviceError("cuLaunchKernel failed with CUDA_ERROR_LAUNCH_OUT_OF_RESOURCES")


def hangs(card, run, given):
    card.dead = "a kernel has hung"
