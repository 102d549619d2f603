"""Tuning at start-up, on a card with real values and scripted times."""

import logging
from pathlib import Path

import pytest
from msgspec.structs import replace

from nybble.gpu.cuda import contest, matmul, tuned, variants
from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.tuned import Findings
from nybble.gpu.device import Epilogue
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import Limits, Span
from nybble.models.checkpoint.reader import open_weights
from nybble.models.decoder import Decoder, LoadedModel
from nybble.server.engine.distributed.process_group import ONE_RANK, ProcessGroup
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import overlap_check, tune
from nybble.server.engine.startup.checkpoint import config_of
from nybble.server.engine.startup.plan.planner import Planner
from nybble.server.engine.startup.start import start_runner
from nybble.server.engine.startup.trial_steps import TrialSteps
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import scripted_card as scripts
from support.scripted_card import ScriptedCard

SHAPES = 5  # of matrices: four in a layer, and the head


@pytest.fixture(scope="module")
def options(tmp_path_factory):
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), group_size=128, max_position_embeddings=256)
    return EngineOptions(folder=str(folder), device="emulator", max_batch_size=2, step_tokens=32)


@pytest.fixture
def card(monkeypatch, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(tune, "sizes_up_to", lambda rows: [1])
    monkeypatch.setattr(overlap_check, "REPLAYS", 2)
    monkeypatch.setattr(overlap_check, "STEPS", overlap_check.STEPS[:1])
    return ScriptedCard(monkeypatch, tmp_path)


def start(backend, options, group=ONE_RANK, spare_bytes=None):
    """The part of start-up from the loaded weights to the chosen kernels. Returns the device."""
    config = config_of(options)
    weights = open_weights(Path(options.folder), config)
    planner = Planner(options, config, weights.metadata(), [backend.describe()] * group.size)
    needs = planner.needs(group.rank, Limits(2, 64, 1, options.step_tokens, 2))
    device = backend.open_device(needs)
    loaded = LoadedModel(device, weights, planner.shards[group.rank])
    decoder = Decoder(device, loaded, planner.tensor_parallel(None))
    if spare_bytes:
        backend.driver._free_bytes = spare_bytes
    free = backend.driver.free_bytes()
    tune.choose_kernels(backend, options, decoder, needs, group)
    assert backend.driver.free_bytes() == free and device.memory.counters_are_clear()
    return device


def matmul_winners(device):
    return [winner for problem, winner in device.tuning.winners.items() if " x " in problem]


def stages(device):
    return [winner.rpartition(", ")[2] for winner in matmul_winners(device)]


def was_tuned(card):
    """Nothing else takes a GEMM for one or two tokens."""
    return any("GEMM" in name for _, name, _ in card.launched)


def test_the_fastest_serves_and_the_second_start_neither_tunes_nor_checks(card, options, caplog, monkeypatch):
    card.shares, card.runs_graphs, checks = {"2 stages": 0.5}, True, []
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda *_: not checks.append(1))
    for is_first in (True, False):
        caplog.clear()
        runner, _ = start_runner(replace(options, step_tokens=2), card.backend())
        assert ("5 have a faster kernel or plan, which takes 50% less" in caplog.text) == is_first
        assert was_tuned(card) == ("Tuned" in caplog.text) == is_first and "WARNING" not in caplog.text
        assert len(checks) == 1
        runner.drop_graphs()
        runner.admit(0, [5], 1, (), Sampling(temperature=0))
        card.launched.clear()
        runner.submit([Span(0, 0, 1, 1, new_pages=(0,))]).result()
        assert {name[-8:] for entry, name, _ in card.launched if entry == "gemv"} == {"2 stages"}


@pytest.mark.parametrize(("share", "wins"), [(0.96, SHAPES), (0.98, 0)])
def test_a_winner_needs_three_percent(card, options, share, wins):
    card.shares = {"2 stages": share}
    assert stages(start(card.backend(), options)).count("2 stages") == wins


@pytest.mark.parametrize(
    ("fault", "warning"),
    [
        (scripts.writes_nothing, "by inf times what is allowed"),
        (scripts.spoils_the_last_value, "times what is allowed"),
        (scripts.is_refused, "LAUNCH_OUT_OF_RESOURCES"),
    ],
)
def test_a_faster_one_that_is_wrong_or_fails_is_dropped(card, options, caplog, fault, warning):
    card.shares, card.faults = {"2 stages": 0.5, "3 stages": 0.8}, {"2 stages": fault}
    assert stages(start(card.backend(), options)) == ["3 stages"] * SHAPES
    assert caplog.text.count("2 stages is not used") == SHAPES and warning in caplog.text


