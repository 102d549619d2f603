"""What is compiled from a config alone is, kernel for kernel, what a start with the weights loads."""

import logging
import shutil
from functools import partial
from pathlib import Path

import pytest
from click.testing import CliRunner

from nybble.gpu.cuda import compiler, nvrtc
from nybble.gpu.cuda.compiler import Compiler, Source
from nybble.gpu.cuda.kernel import Kernels
from nybble.gpu.cuda.sampling import SAMPLING_SOURCES
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.adapters import write_adapter
from support.served import served

exhaustive = pytest.mark.exhaustive
MIXTURE = {"model_type": "qwen3_moe", "num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}


def compile_(*words):
    return CliRunner().invoke(nybble, ["compile", *map(str, words)])


def bake(model, *flags):
    """From the config alone, and then moved, as into an image."""
    config = model.with_name("config")
    config.mkdir()
    for file in model.glob("*config.json"):
        shutil.copy(file, config)
    result = compile_(config, "--output", model.with_name("built"), *flags)
    assert result.exit_code == 0, result.output
    return model.with_name("built").rename(model.with_name("baked"))


def contents(folder):
    return {path.name: path.stat().st_mtime_ns for path in folder.iterdir()}


@pytest.mark.parametrize(
    ("settings", "options"),
    [
        ({"group_size": 64}, {"arch": 90}),
        pytest.param({"group_size": 64}, {"arch": 89, "kv_cache": "int4"}, marks=exhaustive),
        pytest.param({"group_size": 32}, {"arch": 80, "dtype": "bfloat16"}, marks=exhaustive),
        pytest.param({"dtype": "bfloat16"}, {"arch": 75, "speculate": "ngram"}, marks=exhaustive),
        pytest.param({"model_type": "qwen3", "head_dim": 128}, {"arch": 90}, marks=exhaustive),
        pytest.param({**MIXTURE, "group_size": 64}, {"arch": 90}, marks=exhaustive),
        pytest.param({"quantization_config": FORMATS["w8a8"]}, {"arch": 90}, marks=exhaustive),
        pytest.param({"quantization_config": FORMATS["gptq-act-order"]}, {"arch": 90}, marks=exhaustive),
    ],
)
def test_a_start_loads_the_baked_kernels_and_no_others(tmp_path, monkeypatch, settings, options):
    model = write_checkpoint(tmp_path / "model", num_hidden_layers=1, **settings)
    flags = [
        f"--{name.replace('_', '-')}={'sm_' * (name == 'arch')}{value}" for name, value in options.items()
    ]
    baked = bake(model, "--device=emulator", *flags)
    before = contents(baked)
    monkeypatch.setenv("NYBBLE_KERNEL_DIR", str(baked))
    monkeypatch.setattr(nvrtc, "build", lambda name, *_: pytest.fail(f"{name} was compiled"))
    monkeypatch.setattr(compiler, "cache_folder", lambda _: pytest.fail("the cache was searched"))
    runner, _ = start_runner(EngineOptions(folder=str(model), device="emulator", max_batch_size=1, **options))
    assert set(runner.decoder.device.kernels.digests()) == {path.stem for path in baked.glob("*.cubin")}
    assert contents(baked) == before


@exhaustive
@pytest.mark.parametrize(
    ("write", "flag"),
    [
        (write_checkpoint, "--tp=2"),
        (write_checkpoint, "--batch-invariant"),
        (partial(write_vision_checkpoint, family="idefics3"), "--tp=1"),
    ],
)
def test_a_server_compiles_nothing(tmp_path, monkeypatch, write, flag):
    model = write(tmp_path / "model", group_size=64)
    monkeypatch.setenv("NYBBLE_KERNEL_DIR", str(bake(model, "--arch=sm_90", flag)))
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    with served(model, "--device=emulator", flag, "--max-batch-size=2") as server:
        server.post(
            "/v1/completions", prompt=list(range(70)), max_tokens=2, temperature=1, top_p=0.9, logprobs=2
        )
    assert (tmp_path / "cache/self-checks").exists() and not (tmp_path / "cache/kernels").exists()


@pytest.mark.parametrize(
    ("flags", "wanted"),
    [
        ("--arch=sm_90", {"compare", "gemm_wgmma"}),
        ("--arch=sm_100", {"compare"}),
        ("--arch=sm_90 --no-tune", set()),
        ("--arch=sm_90 --batch-invariant", set()),
    ],
)
def test_what_tuning_needs_is_baked_if_a_server_would_tune(tmp_path, monkeypatch, flags, wanted):
    baked = []
    monkeypatch.setattr(Compiler, "__init__", lambda compiler, arch: setattr(compiler, "arch", arch))
    monkeypatch.setattr(Compiler, "bake", lambda _, sources, folder: baked.extend(sources))
    assert compile_(write_checkpoint(tmp_path), *flags.split()).exit_code == 0
    assert {Path(source.file).stem for source in baked} & {"compare", "gemm_wgmma"} == wanted


def test_each_architecture_is_built_once(tmp_path, monkeypatch):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "build", lambda *recipe: (repr(recipe).encode(), recipe[3][0], ""))
    result = compile_(write_checkpoint(tmp_path), "--arch=sm_80", "--arch=SM_120", "--arch=sm_80")
    counts = {line.split(":")[0]: int(line.split()[1]) for line in result.output.splitlines()}
    entries = [path.read_text() for path in (tmp_path / "cache/kernels").glob("*.json")]
    assert len(result.output.splitlines()) == 2
    assert counts == {
        arch: sum(f"-arch={arch}" in entry for entry in entries) for arch in ("sm_80", "sm_120")
    }


