import json
from dataclasses import replace

import msgspec
import pytest
from click.testing import CliRunner

from nybble.gpu.cuda.compiler import Compiler, Source
from nybble.gpu.cuda.records import MatrixShape
from nybble.tools.dev import audit_rows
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


@pytest.mark.parametrize("change", [{"width": 8}, {"spill_bytes": 4}, {"in_flight": 32767}, {"slots": 42}])
def test_each_other_target_can_be_missed(change):
    row = audit_rows.AuditRow("qkv", 1, "", 16, 0, 56, 0, 1, 1, 32768, 32768, 0.9, 41, 41)
    assert not row.misses() and len(msgspec.structs.replace(row, **change).misses()) == 1