def test_one_that_does_not_add_to_the_residual_loses_only_there(card, options):
    card.shares, card.faults = {"2 stages": 0.5}, {"2 stages": scripts.forgets_the_residual}
    winners = start(card.backend(), options).tuning.winners
    assert all(("normed" in key) == ("2 stages" in name) for key, name in winners.items() if " x " in key)


def test_one_that_leaves_a_counter_set_is_dropped_and_spoils_no_other(card, options, caplog):
    card.shares, card.faults = {"GEMM": 0.5, "3 stages": 0.8}, {"GEMM": scripts.leaves_a_counter}
    assert stages(start(card.backend(), options)) == ["3 stages"] * SHAPES
    assert "GEMM" in caplog.text and "GEMV," not in caplog.text.replace("from GEMV,", "")


def test_an_experts_matmul_that_writes_nothing_cannot_use_the_defaults_result(card, tmp_path, monkeypatch):
    def only_gate_up_is_idle(card, run, given):
        if not (given["expert_tiles"] and given["epilogue"] == variants.EPILOGUES[Epilogue.SWIGLU]):
            run()

    folder = write_checkpoint(tmp_path / "model", model_type="qwen3_moe", group_size=128, num_hidden_layers=1)
    options = EngineOptions(folder=str(folder), device="emulator", step_tokens=16)
    monkeypatch.setattr(tune, "sizes_up_to", lambda rows: [16])
    listed = start(card.backend(), options).tuning.candidates
    gate_up, down = (plans for key, plans in listed.items() if getattr(key, "expert_tiles", 0))
    others = {str(plans[1]) for plans in (gate_up, down)}
    card.shares, card.faults = dict.fromkeys(others, 0.5), dict.fromkeys(others, only_gate_up_is_idle)
    winners = start(card.backend(driver_version="another"), options).tuning.winners
    assert {name for key, name in winners.items() if "expert tiles" in key} == {str(gate_up[0]), str(down[1])}


def test_a_default_that_cannot_be_timed_is_tried_again_at_the_next_start(card, options, caplog):
    card.faults = {"4 stages": scripts.is_refused}
    assert not start(card.backend(), options).tuning.winners and "tuning ended early" in caplog.text
    card.faults = {}
    assert len(stages(start(card.backend(), options))) == SHAPES


def test_a_fault_in_the_tuner_itself_leaves_the_defaults_and_all_the_memory(
    card, options, caplog, monkeypatch
):
    card.shares = {"2 stages": 0.5}
    monkeypatch.setattr(contest, "error_ratio", lambda *_: 1 / 0)
    assert not start(card.backend(), options).tuning.winners
    assert "tuning ended early" in caplog.text and "ZeroDivisionError" in caplog.text


def test_the_matmuls_of_experts_that_are_now_fused_get_no_winner(card, tmp_path, monkeypatch):
    """No plan of theirs would run, so any could win by noise and agree, and then serve a size near by."""
    folder = write_checkpoint(tmp_path / "model", model_type="qwen3_moe", group_size=128, num_hidden_layers=1)
    monkeypatch.setattr(tune, "sizes_up_to", lambda rows: [8])
    tuning = start(card.backend(), EngineOptions(folder=str(folder), device="emulator", step_tokens=8)).tuning
    ((mixture, listed),) = (each for each in tuning.candidates.items() if hasattr(each[0], "top_k"))
    assert [*map(str, listed)] == ["unfused", "fused"] and tuning.winners[str(mixture)] == "fused"
    assert not any("expert tiles" in problem for problem in tuning.winners)


def test_a_reference_that_is_constant_proves_nothing(card, options):
    def zeros(card, run, given):
        card.driver.fill(given["out"].address, 0, given["out"].nbytes)

    card.shares, card.faults = {"2 stages": 0.5}, {"GEM": zeros}
    assert not matmul_winners(start(card.backend(), options))


def test_a_hang_names_the_flag_and_is_not_repeated(card, options):
    card.faults = {"3 stages": scripts.hangs}
    with pytest.raises(DeviceError, match=r"3 stages failed for 1 x .*has hung.*--no-tune"):
        start(card.backend(), options)
    (stored,) = (tuned.read(path.name) for path in tuned.path_of("x").parent.iterdir())
    assert [name[-8:] for name in stored.winners.values()] == ["4 stages"] and not stored.finished
    assert not start(card.backend(), replace(options, tune=False)).tuning.winners and not was_tuned(card)


