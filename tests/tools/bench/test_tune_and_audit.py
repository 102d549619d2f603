import json
from dataclasses import replace

import msgspec
import numpy as np
import pytest
from click.testing import CliRunner

from nybble.gpu.cuda import tuned
from nybble.gpu.cuda.compiler import Compiler
from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.cuda.tiling import MatmulProblem
from nybble.tools.bench import tune
from nybble.tools.dev import audit_rows
from nybble.tools.dev.audit import audit
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.devices import open_device
from support.matmuls import G128

SHAPE = MatrixShape(256, 1024, G128)


@pytest.fixture(autouse=True)
def tunings(tmp_path, monkeypatch):
    monkeypatch.setattr(tuned, "cache_folder", lambda _: tmp_path)


def started():
    device = open_device("float16-forward")
    device.tuning.winners = tuned.read(device.driver.card, device.dtype)
    return device


def test_the_fastest_plan_that_is_right_is_kept_for_the_next_start(tmp_path, monkeypatch):
    """Rings of two stages are the fastest here, but wrong; those of three come next."""
    model = write_checkpoint(tmp_path / "model", group_size=128)
    prefer, excess, chosen = tune.KernelDevice.__init__, tune.matmul_error_ratio, []
    monkeypatch.setattr(
        tune.KernelDevice, "__init__", lambda self, *a: chosen.append(self) or prefer(self, *a)
    )

    def current():
        return list(chosen[0].tuning.winners.values())[-1]

    def seconds(backend, launches):
        return 1 if "2 stages" in current() else 2 if "3 stages" in current() else 3

    monkeypatch.setattr(tune, "seconds_each", seconds)
    monkeypatch.setattr(tune, "matmul_error_ratio", lambda *a: 9 if "2 stages" in current() else excess(*a))
    result = CliRunner().invoke(tune.tune, [str(model), "--device", "emulator", "--tokens", "1", "--json"])
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)
    assert len(rows) == 5 and all("3 stages" in row["winner"] for row in rows)
    assert (rows[0]["default_us"], rows[0]["winner_us"]) == (3e6, 2e6)
    qkv = MatrixShape(256, 128, G128)
    assert started().matmuls.plan(1, qkv, True).stages == 3
    assert started().matmuls.plan(2, qkv, True).stages == 4


@pytest.mark.parametrize(
    "damage",
    [b"", b"\xff\xfe{", b"[1]", b"[" * 100_000, b'{"KEY": 7}', b'{"KEY": "GEMM tile of 16, 99999 blocks"}'],
    ids=range(6),
)
def test_a_damaged_cache_is_ignored_and_then_mended(damage):
    device, problem = started(), MatmulProblem.of(16, SHAPE)
    card, half = device.driver.card, np.dtype(np.float16)
    default, *_, other = device.matmuls.candidates(problem)
    tuned.path_of(card, half).write_bytes(damage.replace(b"KEY", str(problem).encode()))
    assert started().matmuls.plan(16, SHAPE) == default
    tuned.add(card, half, {str(problem): str(other)})
    assert started().matmuls.plan(11, SHAPE) == other
    assert not tuned.read(replace(card, sms=5), half)


def test_the_audit_passes_at_real_shapes():
    result = CliRunner().invoke(audit, ["--tokens", "1,16", "--only", "qkv", "--json"])
    assert result.exit_code == 0, result.output
    for row in json.loads(result.stdout):
        assert (row["reads"], row["width"], row["conflicts"]) == (1, 16, 0)
        assert row["busy"] == pytest.approx(0.97, abs=0.01) and 16 < row["slots"] < row["budget"] == 41


def test_the_audit_finds_conflicts_and_a_second_reading(monkeypatch):
    compile, fetch = Compiler.compile, "if (i + stages < count) fetch_record(ring + stage, next);"

    def faulty(self, source):
        text = source.read().replace("tile + record * X_ROW_BYTES", "tile + lane_id() % 8 * 128")
        text = text.replace(
            fetch, "if (i + stages >= count) next = weights; fetch_record(ring + stage, next);"
        )
        return compile(self, replace(source, text=text))

    monkeypatch.setattr(Compiler, "compile", faulty)
    monkeypatch.setitem(audit_rows.MATMULS, "qkv", (SHAPE, *audit_rows.MATMULS["qkv"][1:]))
    result = CliRunner().invoke(audit, ["--tokens", "1", "--only", "qkv"])
    assert result.exit_code == 1
    for target in ("reading once", "no bank conflicts", "90% of the SMs"):
        assert target in result.output


@pytest.mark.parametrize("change", [{"width": 8}, {"spill_bytes": 4}, {"in_flight": 32767}, {"slots": 42}])
def test_each_other_target_can_be_missed(change):
    row = audit_rows.AuditRow("qkv", 1, "", 16, 0, 56, 0, 1, 1, 32768, 32768, 0.9, 41, 41)
    assert not row.misses() and len(msgspec.structs.replace(row, **change).misses()) == 1
