"""The trial of overlapped launches, on an emulated card that claims to have them, and a layer's launches."""

from dataclasses import replace

import pytest

from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.sampling import Sampling
from nybble.gpu.selfcheck import overlap, result_cache
from nybble.gpu.spans import Span
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import start as startup
from nybble.tools.dev.synthetic.decoder import write_checkpoint


class Overlapping(EmulatedDriver):
    """It lists the launches that run. `stale` names a kernel whose fifth overlapped launch does nothing."""

    def __init__(self):
        super().__init__()
        self.ran, self.stale, self.refuses = [], None, False

    def load(self, binary, entry):
        function, driver = super().load(binary, entry), self

        class Listed:
            def launch(self, *arguments):
                overlaps = arguments[-1]
                if overlaps and driver.refuses:
                    raise DeviceError("cuLaunchKernelEx failed")
                (work,) = driver.record_of(lambda: function.launch(*arguments))
                driver._stream.enqueue(lambda: driver.run(entry, overlaps, work))

        return Listed()

    def record_of(self, launch):
        outer, self._stream._captured = self._stream._captured, []
        launch()
        work, self._stream._captured = self._stream._captured, outer
        return work

    def run(self, entry, overlaps, work):
        self.ran.append((entry, overlaps))
        if not (entry == self.stale and self.ran.count((entry, True)) == 5):
            work()


@pytest.fixture(scope="module")
def started(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), group_size=128)
    options = EngineOptions(folder=str(folder), device="emulator", max_batch_size=2, step_tokens=32)
    runner = startup.start_runner(options, Overlapping())[0]
    return runner, list(runner.decoder.matmul_uses(open_weights(folder, read_config(folder))))


@pytest.fixture
def driver(started, tmp_path, monkeypatch):
    driver = started[0].decoder.device.driver
    driver.record().wait()
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(overlap, "REPLAYS", 3)
    monkeypatch.setattr(driver, "_card", replace(driver.card, overlaps=True))
    driver.ran, driver.stale, driver.refuses = [], None, False
    return driver


def is_safe(started):
    runner, uses = started
    device, free = runner.decoder.device, runner.decoder.device.driver.free_bytes()
    safe = overlap.overlap_is_safe(device, uses, runner.decoder.loaded.embedding, [16])
    assert not device.kernels.overlap and device.driver.free_bytes() == free
    return safe


def test_a_pass_runs_every_kernel_of_a_layer_both_ways_and_is_remembered(started, driver):
    assert is_safe(started)
    both_ways = {entry for entry, on in driver.ran if on and (entry, False) in driver.ran}
    assert both_ways == {entry for entry, _ in driver.ran}
    assert len(both_ways) == 7
    driver.ran.clear()
    assert is_safe(started) and not driver.ran


def test_one_stale_read_in_a_late_replay_fails_the_trial(started, driver, caplog, tmp_path):
    driver.stale = "attention_decode"
    assert not is_safe(started)
    assert "gave other bits in replay 3" in caplog.text and "--no-pdl" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_capture_that_fails_falls_back(started, driver, caplog):
    driver.refuses = True
    assert not is_safe(started)
    assert "cannot be run (cuLaunchKernelEx failed)" in caplog.text


def test_a_card_without_it_is_not_tried(started, driver, caplog):
    driver._card = replace(driver.card, overlaps=False)
    assert not is_safe(started) and not driver.ran and not caplog.text


def test_a_layer_is_five_launches_and_all_of_them_overlap(started, driver, monkeypatch):
    runner, _ = started
    monkeypatch.setattr(runner.decoder.device.kernels, "overlap", True)
    runner.capture_graphs()
    runner.admit(0, [1, 2, 3], 3, (), Sampling(temperature=0))
    runner.submit([Span(0, 0, 2, 0, new_pages=(0,))]).result()
    driver.ran.clear()
    runner.submit([Span(0, 2, 3, 1)]).result()
    layer = ["gemv", "attention_decode", *["gemv"] * 3]
    wanted = ["gather", *layer * runner.decoder.config.layers, "gemv"]
    assert [each for each in driver.ran if not each[0].startswith("sample")] == [
        (name, True) for name in wanted
    ]
