"""The trial of overlapped launches, on an emulated card that claims to have them, and a layer's launches."""

from dataclasses import replace

import pytest

from nybble.gpu.cuda.kernel import Kernel
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.sampling import Sampling
from nybble.gpu.selfcheck import result_cache
from nybble.gpu.spans import Span
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import overlap_check as overlap
from nybble.server.engine.startup import start as startup
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.adapters import write_adapter

EXPERTS = {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 128}  # Llama ignores these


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


@pytest.fixture(scope="module", params=["llama", "qwen3_moe"])
def runner(request, tmp_path_factory):
    folder = write_checkpoint(
        tmp_path_factory.mktemp("model"), model_type=request.param, group_size=128, **EXPERTS
    )
    options = EngineOptions(folder=str(folder), device="emulator", max_batch_size=2, step_tokens=32)
    return startup.start_runner(options, EmulatorBackend(Overlapping()))[0]


@pytest.fixture
def driver(runner, tmp_path, monkeypatch):
    driver = runner.decoder.device.driver
    driver.record().wait()
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(overlap, "REPLAYS", 3)
    monkeypatch.setattr(driver, "card", replace(driver.card, overlaps=True))
    driver.ran, driver.stale, driver.refuses = [], None, False
    return driver


def is_safe(runner):
    device, free = runner.decoder.device, runner.decoder.device.driver.free_bytes()
    safe = overlap.overlap_is_safe(runner.decoder, [16])
    assert not device.kernels.overlap and device.driver.free_bytes() == free
    return safe


def test_a_pass_runs_every_kernel_of_a_layer_both_ways_and_is_remembered(runner, driver):
    assert is_safe(runner)
    both_ways = {entry for entry, on in driver.ran if on and (entry, False) in driver.ran}
    assert both_ways == {entry for entry, _ in driver.ran}
    of_experts = {entry for entry in both_ways if entry.startswith("moe_")}
    assert len(both_ways - of_experts) == 7
    assert len(of_experts) == (4 if runner.decoder.capacity.experts else 0)
    driver.ran.clear()
    assert is_safe(runner) and not driver.ran


def test_one_stale_read_in_a_late_replay_fails_the_trial(runner, driver, caplog, tmp_path):
    driver.stale = "moe_gate_up" if runner.decoder.capacity.experts else "attention_decode"
    assert not is_safe(runner)
    assert "gave other bits in replay 3" in caplog.text and "--no-pdl" in caplog.text
    assert not list(tmp_path.iterdir())


def test_a_capture_that_fails_falls_back(runner, driver, caplog):
    driver.refuses = True
    assert not is_safe(runner)
    assert "cannot be run (cuLaunchKernelEx failed)" in caplog.text


def test_a_card_without_it_is_not_tried(runner, driver, caplog):
    driver.card = replace(driver.card, overlaps=False)
    assert not is_safe(runner) and not driver.ran and not caplog.text


def test_a_layer_is_five_launches_or_six_with_experts_and_all_of_them_overlap(runner, driver, monkeypatch):
    monkeypatch.setattr(runner.decoder.device.kernels, "overlap", True)
    runner.capture_graphs()
    runner.admit(0, [1, 2, 3], 3, (), Sampling(temperature=0))
    runner.submit([Span(0, 0, 2, 0, new_pages=(0,))]).result()
    driver.ran.clear()
    runner.submit([Span(0, 2, 3, 1)]).result()
    mlp = ["gemv", "moe_gate_up", "moe_down"] if runner.decoder.capacity.experts else ["gemv", "gemv"]
    layer = ["gemv", "attention_decode", "gemv", *mlp]
    wanted = ["gather", *layer * len(runner.decoder.config.layers), "gemv"]
    assert [each for each in driver.ran if not each[0].startswith("sample")] == [
        (name, True) for name in wanted
    ]


