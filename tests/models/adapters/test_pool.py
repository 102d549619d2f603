"""Adapters over each family and format, several in a step, against the float64 oracle."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.counting import CountingCpuDevice
from nybble.gpu.cpu.device import CpuDevice
from nybble.gpu.cpu.native.device import NativeDevice
from nybble.gpu.lora import BASE
from nybble.models.adapters.adapter import open_adapter
from nybble.models.adapters.pool import AdapterPool, lora_capacity
from nybble.models.blocks import block
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.decoder import LoadedModel, capacity_of
from nybble.models.sharding import whole
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS, SCALED_FORMATS
from support import adapters
from support.adapted import TOKENS, Served
from support.adapters import write_adapter
from support.devices import NATIVE, library_for
from support.draining import drain
from support.ranks import BACKENDS, on_ranks

HEADS = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
FAMILIES = {
    "qwen2": {},
    "internlm2": {},
    "chatglm": {},
    "glm4": {},
    "phi3": {"partial_rotary_factor": 0.75},
    "gemma4": GEMMA4_WHOLE,
    "gpt_oss": {"intermediate_size": 96},
    "qwen3_5_moe": {},
    "deepseek_v3": {"moe_intermediate_size": 32},
}


def native(capacity):
    return NativeDevice(library_for(NATIVE[0]), 2, capacity, np.float32)


def check(base, tmp_path, make_device=CpuDevice, bound=2e-4):
    """One step fuses its norms, and the other does not. The last adapter replaces a larger one."""
    every = write_adapter(tmp_path / "every", base, r=20, use_rslora=True)
    some = write_adapter(tmp_path / "some", base, seed=1, r=3, only=r"\.1\..*(v|down|2|h)(_proj|_value)?$")
    served = Served(base, [every, some], make_device)
    served.pool.load(1, 0), served.pool.load(0, 1)
    plain, adapted = (adapters.logprobs(base, it, TOKENS[0]) for it in (None, every))
    assert np.abs(adapted - plain).max() > 1.5
    wanted = [adapted, adapters.logprobs(base, None, TOKENS[1]), adapters.logprobs(base, some, TOKENS[2])]
    np.testing.assert_allclose(served.logprobs([1, BASE, 0]), wanted, atol=bound, rtol=0)
    served.pool.load(0, 0), served.pool.load(1, 1)
    np.testing.assert_allclose(served.logprobs([0])[0], adapted, atol=bound, rtol=0)
    np.testing.assert_allclose(served.logprobs([BASE, BASE, 1])[::2], [plain, wanted[2]], atol=bound, rtol=0)


@pytest.mark.parametrize("family", FAMILIES)
def test_every_projection_of_a_family(tmp_path, family):
    check(
        write_checkpoint(tmp_path / "base", model_type=family, **HEADS | FAMILIES[family]), tmp_path, native
    )


@pytest.mark.parametrize("format", ["awq", "gptq-act-order", "fp8", "nvfp4", "w8a8"])
def test_over_a_quantized_base(tmp_path, format):
    """In W8A8 a tiny difference can change an activation's code."""
    base = write_checkpoint(tmp_path / "base", quantization_config={**FORMATS, **SCALED_FORMATS}[format])
    check(base, tmp_path, bound=0.3 if format == "w8a8" else 2e-4)


def test_parts_that_run_apart_each_take_their_own_update(tmp_path, monkeypatch):
    monkeypatch.setattr(block, "run_apart", lambda parts: len(parts) > 1)
    check(write_checkpoint(tmp_path / "base", model_type="phi3"), tmp_path, native)


def test_on_the_cpus_kernels_a_row_has_the_same_bits_in_any_step(tmp_path):
    base = write_checkpoint(tmp_path / "base", group_size=64)
    served = Served(base, [write_adapter(tmp_path / "adapter", base)], native)
    served.pool.load(0, 0)
    for slot in (0, BASE):
        np.testing.assert_array_equal(served.logprobs([slot])[0], served.logprobs([slot, 0, BASE])[0])


def test_weights_far_outside_float16s_range_keep_their_precision(tmp_path):
    base = write_checkpoint(tmp_path / "base")
    folder = write_adapter(tmp_path / "adapter", base)
    tensors = adapters.load_file(folder / adapters.WEIGHTS)
    far = {name: values * np.float32(1e9 if "lora_A" in name else 1e-9) for name, values in tensors.items()}
    adapters.save_file(far, folder / adapters.WEIGHTS)
    served = Served(base, [folder], lambda capacity: NativeDevice(library_for(NATIVE[0]), 1, capacity, "f2"))
    served.pool.load(0, 0)
    np.testing.assert_allclose(served.logprobs([0])[0], adapters.logprobs(base, folder, TOKENS[0]), atol=0.02)


def test_only_what_is_adapted_takes_memory_and_the_plan_can_count_it(tmp_path):
    base = write_checkpoint(tmp_path / "base", hidden_size=128, intermediate_size=256)
    config = read_config(base)
    opened = [open_adapter(write_adapter(tmp_path / "a", base, r=17, only=r"\.0\..*down"), config)]
    device = CountingCpuDevice(replace(capacity_of(config, 8, 1, 1), lora=lora_capacity(opened, 5)))
    loaded = LoadedModel(device, open_weights(base, config).metadata(), whole(config))
    before, pool = device.used_bytes, AdapterPool(device, loaded, opened)
    assert pool.host_bytes == 32 * (128 + 256) * 4 == pool.slot_bytes - 8
    assert 0 < device.used_bytes - before - 5 * pool.slot_bytes < 5000


@pytest.mark.parametrize(
    ("model", "backend", "tp", "bound"),
    [
        ({"model_type": "internlm2", "quantization_config": FORMATS["gptq-act-order"]}, "numpy", 3, 2e-4),
        *(
            pytest.param({"model_type": family, **FAMILIES[family]}, *run, marks=pytest.mark.exhaustive)
            for family in ("gemma4", "qwen3_5_moe", "deepseek_v3", "gpt_oss")
            for run in [("numpy", 2, 2e-4), ("emulator", 1, 0.25)]
        ),
    ],
)
def test_in_the_engine_and_split_over_ranks(tmp_path, model, backend, tp, bound):
    base, ids = write_checkpoint(tmp_path / "base", **HEADS | model), TOKENS.ravel().tolist()
    folder = write_adapter(tmp_path / "adapter", base)
    with on_ranks(base, tp, adapters={"a": str(folder)}, **BACKENDS[backend]) as (runner, _):
        outputs = drain(StepLoop(runner), Generate(0, ids, 0, score_prompt=True, adapter=0))[0]
    got = [token.logprob for output in outputs for token in output.prompt_tokens]
    wanted = adapters.logprobs(base, folder, ids)[range(len(ids) - 1), ids[1:]]
    np.testing.assert_allclose(got, wanted, atol=bound, rtol=0)
