"""The audit's measure of attention's balance, against cases worked by hand, and the sweeps that it checks."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from nybble.gpu.batch import AttentionWork
from nybble.tools.dev.audit import audit
from nybble.tools.dev.audit_busy import Balance, busy_rows

H100 = Balance(AttentionWork(4, 33, prefill_wave=33), kv_heads=8, sms=132, decode_blocks=2, prefill_blocks=2)
UNSPLIT = replace(H100, work=AttentionWork(4, 1))


def test_blocks_go_round_the_sms_and_then_to_the_first_free_place():
    assert UNSPLIT.of_turn(32768 - 64, 64) == (16 * 512 / 132, 512)  # 16 blocks
    assert UNSPLIT.of_decodes([1023] * 34) == (272 * 16 / 132, 48)  # 272 blocks for 264 places
    two_places = replace(UNSPLIT, kv_heads=1, sms=2, decode_blocks=1)
    assert two_places.of_decodes([64 * 5 - 1, 64 * 2 - 1, 64 * 2 - 1, 0]) == (5, 5)


def test_splits_fill_the_card_and_the_audit_misses_them_when_they_are_gone():
    assert H100.of_turn(32768 - 64, 64)[1] == 63 and H100.of_decodes([1023] * 34)[1] == 33
    (row,) = busy_rows(UNSPLIT, "turns", [32768])
    assert row.misses() and row.uneven == row.steps and row.busy == pytest.approx(8 / 132)


@pytest.mark.exhaustive
def test_every_step_is_at_90_percent_or_as_even_as_whole_pages_allow():
    result = CliRunner().invoke(audit, ["--only", "busy", "--json"])
    assert result.exit_code == 0, result.output
    rows = json.loads(result.stdout)
    assert len(rows) == 16 and all(row["busy"] >= 0.9 for row in rows if row["context"] >= 16384)