@pytest.mark.exhaustive
def test_replays_of_a_recurrent_model_start_alike_and_a_stale_state_kernel_fails(
    tmp_path, monkeypatch, caplog
):
    folder, driver = write_checkpoint(tmp_path / "model", model_type="qwen3_5_text"), Overlapping()
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda *_: True)
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(overlap, "REPLAYS", 3)
    monkeypatch.setattr(overlap, "STEPS", overlap.STEPS[:1])
    options = EngineOptions(folder=str(folder), device="emulator", max_batch_size=2, step_tokens=2)
    runner = startup.start_runner(options, EmulatorBackend(driver))[0]
    driver.card = replace(driver.card, overlaps=True)
    driver.stale = "delta_recurrent"
    assert not is_safe(runner) and "gave other bits in replay 3" in caplog.text
    assert is_safe(runner)


def test_the_trial_runs_adapters_though_the_first_layer_has_none(tmp_path, monkeypatch, caplog):
    folder, driver = write_checkpoint(tmp_path / "model", group_size=128), Overlapping()
    adapters = {"a": str(write_adapter(tmp_path / "a", folder, only=r"layers\.1\..*(q|down)_proj"))}
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda *_: True)
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(overlap, "REPLAYS", 2)
    monkeypatch.setattr(overlap, "STEPS", overlap.STEPS[:1])
    options = EngineOptions(
        folder=str(folder), device="emulator", max_batch_size=1, step_tokens=2, adapters=adapters
    )
    driver.card, driver.stale = replace(driver.card, overlaps=True), "lora_shrink"
    runner = startup.start_runner(options, EmulatorBackend(driver))[0]
    assert not runner.decoder.device.kernels.overlap and "gave other bits in replay 2" in caplog.text
    assert driver.ran.count(("lora_expand", True)) == 2 * 2 * 2  # replays, layers and projections

    driver.stale, pool = None, runner._adapters.pool
    every, trials = dict(pool._loras), []
    for loras in (dict([*every.items()][:1]), every, every):  # a pass vouches only for what it adapted
        pool._loras, driver.ran = loras, []
        assert overlap.overlap_is_safe(runner.decoder, [16], pool=pool)
        trials.append(bool(driver.ran))
    assert trials == [True, True, False]


def test_the_plan_has_room_for_a_trial_of_four_kinds_of_layer(tmp_path, monkeypatch):
    """The pool is too small to hide it. No kernel runs, since only the allocations matter."""
    kinds = {"no_rope_layers": [1, 1, 0, 0], "layer_types": ["full_attention", "sliding_attention"] * 2}
    sizes = {"num_hidden_layers": 4, "num_attention_heads": 8, "num_key_value_heads": 8, "head_dim": 128}
    folder = write_checkpoint(
        tmp_path / "model", model_type="smollm3", use_sliding_window=True, sliding_window=16, **kinds, **sizes
    )
    driver, reserved, trials = EmulatedDriver(), [], []
    driver.card, free = replace(driver.card, overlaps=True), driver.free_bytes()
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(Kernel, "launch", lambda *_, **__: None)
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda *_: True)
    monkeypatch.setattr(EmulatorBackend, "reserve", lambda _, nbytes, __: not reserved.append(nbytes))
    monkeypatch.setattr(overlap._Trial, "finding", lambda trial: trials.append(trial))
    limits = {"max_batch_size": 2, "step_tokens": 32, "kv_tokens": 64}
    startup.start_runner(
        EngineOptions(folder=str(folder), device="emulator", **limits), EmulatorBackend(driver)
    )
    assert len(trials) == 3 and free - driver.min_free_bytes <= reserved[0]


@pytest.mark.exhaustive
def test_the_trial_runs_latent_attention_on_packed_pages(tmp_path, monkeypatch, caplog):
    folder, driver = (
        write_checkpoint(tmp_path / "model", model_type="deepseek_v3", num_hidden_layers=1),
        Overlapping(),
    )
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda *_: True)
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(overlap, "REPLAYS", 3)
    monkeypatch.setattr(overlap, "STEPS", overlap.STEPS[:1])
    options = EngineOptions(folder=str(folder), device="emulator", max_batch_size=2, step_tokens=2)
    decoder = startup.start_runner(options, EmulatorBackend(driver))[0].decoder
    driver.card = replace(driver.card, overlaps=True)
    driver.stale = "wide_prepare"
    assert not overlap.overlap_is_safe(decoder, [4]) and "gave other bits" in caplog.text
    assert overlap.overlap_is_safe(decoder, [4])