@pytest.mark.parametrize(("arch", "target"), [(87, 87), (103, 100), (107, 100), (110, 110), (121, 120)])
def test_jetsons_and_the_later_blackwells_can_be_named(tmp_path, monkeypatch, arch, target):
    monkeypatch.setenv("NYBBLE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(nvrtc, "architectures", lambda: [target])
    monkeypatch.setattr(nvrtc, "build", lambda *recipe: (repr(recipe).encode(), recipe[3][0], ""))
    assert compile_(write_checkpoint(tmp_path), f"--arch=sm_{arch}").exit_code == 0
    entries = [path.read_text() for path in (tmp_path / "cache/kernels").glob("*.json")]
    assert entries and all(f"-arch=sm_{target}" in entry for entry in entries)


def test_a_kernel_that_was_not_baked_is_built_with_a_notice(tmp_path, monkeypatch, caplog):
    caplog.set_level(logging.INFO, "nybble")
    monkeypatch.setenv("NYBBLE_KERNEL_DIR", str(tmp_path / "baked"))
    Kernels(EmulatedDriver()).load(SAMPLING_SOURCES)
    assert not caplog.text, "nothing was baked"
    damaged, _ = Compiler(90).bake(SAMPLING_SOURCES[:2], tmp_path / "baked")
    damaged.cubin.write_bytes(b"")
    Kernels(EmulatedDriver()).load(SAMPLING_SOURCES)
    assert f"lacks {len(SAMPLING_SOURCES) - 1} kernels for sm_90" in caplog.text
    assert damaged.cubin.read_bytes() == b""


def test_a_folder_that_takes_no_entry_is_an_error(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    (tmp_path / "file").touch()
    with pytest.raises(compiler.DeviceError, match="full or read-only"):
        Compiler(90).bake([Source("empty.cu", text="__global__ void f() {}")], tmp_path / "file/kernels")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "Give MODEL and --arch"),
        (["--arch=sm_61"], "'sm_61' is not one of"),
        (["--arch=sm_90", "--device=cpu"], "the CPU runs none"),
        (["--arch=sm_90", "--arch=sm_75", "--dtype=bfloat16"], "which sm_75 does not have"),
        (["--arch=sm_90", "--output=config.json/kernels"], "Choose another --output"),
    ],
)
def test_refusals_come_before_any_build(tmp_path, monkeypatch, flags, message):
    monkeypatch.chdir(write_checkpoint(tmp_path))
    monkeypatch.setattr(Compiler, "compile", lambda *_: pytest.fail("it compiled"))
    result = compile_(".", *flags)
    assert result.exit_code and message in result.output


def test_the_kernels_for_adapters_are_baked_only_with_some(tmp_path, monkeypatch):
    baked, model = [], write_checkpoint(tmp_path / "model")
    monkeypatch.setattr(Compiler, "__init__", lambda compiler, arch: setattr(compiler, "arch", arch))
    monkeypatch.setattr(
        Compiler, "bake", lambda _, sources, folder: baked.append({it.file for it in sources})
    )
    for flags in ([], [f"--adapters=a={write_adapter(tmp_path / 'a', model)}"]):
        assert compile_(model, "--arch=sm_90", *flags).exit_code == 0
    assert baked[0] ^ baked[1] == baked[1] - baked[0] == {"lora/lora_shrink.cu", "lora/lora_expand.cu"}
