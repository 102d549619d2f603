"""What `bench kernels` counts, against figures worked from the shapes, and how it times."""

import json

import pytest
from click.testing import CliRunner

from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.models.synthetic import CONFIG, write_checkpoint
from nybble.tools.bench import timing
from nybble.tools.cli import nybble


def bench(*arguments):
    return CliRunner().invoke(nybble, ["bench", "kernels", *map(str, arguments)])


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
    for row in rows.values():
        assert row["gb_per_s"] == pytest.approx(row["bytes"] / row["microseconds"] / 1e3)
        assert row["tflops"] == pytest.approx(row["flops"] / row["microseconds"] / 1e6)
        assert row["bandwidth_share"] == pytest.approx(row["gb_per_s"] / report["bandwidth_gb_per_s"])


@pytest.mark.parametrize("device", ["cpu", "emulator"])
def test_the_table_names_its_device(tmp_path, monkeypatch, device):
    monkeypatch.setattr(timing, "COLD_BYTES", 1 << 18)
    result = bench(write_checkpoint(tmp_path, dtype="bfloat16"), "--device", device, "--tokens", 1)
    assert result.stdout.startswith("cpu, float32" if device == "cpu" else "Emulated sm_90, bfloat16")
    assert ("nothing about a GPU" in result.stdout) == (device == "emulator")
    assert "GB/s" in result.stdout and "attention decode" in result.stdout


def test_only_picks_rows_by_name(tmp_path, monkeypatch):
    monkeypatch.setattr(timing, "COLD_BYTES", 1 << 18)
    flags = (write_checkpoint(tmp_path), "--device", "cpu", "--tokens", 1, "--json", "--only")
    assert [row["kernel"] for row in json.loads(bench(*flags, "int4").stdout)["rows"]] == [
        "attention decode int4"
    ]
    assert "no kernel has 'gemm' in its name" in bench(*flags, "gemm").stderr


def test_on_a_card_copies_take_turns_in_a_graph_and_the_warm_up_is_not_timed():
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
    copies = timing.cold_copies(Card(), 61_000_000)
    assert (copies - 1) * 61_000_000 > 4 * 50_000_000
    seconds = timing.seconds_each(Card(), [lambda n=n: launched.append(n) for n in range(copies)])
    assert seconds == pytest.approx(3e-6)
    assert launched[: 2 * copies] == 2 * list(range(copies))
    assert len(launched) % copies == 0  # or a replay would begin with a copy that the last had just read


def test_the_bandwidth_kernel_reads_the_bytes_that_it_is_credited_with(monkeypatch):
    driver = EmulatedDriver()

    def one_second(driver, launches):
        launches[0]()
        driver.record().wait()
        return 1

    monkeypatch.setattr(timing, "seconds_each", one_second)
    assert timing.measure_bandwidth(driver) == driver.counters.total().bytes_read


@pytest.mark.parametrize("tokens", ["0", "1,,2", "8-16", "99999", ""])
def test_a_bad_list_is_refused(config, tokens):
    result = bench(config, "--random-weights", "--tokens", tokens)
    assert result.exit_code == 2 and "such as 1,16,64" in result.output


def test_a_config_alone_needs_random_weights(config):
    result = bench(config, "--device", "cpu")
    assert result.exit_code == 1 and "safetensors" in result.output
