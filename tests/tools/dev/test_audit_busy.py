"""The audit's measure of attention's balance, against cases worked by hand, and the sweeps that it checks."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from nybble.gpu.batch import ShapeWork
from nybble.gpu.spans import Span
from nybble.tools.dev.audit import audit
from nybble.tools.dev.audit_busy import Balance, Load, busy_rows

H100 = Balance(ShapeWork(4, 33, prefill_wave=33), kv_heads=8, sms=132, decode_blocks=2, prefill_blocks=2)
UNSPLIT = replace(H100, work=ShapeWork(4, 1))


def test_blocks_go_round_the_sms_and_then_to_the_first_free_place():
    assert UNSPLIT.of_turn(32768 - 64, 64) == (16 * 512 / 132, 512, 16 / 132)  # 16 blocks
    assert UNSPLIT.of_decodes([1023] * 34) == (272 * 16 / 132, 48, 1)  # 272 blocks for 264 places
    two_places = replace(UNSPLIT, kv_heads=1, sms=2, decode_blocks=1)
    assert two_places.of_decodes([64 * 5 - 1, 64 * 2 - 1, 64 * 2 - 1, 0]) == (5, 5, 1)


def test_splits_fill_the_card_and_the_audit_misses_them_when_they_are_gone():
    assert H100.of_turn(32768 - 64, 64)[1] == 63 and H100.of_decodes([1023] * 34)[1] == 33
    (row,) = busy_rows(UNSPLIT, "turns", [32768])
    assert row.misses() and row.uneven == row.steps and row.busy == pytest.approx(8 / 132)
    assert row.working == 8 / 132 and len(row.misses()) == 2


def test_the_sweep_of_turns_meets_every_plan_that_any_turn_has(monkeypatch):
    def plan(prefix, tokens):
        return tuple(
            item[5:7] for item in UNSPLIT.work.prefill_items([(0, Span(0, prefix, prefix + tokens, 0))])
        )

    swept = set()
    monkeypatch.setattr(Balance, "of_turn", lambda _, *turn: swept.add(plan(*turn)) or Load(1, 1, 1))
    list(busy_rows(H100, "turns", [4096]))
    assert swept >= {plan(prefix, tokens) for prefix in range(5000, 5064) for tokens in range(2, 257)}


def test_a_miss_that_whole_pages_force_is_shown_with_its_worst_step():
    (row,) = busy_rows(H100, "turns", [8192])
    assert row.busy == pytest.approx(133 * 8 / 132 / 9) and row.busy < 0.9  # 133 pages, 9 on the busiest SM
    assert row.working == 1 and row.cells()["targets"] == "MISSED: too few pages"


@pytest.mark.exhaustive
def test_every_step_is_at_90_percent_or_as_even_as_whole_pages_allow():
    result = CliRunner().invoke(audit, ["--only", "busy", "--json"])
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)
    assert len(rows) == 16 and all(row["busy"] >= 0.9 for row in rows if row["context"] >= 16384)
    assert min(row["working"] for row in rows) == 128 / 132
