"""`nybble bench lora`."""

import json

from click.testing import CliRunner

from nybble.models.adapters.pool import AdapterPool
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint


def test_it_times_steps_with_every_adapter_and_with_none(tmp_path, monkeypatch):
    steps, begin_step = [], AdapterPool.begin_step
    monkeypatch.setattr(
        AdapterPool, "begin_step", lambda pool, runs: steps.append(runs) or begin_step(pool, runs)
    )
    flags = "--random-weights --device cpu --batch 4 --adapters 2 --context 8 --steps 3 --rounds 2 --json"
    result = CliRunner().invoke(nybble, ["bench", "lora", str(write_checkpoint(tmp_path)), *flags.split()])
    assert result.exit_code == 0, result.output
    speed = json.loads(result.stdout)
    assert len(speed["base"]) == len(speed["adapted"]) == 2 and speed["share"] > 0
    decodes = [sorted(slot for slot, rows in runs if rows == 1) for runs in steps]
    assert decodes.count([0, 0, 1, 1]) == decodes.count([-1] * 4) >= 6
