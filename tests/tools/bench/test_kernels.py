"""What `bench kernels` counts, against figures worked from the shapes, and how it times."""

import json

import pytest
from click.testing import CliRunner

from nybble.gpu.cuda.backend import CudaBackend
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.tools.bench import ceilings, timing
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import CONFIG, write_checkpoint


def bench(*arguments):
    return CliRunner().invoke(nybble, ["bench", "kernels", "--no-peers", *map(str, arguments)])


@pytest.fixture
def config(tmp_path):
    awq = {"quant_method": "awq", "group_size": 128}
    (tmp_path / "config.json").write_text(json.dumps({**CONFIG, "quantization_config": awq}))
    return tmp_path / "config.json"


def test_the_rows_count_the_bytes_and_flops_of_the_shapes(config):
    flags = "--random-weights --device emulator --tokens 9,1 --context 70 --json"
    result = bench(config, *flags.split())
    report = json.loads(result.stdout)
    assert report["device"] == "Emulated sm_90" and "nothing about a GPU" in report["warning"]
    rows = {(row["kernel"], row["tokens"]): row for row in report["rows"]}
    names = [
        "qkv",
        "o",
        "gate_up",
        "down",
        "head",
        "add_norm",
        "attention decode",
        "sample greedy",
        "sample top-p",
        "layer",
    ]
    names += ["attention decode int8", "attention decode int4"]
    prefills = {(f"attention prefill{format}", 9) for format in ("", " int8", " int4")}
    assert set(rows) == {(name, tokens) for name in names for tokens in (1, 9)} | prefills

    weights = {"qkv": 256 * 128, "o": 128 * 128, "gate_up": 512 * 128, "down": 128 * 256, "head": 320 * 128}
    for name, count in weights.items():
        assert rows[name, 9]["flops"] == 2 * 9 * count
        assert rows[name, 1]["bytes"] == pytest.approx(count * (2 if name == "head" else 0.52), rel=0.1)
    assert rows["attention decode", 9]["bytes"] == 9 * 2 * (70 * 2 * 64 + 256 + 128)
    assert rows["attention decode int4", 9]["bytes"] == 9 * 2 * (70 * (32 + 4) + 256 + 128)
    assert rows["attention prefill", 9]["flops"] == 4 * 128 * (62 + 70) * 9 // 2
    assert rows["layer", 9]["flops"] == 2 * 9 * 128 * (256 + 128 + 3 * 256)
    read, copy, tflops = report["ceilings"].values()
    for row in rows.values():
        floor = max(row["bytes"] / max(read, copy) / 1e3, row["flops"] / tflops / 1e6)
        assert row["floor_microseconds"] == pytest.approx(floor)


def test_a_hybrid_has_rows_for_both_kinds_of_layer(tmp_path):
    flags = "--device emulator --tokens 2,40 --context 8 --json --only"
    model = write_checkpoint(tmp_path, model_type="qwen3_5_moe")

    def rows(*flags):
        return {
            (row["kernel"], row["tokens"]): row for row in json.loads(bench(model, *flags).stdout)["rows"]
        }

    found = rows(*flags.split(), "delta net")
    assert set(found) == {
        (f"delta net {phase}", tokens) for phase in ("decode", "prefill") for tokens in (2, 40)
    }
    state, token = 4 * (4 * 128 * 128 + 2 * 9 * 128), 2 * 128 * (12 + 4) + 4 * 8
    assert found["delta net decode", 40]["bytes"] == 40 * (2 * state + token)
    assert found["delta net prefill", 40]["bytes"] == 2 * state + 40 * token

    found = rows("--device", "cpu", "--tokens", 2, "--json")
    layer = ("qkvz", "ab", "delta_out", "shared_gate_up", "shared_down", "gate_up", "down")
    assert {"qkv", "o", "attention decode int4"} < {name for name, _ in found}
    assert found["layer", 2]["flops"] == sum(found[name, 2]["flops"] for name in layer)


def test_a_layer_of_latent_attention_counts_its_matmuls_by_head(tmp_path):
    model = write_checkpoint(tmp_path, model_type="deepseek_v3", num_hidden_layers=1)
    rows = json.loads(bench(model, "--device", "cpu", "--tokens", 2, "--json", "--only", "layer").stdout)[
        "rows"
    ]
    flops = {row["kernel"]: row["flops"] for row in rows}
    assert flops["kv_b"] == 2 * 2 * 256 * 512 and 2 * flops["layer"] == sum(flops.values())


