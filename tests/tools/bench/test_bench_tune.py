import json
from contextlib import contextmanager

import pytest
from click.testing import CliRunner

from nybble.gpu.cuda.records import MatrixShape
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.tools.bench import tune
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.matmuls import G128
from support.scripted_card import USUAL_SECONDS, ScriptedCard, hangs, writes_nothing


@pytest.fixture
def card(monkeypatch, tmp_path):
    """Rings of two stages are the fastest here, but wrong; those of three come next."""
    card = ScriptedCard(monkeypatch, tmp_path)
    card.shares, card.faults = {"2 stages": 0.25, "3 stages": 0.5}, {"2 stages": writes_nothing}
    monkeypatch.setattr(tune, "backend_for", lambda _: card.backend())
    return card


@pytest.fixture
def model(tmp_path):
    return str(write_checkpoint(tmp_path / "model", group_size=128))


def rows_of(*words):
    result = CliRunner().invoke(tune.tune, [*words, "--tokens", "1", "--json"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_fastest_plan_that_is_right_is_kept_for_the_next_start(card, model):
    rows = rows_of(model)
    assert len(rows) == 5 and all("3 stages" in row["winner"] for row in rows)
    usual = 1e6 * USUAL_SECONDS
    assert (rows[0]["default_us"], rows[0]["winner_us"]) == pytest.approx((usual, usual / 2))
    backend, card.runs_graphs = card.backend(), True
    backend.tunes_at_start, backend.self_check = False, lambda _: True
    options = EngineOptions(folder=model, max_batch_size=1, step_tokens=2)
    matmuls, qkv = start_runner(options, backend)[0].decoder.device.matmuls, MatrixShape(256, 128, G128)
    assert (matmuls.plan(1, qkv, True).stages, matmuls.plan(8, qkv, True).stages) == (3, 4)


def test_shards_are_tuned_with_their_own_shapes(card, model):
    names = [row["name"] for row in rows_of(model, "--tp=2")]
    assert len(set(names)) == len(names) and any(name.startswith("1 x 128 x 128") for name in names)


def test_a_hang_meets_a_deadline_and_its_candidate_stays_refused(card, model, monkeypatch):
    @contextmanager
    def deadline(backend, seconds):
        card.faults = faults
        yield

    monkeypatch.setattr(EmulatorBackend, "deadline", deadline)
    faults = {"2 stages": hangs}
    assert "has hung" in str(CliRunner().invoke(tune.tune, [model, "--tokens", "1"]).exception)
    faults = {}
    output = CliRunner().invoke(tune.tune, [model, "--tokens", "1"]).stdout
    assert [line.count("2 stages") for line in output.splitlines() if line.startswith("1 x")] == [
        0,
        1,
        1,
        1,
        1,
    ]
    assert output.count("Refused until that file is deleted: GEMV") == 1


def test_the_cpu_is_refused(model):
    result = CliRunner().invoke(tune.tune, [model, "--device=cpu", "--dtype=float32"])
    assert result.exit_code == 1 and "nothing to tune" in str(result.exception)
