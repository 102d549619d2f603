import json
from dataclasses import replace

import msgspec
import pytest
from click.testing import CliRunner

from nybble.gpu.cuda.compiler import Compiler, Source
from nybble.gpu.cuda.records import MatrixShape
from nybble.tools.bench.formats import SCALED
from nybble.tools.dev import audit_rows, audit_wide
from nybble.tools.dev.audit import audit
from support.matmuls import G128

SHAPE = MatrixShape(256, 1024, G128)


def test_the_audit_passes_at_real_shapes():
    result = CliRunner().invoke(audit, ["--tokens", "1,16", "--only", "qkv", "--json"])
    assert result.exit_code == 0, result.output
    for row in json.loads(result.stdout):
        assert (row["reads"], row["width"], row["conflicts"]) == (1, 16, 0)
        assert row["busy"] == pytest.approx(0.97, abs=0.01) and 16 < row["slots"] < row["budget"] == 41


def test_the_audit_finds_conflicts_and_a_second_reading(monkeypatch):
    compile, header = Compiler.compile, Source("gemm/gemv.cuh").read().replace("#pragma once", "")
    for right, wrong in (
        ("tile + record * X_ROW_BYTES", "tile + lane_id() % 8 * 128"),
        ("if (i + stages < count) fetch(", "if (i + stages >= count) next -= Record::BYTES; fetch("),
    ):
        assert right in header
        header = header.replace(right, wrong)

    def faulty(self, source):
        text = source.read().replace('#include "gemm/gemv.cuh"', header)
        return compile(self, replace(source, text=text))

    monkeypatch.setattr(Compiler, "compile", faulty)
    monkeypatch.setitem(audit_rows.MATMULS, "qkv", (SHAPE, *audit_rows.MATMULS["qkv"][1:]))
    result = CliRunner().invoke(audit, ["--tokens", "1", "--only", "qkv"])
    assert result.exit_code == 1
    for target in ("reading once", "no bank conflicts", "90% of the SMs"):
        assert target in result.output


def test_a_scaled_format_has_rows_up_to_16_tokens(monkeypatch):
    monkeypatch.setitem(audit_rows.MATMULS, "down", (SHAPE, *audit_rows.MATMULS["down"][1:]))
    rows = list(audit_rows.audit_rows([1, 16, 32], "fp8 256x1024"))
    assert [(row.tokens, row.reads, row.width, row.conflicts) for row in rows] == [
        (1, 1, 16, 0),
        (16, 1, 16, 0),
    ]
    assert all(row.slots < row.budget == pytest.approx(80, abs=1) for row in rows)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", [*SCALED, "delta net", "latent", "heads of 512", "lora"])
def test_the_other_formats_and_the_delta_net_pass_at_real_shapes(name):
    result = CliRunner().invoke(audit, ["--tokens", "1,16", "--only", name])
    assert result.exit_code == 0, result.output


def test_the_latent_is_read_once(monkeypatch):
    monkeypatch.setattr(audit_wide, "RECORDS", 8)
    (row,) = audit_rows.audit_rows([1], "latent decode")
    assert (row.reads, row.in_flight, row.misses()) == (1, 2 * 16 * 1152, ["90% of the SMs busy"])


def test_the_delta_net_reads_and_writes_each_state_once_and_a_second_writing_is_found(monkeypatch):
    result = CliRunner().invoke(audit, ["--tokens", "1", "--only", "delta net decode"])
    assert result.exit_code == 0 and "MISSED: too few heads" in result.stdout.splitlines()[-1]

    compile, right = (
        Compiler.compile,
        "if (done == item.snapshot_tokens) matrix.store(span.state(item.snapshot));",
    )
    wrong = "matrix.store(span.state(item.slot + (item.row < 0)));"
    monkeypatch.setattr(
        Compiler, "compile", lambda self, it: compile(self, replace(it, text=it.read().replace(right, wrong)))
    )
    (row,) = audit_rows.audit_rows([1], "delta net decode")
    assert (row.reads, row.writes, row.misses()) == (1, 2, ["writing once"])


@pytest.mark.parametrize(
    "change", [{"width": 8}, {"busy": 0.89}, {"spill_bytes": 4}, {"in_flight": 32767}, {"slots": 42}]
)
def test_each_other_target_can_be_missed(change):
    row = audit_rows.AuditRow("qkv", 1, "", 16, 0, 56, 0, 1, 1, 32768, 32768, 0.9, 41, 41)
    assert not row.misses() and len(msgspec.structs.replace(row, **change).misses()) == 1
