"""The plan against what a device is really asked for, and `nybble plan`."""

import json
import tracemalloc

import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.gpu.cuda import cublas, records
from nybble.gpu.cuda.kernel import Kernel
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.dense import DENSE
from nybble.gpu.sampling import Sampling
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.decoder import LoadedModel
from nybble.models.sharding import whole
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.engine.startup.start import start_runner
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.blocks import by_role
from support.devices import EMULATED, AsGpu, open_device
from support.key_bias import add_key_bias
from support.matmuls import G128
from support.scoring import worst_error

# The published sizes of Qwen2-72B, whose MLP has 231 groups.
QWEN2_72B = {
    "model_type": "qwen2",
    "hidden_size": 8192,
    "intermediate_size": 29568,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
    "num_key_value_heads": 8,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "quantization_config": {"quant_method": "awq", "bits": 4, "group_size": 128},
}
TWO_4090S = ["--tp", "2", "--gpu-memory-gib", "23.65"]


def plan(folder, *flags):
    result = CliRunner().invoke(nybble, ["plan", str(folder), "--json", *flags], catch_exceptions=False)
    return json.loads(result.stdout)


@pytest.fixture
def qwen(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(QWEN2_72B))
    return tmp_path


def test_qwen2_72b_fits_two_24_gb_cards_with_its_whole_context(qwen):
    planned = plan(qwen, *TWO_4090S, "--kv-cache", "int8")
    assert planned["fits"]
    assert planned["kv_tokens"] >= planned["session_len"] == 32768
    weights = 80 * 8192 * (10240 + 8192 + 3 * 29568) * (4 + 20 / 128) / 8 + 2 * 152064 * 8192 * 2
    held = sum(rank["weights_bytes"] + rank["on_host_bytes"] for rank in planned["ranks"])
    assert weights < held < 1.01 * weights
    for rank in planned["ranks"]:
        assert rank["kv_bytes"] == planned["kv_tokens"] * 80 * 4 * 2 * 132
        assert rank["overhead_bytes"] > 1.25 * 2**30
        assert (
            sum(rank[f"{part}_bytes"] for part in ("weights", "workspace", "overhead", "kv")) <= 23.65 * 2**30
        )


def test_each_suggestion_makes_it_fit(qwen):
    flags = [*TWO_4090S, "--session-len", "32768"]
    planned = plan(qwen, *flags)
    assert not planned["fits"]
    offered = [line.split(",")[0].split() for line in planned["remedies"]]
    assert [line[0] for line in offered] == ["--kv-cache", "--session-len", "--tp", "--gpu-memory-gib"]
    assert all(plan(qwen, *flags, *line)["fits"] for line in offered)
    assert not plan(qwen, *flags, "--session-len", str(planned["kv_tokens"] + 64))["fits"]

    shown = CliRunner().invoke(nybble, ["plan", str(qwen), *flags]).stdout
    assert all(text in shown for text in ("fits: no", "rank 1 needs", *planned["remedies"]))


def test_nothing_is_given_up_where_there_is_room(qwen):
    planned = plan(qwen, "--tp", "4", "--gpu-memory-gib", "23.65")
    sizes = [planned[name] for name in ("step_tokens", "max_batch_size", "graph_tokens", "embedding_on_host")]
    assert sizes == [2048, 256, 512, False]


@pytest.mark.parametrize(
    ("flags", "tokens"),
    [
        (["--gpu-memory-gib", "79"], 8192),
        (["--tp", "4", "--gpu-memory-gib", "18"], 2048),  # the buffers would take a tenth of the pool
        ([*TWO_4090S, "--kv-cache", "int8"], 1024),
    ],
)
def test_a_step_with_no_decodes_grows_only_where_memory_allows(qwen, flags, tokens):
    planned = plan(qwen, *flags)
    assert planned["fits"]
    assert (planned["prefill_step_tokens"], planned["step_tokens"]) == (tokens, min(tokens, 2048))


@pytest.mark.parametrize(("flags", "mib"), [([], 256), (["--batch-invariant"], 0)])
def test_cublas_gets_an_allowance_only_where_it_would_run(tmp_path, monkeypatch, flags, mib):
    def overhead(installed):
        monkeypatch.setattr(cublas, "installed", lambda: installed)
        return plan(tmp_path, "--gpu-memory-gib", "8", *flags)["ranks"][0]["overhead_bytes"]

    write_checkpoint(tmp_path)
    assert overhead(installed=True) - overhead(installed=False) == mib << 20