@pytest.mark.parametrize("share", [20, 150])
def test_a_slow_card_keeps_to_the_budget_and_is_not_tuned_again(card, options, caplog, share):
    card.shares = {"2 stages": share / 2, "GEM": share}
    backend = card.backend()
    first = start(backend, options).tuning.winners
    spent = float(caplog.text.partition(" s, once")[0].rpartition(" ")[2])
    assert 0.5 < spent <= 3 and "time ran out" in caplog.text and len(first) < SHAPES
    assert bool(first) == (share == 20)
    assert start(card.backend(), options).tuning.winners == first and not was_tuned(card)


@pytest.mark.parametrize("change", [{"tune": False}, {"batch_invariant": True}])
def test_stored_winners_are_not_used_with_these_flags(card, options, change):
    card.shares = {"2 stages": 0.5}
    start(card.backend(), options)
    assert not start(card.backend(), replace(options, **change)).tuning.winners and not was_tuned(card)


def test_a_damaged_or_stale_tuning_is_made_again_and_other_entries_stay(card, options, monkeypatch):
    card.shares = {"2 stages": 0.5}
    start(card.backend(), options)
    (path,) = tuned.path_of("x").parent.iterdir()
    path.write_bytes(path.read_bytes().replace(b"2 stages", b"3 stages"))
    tuned.add(path.name, Findings({"another model's": "plan"}))
    assert stages(start(card.backend(), options)) == ["2 stages"] * SHAPES and was_tuned(card)
    assert tuned.read(path.name).winners["another model's"] == "plan"
    start(card.backend(driver_version="newer"), options)
    assert was_tuned(card)


@pytest.fixture
def tried(card, monkeypatch):
    """The candidates that the overlap trial launches with overlap."""
    names, finding, card.runs_graphs = set(), overlap_check._Trial.finding, True

    def noted(trial):
        before, result = len(card.launched), finding(trial)
        names.update(name for _, name, overlaps in card.launched[before:] if overlaps)
        return result

    monkeypatch.setattr(overlap_check._Trial, "finding", noted)
    return names


@pytest.mark.parametrize(("share", "wanted"), [(0.9, True), (1.02, True), (1.1, False)])
def test_overlap_is_timed_after_a_trial_with_the_winners(card, options, tried, share, wanted):
    card.shares, card.overlap_share = {"2 stages": 0.5}, share
    assert start(card.backend(overlaps=True), options).kernels.overlap == wanted
    assert {name[-8:] for name in tried if "GEMV" in name} == {"2 stages"}
    assert start(card.backend(overlaps=True), options).kernels.overlap == wanted
    assert all(entry.startswith("repack") for entry, *_ in card.launched)


def test_a_rank_tunes_its_own_shard_and_takes_the_first_ranks_winners(card, options):
    """Its collective is None, so any use of it would fail."""
    card.shares, theirs = {"2 stages": 0.5}, []

    def gather(own):
        if not isinstance(own.value, tuple):
            return [own.value] * 2
        name, findings = own.value
        theirs.append(next(key for key in findings.winners if " x " in key))
        return [(name, Findings({theirs[0]: findings.winners[theirs[0]].replace("2 st", "3 st")})), own.value]

    device = start(card.backend(), replace(options, tp=2), ProcessGroup(1, 2, gather))
    whole = start(card.backend(driver_version="another"), options)
    assert sorted(stages(device))[-2:] == ["2 stages", "3 stages"]
    assert len({*device.tuning.winners} - {*whole.tuning.winners}) >= SHAPES
    assert device.tuning.winners[theirs[0]].endswith("3 stages")


def test_a_plan_that_one_rank_found_wrong_serves_on_none(card, options):
    card.shares, card.faults = {"2 stages": 0.5, "3 stages": 0.8}, {"2 stages": scripts.spoils_the_last_value}

    def gather(own):
        if not isinstance(own.value, tuple):
            return [own.value] * 2
        name, findings = own.value
        faster = {problem: winner.replace("3 st", "2 st") for problem, winner in findings.winners.items()}
        return [(name, Findings(faster)), own.value]

    device = start(card.backend(), replace(options, tp=2), ProcessGroup(1, 2, gather))
    assert {*stages(device)} == {"3 stages"}


def test_it_does_with_little_memory(card, options, caplog):
    card.shares = {"2 stages": 0.5}
    assert stages(start(card.backend(), options, spare_bytes=3 << 19)) == ["2 stages"] * SHAPES
    assert not start(card.backend(driver_version="2"), options, spare_bytes=1 << 19).tuning.winners
    assert "WARNING" not in caplog.text


def test_attentions_splits_are_timed_with_the_batch_written_for_each(card, options, monkeypatch):
    monkeypatch.setattr(tune, "sizes_up_to", lambda rows: [tune.SPLITS])
    device = start(card.backend(), replace(options, tune=False))
    with device.tuning.listening() as asked:
        default = device.attention_work
    ((*_, last),) = asked.values()
    card.shares = {str(last): 0.5}
    assert start(card.backend(), options).attention_work == last != default


