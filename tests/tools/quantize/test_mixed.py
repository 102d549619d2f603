"""Mixed precision: the budget, the choices and the files, which are unpacked by the format's definition."""

import json
import re
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file, save_file

from nybble import NybbleError
from nybble.gpu.formats.int8 import Int8Weight
from nybble.gpu.sampling import Sampling
from nybble.gpu.spans import DrafterCosts
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.quant.weights import layerwise, streams
from nybble.quant.weights.arrays import gpu_arrays
from nybble.quant.weights.mixed import knapsack, sensitivity
from nybble.quant.weights.mixed.units import list_units
from nybble.quant.weights.precision import Precision
from nybble.quant.weights.stepper import Stepper
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.plan.advice import plan_mixed
from nybble.server.engine.startup.start import start_runner
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from nybble.tools.quantize import job, machine
from nybble.tools.quantize.budget import MixedBudget, PrecisionChooser
from nybble.tools.quantize.job import quantize
from support import oracle, speculation, stored_formats
from support.scoring import worst_error
from support.strict_cupy import StrictCupy

exhaustive = pytest.mark.exhaustive
SIZE_GB = 0.00027  # of a tied model that takes from 0.19 to 0.35 MB


def fail(*arguments, **named):
    raise AssertionError("this work should not have been done")


def run(*arguments):
    return CliRunner().invoke(nybble, list(map(str, arguments)))