@pytest.mark.parametrize("flag", ["--tp=0", "--gpu-memory-gib=nan", "--gpu-memory-gib=0", "--devices=0;1"])
def test_bad_flags_are_named(qwen, flag):
    result = CliRunner().invoke(nybble, ["plan", str(qwen), flag])
    assert result.exit_code == 2
    assert flag.split("=")[0] in result.stderr


def write_heavy(folder, *, tied):
    """56 MiB of weights, most of it in the tables, so that the emulator has little to multiply."""
    sizes = {"hidden_size": 1792, "intermediate_size": 128, "head_dim": 64, "vocab_size": 8000 << tied}
    return write_checkpoint(folder, group_size=128, tie_word_embeddings=tied, **sizes)


@pytest.mark.parametrize(("share", "kv_cache"), [(0.9, "auto"), (1.6, "int8")])
def test_the_peak_is_the_plan_and_nothing_is_allocated_later(tmp_path, monkeypatch, share, kv_cache):
    """At 1.6, the weights fit only with the embedding on the host."""
    heavy = write_heavy(tmp_path, tied=share < 1)
    flags = ["--device", "emulator", "--kv-cache", kv_cache, "--max-batch-size", "8"]
    (roomy,) = plan(heavy, *flags)["ranks"]
    cap = int(roomy["weights_bytes"] / share)
    planned = plan(heavy, *flags, "--gpu-memory-gib", str(cap / 2**30))
    assert planned["embedding_on_host"] == (share > 1)

    driver = EmulatedDriver(memory_bytes=cap)
    options = EngineOptions(folder=str(heavy), device="emulator", kv_cache=kv_cache, max_batch_size=8)
    runner, ready = start_runner(options, EmulatorBackend(driver))
    (rank,) = planned["ranks"]
    total = rank["weights_bytes"] + rank["workspace_bytes"] + rank["kv_bytes"]
    assert 0.98 * total <= cap - driver.min_free_bytes <= total
    assert (runner.limits.pool_tokens, ready.session_len) == (planned["kv_tokens"], planned["session_len"])

    for name in ("allocate", "allocate_pinned", "allocate_mapped", "load"):
        monkeypatch.setattr(driver, name, None)
    if share > 1:
        assert worst_error(runner, heavy, prompt_lengths=(5,), vocab=8000) < 0.1
        return
    loop, lengths = StepLoop(runner), [ready.session_len - 1, *[9] * 7]
    for id, length in enumerate(lengths):
        loop.add(Generate(id, [id] * length, 1, Sampling(top_k=4)))
    finishes = []
    while loop.busy:
        finishes += [output.finish for output in loop.step()]
    assert finishes == ["length"] * 8


def test_a_server_that_cannot_fit_says_so_before_it_allocates(tmp_path):
    driver, heavy = EmulatedDriver(), write_heavy(tmp_path, tied=True)
    with pytest.raises(NybbleError, match=r"needs .* and has 10\.2 MiB: .* --gpu-memory-gib 0\.0\d"):
        start_runner(
            EngineOptions(folder=str(heavy), device="emulator", gpu_memory_gib=0.01), EmulatorBackend(driver)
        )
    assert driver.min_free_bytes == 16 << 30


def test_loading_holds_about_one_staging_buffer_on_the_host(tmp_path, monkeypatch):
    monkeypatch.setattr(records, "STAGING_BYTES", 300 << 10)
    folder = write_checkpoint(tmp_path, group_size=128, hidden_size=4096, intermediate_size=1024, head_dim=64)
    config = read_config(folder)
    device = open_device(EMULATED[0], attention=(config.attention_blocks[0].shape,))
    weights = open_weights(folder, config)
    device.kernels.load(records.repack_source(device.dtype, format) for format in (DENSE, G128))
    device.driver.copy_to_device = lambda *_: None
    monkeypatch.setattr(Kernel, "launch", lambda *_, **__: None)
    tracemalloc.start()
    LoadedModel(device, weights, whole(config))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < 3 * records.STAGING_BYTES < by_role(weights.layer(0)).gate.codes.nbytes


def test_on_a_gpu_a_pool_of_a_given_size_grows_for_layers_that_need_more_bits(tmp_path):
    folder = add_key_bias(
        write_checkpoint(tmp_path, model_type="qwen2", num_hidden_layers=3), 50, slow_only=False
    )
    sizes = {"kv_tokens": 100_032, "max_batch_size": 1, "step_tokens": 8}
    options = EngineOptions(folder=str(folder), device="emulator", kv_cache="int4", pdl=False, **sizes)
    runner, _ = start_runner(options, AsGpu(arch=86))
    assert max(runner.kv_bits) > 4
    assert runner.limits.pool_tokens == 100_032