@pytest.fixture
def hopper(card, options, monkeypatch):
    """Steps in which wgmma is the fastest. One of its tiles is a candidate, to save building the rest."""
    tiles = variants.wgmma_variants
    for module in (variants, matmul):
        monkeypatch.setattr(module, "wgmma_variants", lambda format: tiles(format)[:1])
    monkeypatch.setattr(tune, "sizes_up_to", lambda rows: [32])
    card.shares = {"wgmma tile": 0.5}
    return lambda **changes: start(card.backend(wgmma=True, overlaps=True), replace(options, **changes))


def loads_wgmma(device):
    return any("wgmma" in source.file for source in device.kernels._loaded)


def test_a_wgmma_winner_joins_the_overlap_trial_and_is_loaded_only_to_serve(card, hopper, tried):
    card.overlap_share, card.shares = 0.9, {"wgmma": 0.5}
    device = hopper()
    assert device.kernels.overlap and [name[:5] for name in matmul_winners(device)] == ["wgmma"] * 4
    assert {*matmul_winners(device), "wgmma attention"} <= tried
    assert loads_wgmma(hopper()) and all(entry.startswith("repack") for entry, *_ in card.launched)
    assert not loads_wgmma(hopper(tune=False, pdl=False))


def test_a_wgmma_kernel_that_is_wrong_once_loses_everywhere(card, hopper, caplog):
    def wrong_in_the_last_add(card, run, given):
        is_last = given.get("epilogue") == variants.EPILOGUES[Epilogue.RESIDUAL]
        scripts.spoils_the_last_value(card, run, given) if is_last else run()

    card.faults = {"wgmma tile": wrong_in_the_last_add}
    for _ in range(2):
        device = hopper(pdl=False)
        assert not loads_wgmma(device) and "wgmma" not in str(device.tuning.winners)
    assert caplog.text.count("is not used") == 1


def test_attention_is_compared_where_a_window_hides_keys(card, hopper, tmp_path, caplog):
    """The window is longer than any trial's context, and a layer with none comes first."""

    def ignores_the_window(card, run, given):
        given["window"] = given["reach"] = 1 << 20
        run()

    window = {"use_sliding_window": True, "sliding_window": 200, "max_position_embeddings": 256}
    layers = {"layer_types": ["full_attention", "sliding_attention"], "num_hidden_layers": 2}
    folder = write_checkpoint(tmp_path / "model", model_type="qwen3", group_size=128, **window, **layers)
    card.shares, card.faults = {"wgmma attention": 0.5}, {"wgmma attention": ignores_the_window}
    assert "wgmma" not in str(hopper(folder=str(folder), pdl=False).tuning.winners)
    assert caplog.text.count("is not used") == 1 and "windowed, it differs" in caplog.text


def test_overlap_is_left_off_if_the_winners_steps_cannot_be_listed(card, options, caplog, monkeypatch):
    def too_large(start):
        start._device.empty((1,), "uint8")
        start._device.empty((1 << 31,), "uint8")

    monkeypatch.setattr(tune._Start, "rows_with_wgmma", too_large)
    assert not start(card.backend(overlaps=True), options).kernels.overlap and "cannot be run" in caplog.text


def test_a_wgmma_kernel_that_does_not_compile_is_dropped(card, hopper, caplog, monkeypatch):
    def compile(compiler, source, compile=Compiler.compile):
        if "wgmma" in source.file:
            raise DeviceError("it does not compile")
        return compile(compiler, source)

    monkeypatch.setattr(Compiler, "compile", compile)
    assert [name[:4] for name in matmul_winners(hopper(pdl=False))] == ["GEMM"] * 4
    assert caplog.text.count("does not compile") == 1


@pytest.mark.exhaustive
def test_a_recurrent_model_is_tuned_on_steps_that_can_be_repeated(card, tmp_path, caplog, monkeypatch):
    folder = write_checkpoint(tmp_path / "model", model_type="qwen3_5_text", max_position_embeddings=256)
    results = []

    def run_twice(steps, call):
        if call.operation == "delta_net":
            results.append([call.enqueue() or steps._device.read(call.arguments["out"]) for _ in range(2)])

    monkeypatch.setattr(TrialSteps, "randomize_qkv", run_twice)  # which comes before each call
    card.shares = {"2 stages": 0.5}
    options = EngineOptions(folder=str(folder), device="emulator", max_batch_size=2, step_tokens=32)
    assert set(stages(start(card.backend(), options))) == {"2 stages"} and "WARNING" not in caplog.text
    assert results and all(first.any() and (first == second).all() for first, second in results)