def shards(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*.safetensors")}


def size_of(folder):
    return sum(map(len, shards(folder).values()))


def unpacked(folder):
    """Beside it, the same model in floats. Each module must have the scheme that the config gives it."""
    plain = shutil.copytree(folder, folder.with_suffix(".plain"), ignore=shutil.ignore_patterns("model*"))
    config = json.loads((folder / "config.json").read_text())
    tensors = {name: it for path in folder.glob("*.safetensors") for name, it in load_file(path).items()}
    for group in config.pop("quantization_config")["config_groups"].values():
        bits, size = group["weights"]["num_bits"], group["weights"].get("group_size")
        for name in group["targets"]:
            outputs, inputs = tensors.pop(f"{name}.weight_shape")
            values = stored_formats.matrix(tensors, name, inputs)
            assert tensors.pop(f"{name}.weight_packed").shape == (outputs, inputs * bits // 32)
            assert tensors.pop(f"{name}.weight_scale").shape == (outputs, inputs // (size or inputs))
            assert (tensors.pop(f"{name}.weight_zero_point", None) is None) == group["weights"]["symmetric"]
            tensors[f"{name}.weight"] = np.ascontiguousarray(values, np.float32)
    assert not any("weight_" in name for name in tensors)
    save_file(tensors, plain / "model.safetensors")
    (plain / "config.json").write_text(json.dumps(config))
    return plain


def divergence(source, plain, text, length):
    ids = Tokenizer(plain, vocab_size=320, stop_ids=()).encode(text.read_text())[:length]
    theirs, ours = (oracle.logprobs(folder, ids)[:-1] for folder in (source, plain))
    return (np.exp(theirs) * (theirs - ours)).sum(-1).mean()


@pytest.fixture(scope="module")
def source(tmp_path_factory, edit):
    """Tied. Its first MLP and its second attention add little to the residual, and its second MLP much."""

    def unbalance(tensors):
        tensors["model.layers.0.mlp.down_proj.weight"] /= 16
        tensors["model.layers.1.mlp.down_proj.weight"] *= 4
        tensors["model.layers.1.self_attn.o_proj.weight"] /= 4

    return edit(write_checkpoint(tmp_path_factory.mktemp("source"), tie_word_embeddings=True), unbalance)


@pytest.fixture(scope="module")
def mix(options, text):
    def mix(source, folder, **budget):
        own = replace(options, eval_samples=1)
        return quantize(
            str(source), folder, own, method="mixed", eval_text=text, budget=MixedBudget(**budget)
        )

    return mix


@pytest.fixture(scope="module")
def made(source, mix, tmp_path_factory):
    folder = tmp_path_factory.mktemp("made") / "out"
    return folder, mix(source, folder, size_gb=SIZE_GB), unpacked(folder)


def test_the_budget_is_spent_where_it_buys_most(source, made, text):
    folder, report, plain = made
    assert 0.96 * SIZE_GB < size_of(folder) / 1e9 <= SIZE_GB
    chosen = {each.name: each.bits for each in report.mixed.matrices}
    assert [chosen[f"layers.{name}"] for name in ("0.gate_up", "0.down", "1.down")] == [4, 4, 8]
    costs = {each.name: each.kl["4/128"] for each in report.mixed.matrices}
    assert costs["layers.1.down"] > 30 * costs["layers.0.down"]
    assert re.search(
        r"layer 1 +qkv \S+ +o \S+ +gate_up \S+ +down 8\n +embedding 8", "\n".join(report.lines())
    )
    assert report.accuracy.kl == pytest.approx(divergence(source, plain, text, 64), rel=0.01)


@pytest.mark.parametrize("sharing", [pytest.param(1, marks=exhaustive), 2])
def test_the_costs_add_up_to_the_divergence_of_the_smallest_model(model, mix, sharing, tmp_path, monkeypatch):
    monkeypatch.setattr(sensitivity, "layers_per_probe", lambda *_: sharing)
    with pytest.raises(NybbleError, match=r"smallest that this model can be is 0\.\d+ MB") as refusal:
        mix(model, tmp_path, size_gb=1e-4)
    least = float(str(refusal.value).split()[-3])
    report = mix(model, tmp_path, size_gb=least)
    assert 0.97 * least < size_of(tmp_path) / 1e9 <= least
    costs = {each.name: each.kl for each in report.mixed.matrices}
    assert {(each.bits, each.group_size) for each in report.mixed.matrices} == {(4, 128)}
    # Each is of a matrix alone. In the whole, later matrices correct some of its error.
    assert 1 < sum(each["4/128"] for each in costs.values()) / report.accuracy.kl < 1.5
    for each in costs.values():
        assert each["4/128"] > each["4/64"] > each["4/32"] > 50 * each["8"] > 0


@exhaustive
def test_cupy_and_the_kernels_find_the_costs_that_numpy_does(options, tmp_path, monkeypatch):
    def on_cupy(stack, backend, device):
        return stack.enter_context(gpu_arrays(device, StrictCupy(device), 7))

    def measured(device):
        own = replace(options, calib_samples=2, calib_seqlen=32, eval_samples=1, device=device)
        return quantize(source, tmp_path / device, own, method="mixed", budget=MixedBudget(size_gb=1.4e-4))

    source = str(
        write_checkpoint(tmp_path / "in", num_hidden_layers=1, intermediate_size=160, dtype="bfloat16")
    )
    on_cpu = measured("cpu")
    monkeypatch.setattr(machine, "_open_arrays", on_cupy)
    on_card = measured("emulator")
    assert {each.bits for each in on_card.mixed.matrices} == {4, 8}
    for ours, theirs in zip(on_card.mixed.matrices, on_cpu.mixed.matrices, strict=True):
        assert ours.kl == pytest.approx(theirs.kl, rel=0.3)


@pytest.mark.parametrize(
    ("device", "dtype", "bound"), [("cpu", "float32", 1e-4), ("cpu", "auto", 0.1), ("emulator", "auto", 0.03)]
)
def test_it_serves(made, device, dtype, bound):
    folder, _, plain = made
    runner, _ = start_runner(
        EngineOptions(folder=str(folder), device=device, dtype=dtype, session_len=64, max_batch_size=1)
    )
    assert worst_error(runner, plain, prompt_lengths=[9], new_tokens=2) < bound


@pytest.mark.parametrize(
    ("device", "tp"), [("cpu", 1), ("cpu", 2), pytest.param("emulator", 2, marks=exhaustive)]
)
def test_it_serves_on_the_cpus_kernels_and_on_two_ranks(made, device, tp, text):
    """By KL: with activations in 8 bits, the worst log-probability is mostly noise."""
    folder, _, plain = made
    sizes = "--window-tokens=16", "--windows=1", f"--device={device}", f"--tp={tp}"
    result = run("eval", folder, "--reference", plain, "--text", text, *sizes, "--json")
    assert json.loads(result.stdout)["kl"] < 1e-3, result.output


def test_it_drafts_for_itself(made):
    options = EngineOptions(folder=str(made[0]), draft_model=str(made[0]), device="cpu", session_len=64)
    runner, _ = start_runner(options)
    loop = StepLoop(runner, replace(runner.limits, drafter=DrafterCosts(False)))
    speculation.run(loop, Generate(0, [5, 9, 2], 12, Sampling(temperature=0)))
    assert loop.stats.accepted == loop.stats.drafted > 5


def test_by_default_it_is_no_larger_than_awq_and_more_accurate(model, mix, options, text, tmp_path):
    awq = quantize(model, tmp_path / "awq", replace(options, eval_samples=1), eval_text=text)
    report = mix(model, tmp_path / "mixed")
    assert 0.96 < size_of(tmp_path / "mixed") / size_of(tmp_path / "awq") <= 1
    assert report.accuracy.kl < 0.7 * awq.accuracy.kl
    assert report.accuracy.kl == pytest.approx(
        divergence(model, unpacked(tmp_path / "mixed"), text, 64), rel=0.01
    )
    assert "mixed" not in json.loads((tmp_path / "awq" / "quantization_report.json").read_text())


def test_another_size_reuses_the_costs(source, model, made, mix, tmp_path, monkeypatch):
    monkeypatch.setattr(job, "measure_costs", fail)
    mix(source, tmp_path / "same", size_gb=SIZE_GB, sensitivities=made[0])
    assert shards(tmp_path / "same") == shards(made[0])
    report = mix(source, tmp_path / "kept", size_gb=1, sensitivities=made[0], keep_embedding=True)
    assert {each.bits for each in report.mixed.matrices} == {8}
    assert b'embed_tokens.weight"' in b"".join(shards(tmp_path / "kept").values())
    for other, earlier, message in (
        (source, tmp_path / "kept", "does not have the costs of embedding"),
        (source, made[0] / "config.json", "is not a report"),
        (model, made[0], "is of another model"),
        (write_checkpoint(tmp_path / "alike", tie_word_embeddings=True), made[0], "or another config.json"),
    ):
        with pytest.raises(NybbleError, match=message):
            mix(other, tmp_path / "refused", sensitivities=earlier)


def test_a_run_that_is_interrupted_at_each_stage_resumes_to_the_same_bytes(
    source, made, mix, tmp_path, monkeypatch
):
    def interrupt(*arguments):
        raise KeyboardInterrupt

    def interrupted(owner, name):
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(owner, name, interrupt)
            mix(source, tmp_path, size_gb=SIZE_GB)

    interrupted(sensitivity, "head_hessian")
    monkeypatch.setattr(sensitivity, "block_trials", fail)
    interrupted(layerwise, "write_layer")
    monkeypatch.setattr(sensitivity, "head_hessian", fail)
    interrupted(layerwise, "fit_table")
    monkeypatch.setattr(layerwise, "quantize_block", fail)
    with pytest.raises(NybbleError, match=r"unfinished run in which --size-gb was 0\.00027"):
        mix(source, tmp_path, size_gb=1)
    assert mix(source, tmp_path, size_gb=SIZE_GB).mixed == made[1].mixed
    assert shards(tmp_path) == shards(made[0])


def test_probing_resumes_between_layers_to_the_same_costs(source, mix, tmp_path, monkeypatch):
    def trials(stepper, block, units, *rest):
        layers.append(units[0].layer)
        if layers == [0, 0, 1]:
            raise KeyboardInterrupt
        return usual(stepper, block, units, *rest)

    def stop(chooser, costs):
        found.append(list(costs.values()))
        raise KeyboardInterrupt

    usual, layers, found = sensitivity.block_trials, [], []
    monkeypatch.setattr(sensitivity, "POOLED", 1)
    monkeypatch.setattr(sensitivity, "block_trials", trials)
    monkeypatch.setattr(PrecisionChooser, "choose", stop)
    for folder in ("resumed", "resumed", "whole"):
        with pytest.raises(KeyboardInterrupt):
            mix(source, tmp_path / folder)
    assert layers == [0, 0, 1, 1, 1, 0, 0, 1, 1] and found[0] == found[1]


def test_layers_that_were_written_with_other_choices_are_written_again(
    source, made, mix, tmp_path, monkeypatch
):
    with monkeypatch.context() as patch, pytest.raises(AssertionError):
        patch.setattr(knapsack, "allocate", lambda costs, *_: {unit: unit.choices[0] for unit in costs})
        patch.setattr(layerwise, "fit_table", fail)
        mix(source, tmp_path, size_gb=SIZE_GB, sensitivities=made[0])
    mix(source, tmp_path, size_gb=SIZE_GB, sensitivities=made[0])
    assert shards(tmp_path) == shards(made[0])


def test_a_quantized_embedding_is_not_expanded_whole(made, monkeypatch):
    weights, windows = open_weights(made[0], read_config(made[0])), np.array([[7, 319, 7, 8]], np.int32)
    whole, usual = weights.embedding().dequantize(), Int8Weight.dequantize
    monkeypatch.setattr(Int8Weight, "dequantize", lambda self: usual(self) if self.outputs <= 8 else fail())
    assert np.array_equal(streams.embed(weights, windows), whole[windows])


def test_what_plan_offers_fills_the_card(source, made, text, tmp_path):
    def plan(folder, gib):
        return json.loads(
            run("plan", folder, "--json", "--session-len=512", f"--gpu-memory-gib={gib}").stdout
        )

    def needed(folder):
        (rank,) = plan(folder, 0.1)["ranks"]
        return sum(rank[f"{part}_bytes"] for part in ("weights", "workspace", "kv", "overhead")) / 2**30

    refused = plan(source, gib := needed(made[0]) - 50e3 / 2**30)
    command = refused["quantize_command"].removeprefix("nybble ")
    assert not refused["fits"]
    own = (
        "--device=cpu",
        "--calib-dataset",
        text,
        "--calib-samples=2",
        "--calib-seqlen=32",
        "--sensitivities",
        made[0],
    )
    result = run(*command.replace("DIR", str(tmp_path)).split(), *own)
    assert result.exit_code == 0, result.output
    assert plan(tmp_path, gib)["fits"] and needed(tmp_path) > gib - 10e3 / 2**30
    assert plan(source, 0.1)["quantize_command"] is None


def test_plan_takes_the_lower_of_two_limits_as_serve_does(source):
    for share, gib in ((0.5, 24), (0.1, 7.91)):
        result = run("plan", source, "--json", "--gpu-memory-gib=24", f"--gpu-memory-share={share}")
        assert json.loads(result.stdout)["ranks"][0]["memory_bytes"] == pytest.approx(gib * 2**30)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--method mixed --size-gb 0.0001", "give --size-gb 0.0001"),
        ("--method mixed --gpu-memory-gib 0.5", "MB, the model needs 0.8"),
        ("--method mixed --gpu-memory-gib 8 --session-len 4096", "takes 2 to 1024"),
        ("--method mixed --gpu-memory-gib 8 --size-gb 1", "two budgets"),
        ("--method mixed --session-len 64", "--session-len is for fitting a card: add --gpu-memory-gib"),
        ("--method mixed --group-size 32", "leave out --group-size"),
        ("--method mixed --sensitivities {source}", "quantization_report.json: No such file"),
        ("--method mixed --sensitivities {source}/config.json", "is not a report"),
        ("--size-gb 1", "--size-gb is for --method mixed"),
        ("--method rtn --gpu-memory-gib 8", "--gpu-memory-gib is for --method mixed"),
    ],
)
def test_a_bad_budget_is_refused_before_any_weight_is_fetched(source, flags, message, tmp_path, monkeypatch):
    monkeypatch.setattr(Stepper, "run", fail)
    monkeypatch.setattr(job, "resolve_model", lambda _, weights=True: fail() if weights else source_folder)
    source_folder = shutil.copytree(source, tmp_path / "hub", ignore=shutil.ignore_patterns("*.safetensors"))
    result = run(
        "quantize", "someone/model", "--work-dir", tmp_path / "out", *flags.format(source=source).split()
    )
    assert result.exit_code == 1 and message in result.output, result.output
    assert not (tmp_path / "out").exists()


# Every token takes every expert, so that no near tie in the router adds to a loss.
ROUTED = {"n_routed_experts": 2, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "gemma4": GEMMA4_WHOLE | {"num_experts": 2},
    "deepseek_v3": ROUTED,
    "qwen3_5_moe": {"num_experts": 2, "draft_layer": True},
    "gpt_oss": {"num_local_experts": 2},
    "glm4_moe": ROUTED,
    "qwen2": {"vocab_size": 323, "intermediate_size": 96},
    **{family: {} for family in ("phi3", "chatglm", "internlm2", "gemma3_text")},
}


@pytest.mark.parametrize(
    "family", [pytest.param(each, marks=() if each == "gemma4" else exhaustive) for each in FAMILIES]
)
def test_every_kind_of_block(family, options, text, tmp_path):
    source = write_checkpoint(tmp_path / "source", model_type=family, **FAMILIES[family])
    own, out = replace(options, calib_samples=4, calib_seqlen=32, eval_samples=1), tmp_path / "out"
    with pytest.raises(NybbleError, match="smallest") as refusal:
        quantize(str(source), out, own, method="mixed", budget=MixedBudget(size_gb=1e-6))
    limit = int(1.25e9 * float(str(refusal.value).split()[-3]))
    report = quantize(
        str(source), out, own, method="mixed", eval_text=text, budget=MixedBudget(size_gb=limit / 1e9)
    )
    assert 0.95 * limit < size_of(out) <= limit
    assert {each.bits for each in report.mixed.matrices} == {4, 8}
    assert all(cost > 0 for each in report.mixed.matrices for cost in each.kl.values())
    assert report.accuracy.kl == pytest.approx(divergence(source, plain := unpacked(out), text, 32), rel=0.01)
    runner, _ = start_runner(EngineOptions(folder=str(out), device="cpu", dtype="float32"))
    assert worst_error(runner, plain, prompt_lengths=[9]) < 1e-3
    for ranks in (1, 2):  # what a card's budget goes by is what `plan` finds in the files
        card = {"gpu_memory_gib": 8, "session_len": 64, "tp": ranks}
        chooser = PrecisionChooser(MixedBudget(card=card), source, open_weights(source, read_config(source)))
        chosen = [Precision(each.bits, each.group_size) for each in report.mixed.matrices]
        foreseen = plan_mixed(chooser._planner, dict(zip(chooser.units, chosen, strict=True))).ranks
        found = run("plan", out, "--json", "--gpu-memory-gib=8", "--session-len=64", f"--tp={ranks}").stdout
        sizes = [(rank["weights_bytes"], rank["workspace_bytes"]) for rank in json.loads(found)["ranks"]]
        assert sizes == [(rank.weights, rank.workspace) for rank in foreseen]


@exhaustive
def test_a_vision_encoder_counts_in_the_budget(mix, tmp_path):
    source = write_vision_checkpoint(tmp_path / "source", "internvl_chat")
    with pytest.raises(NybbleError, match="smallest") as refusal:
        mix(source, tmp_path / "out", size_gb=1e-6)
    mix(source, tmp_path / "out", size_gb=(least := float(str(refusal.value).split()[-3])))
    assert 0.97 * least < size_of(tmp_path / "out") / 1e9 <= least
    start_runner(EngineOptions(folder=str(tmp_path / "out"), device="cpu"))


def test_a_deep_model_has_no_more_probes(source):
    def probes(layers):
        config = read_config(Path(source))
        config = replace(config, layers=config.layers[:1] * layers)
        units = list_units(config, tied=True)
        return len(units) / sensitivity.layers_per_probe(config, units, 8192, 288)

    assert probes(30) == 121 and probes(300) < 240 and probes(3000) < 240


PEAKS = """
import re, sys
from pathlib import Path
from nybble.tools.quantize.job import Options, quantize
options = Options(calib_dataset=sys.argv[1], calib_samples=8, calib_seqlen=64, eval_samples=1, device="cpu")
for model in sys.argv[2:]:
    quantize(model, Path(model + "-out"), options, method="mixed")
    print(re.search(r"VmHWM:\\s*(\\d+)", Path("/proc/self/status").read_text())[1])
"""


@exhaustive
def test_ten_times_the_layers_take_no_more_memory(text, tmp_path):
    """The extra layers weigh 18 MB, and a probe for each of their matrices would take 14."""
    models = [write_checkpoint(tmp_path / str(n), num_hidden_layers=n, dtype="float32") for n in (4, 40)]
    done = subprocess.run([sys.executable, "-c", PEAKS, text, *models], capture_output=True, check=True)
    few, many = map(int, done.stdout.split())
    assert many - few < 8000  # KiB: names and the knapsack's table take 5,600