def test_other_formats_get_rows_beside_the_models_own(config):
    flags = "--random-weights --device emulator --tokens 1 --only layer --formats fp8 --json"
    rows = {row["kernel"]: row["bytes"] for row in json.loads(bench(config, *flags.split()).stdout)["rows"]}
    assert len(rows) == 2 * 5
    for name, bits in {"layer": 4.16, "layer fp8": 8.125}.items():
        assert rows[name] == pytest.approx(128 * (256 + 128 + 3 * 256) * bits / 8, rel=0.12)
    assert "a list of some of fp8,nvfp4" in bench(config, "--formats", "fp6").output


def test_the_table_names_its_device(tmp_path):
    result = bench(write_checkpoint(tmp_path, dtype="bfloat16"), "--device", "cpu", "--tokens", 1)
    assert result.stdout.startswith("cpu (") and "nothing about a GPU" not in result.stdout
    assert "GB/s" in result.stdout and "attention decode" in result.stdout


def test_only_picks_rows_by_name(tmp_path):
    flags = (write_checkpoint(tmp_path), "--device", "cpu", "--tokens", 1, "--json", "--only")
    for only, names in {
        "int4": ["attention decode int4"],
        "layer": ["qkv", "o", "gate_up", "down", "layer"],
    }.items():
        assert [row["kernel"] for row in json.loads(bench(*flags, only).stdout)["rows"]] == names
    assert "no kernel has 'gemm' in its name" in bench(*flags, "gemm").stderr


def test_on_a_card_copies_take_turns_in_a_graph_and_the_warm_up_is_not_timed(monkeypatch):
    monkeypatch.undo()  # the real sizes

    class Card:
        """A launch takes 3 microseconds, and the first replay a second more."""

        now, replays = 0.0, 0

        def capture(self, enqueue):
            launched.clear()
            enqueue()
            return self

        def replay(self):
            self.now += 3e-6 * len(launched) + (self.replays == 0)
            self.replays += 1

        def record(self):
            return Event(self.now)

    class Event(float):
        def wait(self):
            pass

        def seconds_since(self, earlier):
            return self - earlier

    launched = []
    copies = timing.cold_copies(CudaBackend(Card()), 61_000_000)
    assert (copies - 1) * 61_000_000 > 4 * 50_000_000
    seconds = timing.seconds_each(
        CudaBackend(Card()), [lambda n=n: launched.append(n) for n in range(copies)]
    )
    assert seconds == pytest.approx(3e-6)
    assert launched[: 2 * copies] == 2 * list(range(copies))
    assert len(launched) % copies == 0  # or a replay would begin with a copy that the last had just read


def test_the_ceilings_kernels_do_the_work_that_they_are_credited_with(monkeypatch):
    driver, totals = EmulatedDriver(), []

    def one_second(backend, launches):
        launches[0]()
        driver.record().wait()
        totals.append(driver.counters.total())
        return 1

    monkeypatch.setattr(ceilings, "seconds_each", one_second)
    best = ceilings.measure_ceilings(EmulatorBackend(driver))
    read, copied, _ = totals
    assert best.read_gb_per_s * 1e9 == pytest.approx(read.bytes_read) and not read.bytes_written
    assert best.copy_gb_per_s * 1e9 == pytest.approx(
        copied.bytes_read - read.bytes_read + copied.bytes_written
    )
    lines = driver.counters.by_line("multiply_registers")
    products = sum(counts.instructions for line, counts in lines.items() if "m16n8k16" in line)
    assert best.tflops * 1e12 == pytest.approx(products * 2 * 16 * 8 * 16)


@pytest.mark.parametrize("tokens", ["0", "1,,2", "8-16", "99999", ""])
def test_a_bad_list_is_refused(config, tokens):
    result = bench(config, "--random-weights", "--tokens", tokens)
    assert result.exit_code == 2 and "such as 1,16,64" in result.output


def test_a_config_alone_needs_random_weights(config):
    result = bench(config, "--device", "cpu")
    assert result.exit_code == 1 and "safetensors" in result.output
