"""V100s and Turing cards, on the emulator."""

import logging

import numpy as np
import pytest

from nybble import NybbleError
from nybble.gpu.cuda import nvrtc
from nybble.gpu.cuda.attention import attention_build
from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.cuda.variants import Gemv
from nybble.gpu.driver import Card
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.formats import FORMATS
from support.matmuls import G128
from support.scoring import worst_error

MODELS = {
    "awq": ({"group_size": 128, "head_dim": 128}, "auto", 0.03),
    "bfloat16": ({"dtype": "bfloat16"}, "auto", 0.03),
    "w8a8": ({"quantization_config": FORMATS["w8a8"]}, "auto", 0.6),  # roundings to 8 bits fall otherwise
    "int8-kv": ({"group_size": 128, "head_dim": 128, "max_position_embeddings": 96}, "int8", 0.15),
}


def start(folder, backend=None, **more):
    options = {"device": "emulator", "max_batch_size": 2, "step_tokens": 48, **more}
    return start_runner(EngineOptions(folder=str(folder), **options), backend)


@pytest.mark.parametrize("arch", [70, 75])
@pytest.mark.parametrize("model", MODELS)
def test_each_format_matches_the_oracle(tmp_path, caplog, arch, model):
    caplog.set_level(logging.INFO)
    sizes, kv_cache, allowed = MODELS[model]
    folder = write_checkpoint(tmp_path, num_hidden_layers=1, **sizes)
    runner, ready = start(folder, arch=arch, kv_cache=kv_cache)
    assert worst_error(runner, folder, prompt_lengths=(70, 2)) < allowed
    assert f"sm_{arch}" in ready.summary
    assert "bfloat16" not in ready.summary
    assert ("runs in float16" in caplog.text) == (model == "bfloat16")
    assert "WARNING" not in caplog.text


def test_turing_multiplies_on_tensor_cores_and_a_v100_does_one_token_without_shuffles(tmp_path):
    assert "m16n8k8" in Compiler(75).compile(Gemv(G128).source(np.dtype(np.float16))).ptx
    driver, folder = EmulatedDriver(arch=70), write_checkpoint(tmp_path, num_hidden_layers=1, group_size=128)
    runner, _ = start(folder, EmulatorBackend(driver))
    driver.counters.reset()
    worst_error(runner, folder, prompt_lengths=(1,))
    assert "gemm" not in driver.counters.by_kernel()
    assert not [line for line in driver.counters.by_line("gemv") if "mma" in line]


@pytest.mark.parametrize("arch", [70, 75])
def test_heads_of_256_are_refused_before_any_weight_is_loaded(tmp_path, monkeypatch, arch):
    monkeypatch.delattr(KernelDevice, "load_matrix")
    with pytest.raises(NybbleError, match=r"heads of 256, .* use another card, or --device cpu"):
        start(write_checkpoint(tmp_path, model_type="qwen3_5", head_dim=256), arch=arch)


def test_what_an_older_card_cannot_do_is_refused_with_advice(tmp_path, monkeypatch):
    folder = write_checkpoint(tmp_path)
    with pytest.raises(NybbleError, match=r"--dtype is bfloat16, which .*sm_75 does not have"):
        start(folder, arch=75, dtype="bfloat16")
    with pytest.raises(NybbleError, match="--device emulator"):
        start(folder, arch=75, device="cpu")
    with pytest.raises(NybbleError, match=r"heads of 256, .* 64 KiB"):
        attention_build(np.dtype(np.float16), 256, 16, 64 << 10)
    with pytest.raises(NybbleError, match=r"--arch is sm_70, and T4, .* leave --arch out"):
        Card("T4", 75, 40, 64 << 10, "").standing_in_for(70)
    monkeypatch.setattr(nvrtc, "architectures", lambda: [75, 90])
    with pytest.raises(NybbleError, match="a V100 needs CUDA 12"):
        Compiler(70)
    assert Compiler(70, real_arch=90).arch == 70
