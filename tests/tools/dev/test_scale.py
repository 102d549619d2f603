"""Calls and bytes, through the whole path, grow no faster than the job."""

import json
from dataclasses import replace

import pytest
from click.testing import CliRunner

from nybble.server.text.stops import StopStrings
from nybble.tools.dev import scale
from nybble.tools.dev.scale import Scaler, calls, peak_bytes, write_thinker
from nybble.tools.dev.scale_jobs import JOBS, ScaleJob, Work

USUAL = {job.unit: job for job in JOBS}
CHAT = {"messages": [{"role": "user", "content": "X"}]}


def light(unit, usual, bodies, letters):
    """The job at a smaller size, with only so many of its requests and so much of its answer."""

    def work(size):
        whole = USUAL[unit].work(size)
        return Work(whole.bodies[:bodies], whole.answer[:letters])

    return pytest.param(replace(USUAL[unit], usual=usual, work=work), id=unit)


@pytest.fixture(scope="module")
def scaler(tmp_path_factory):
    scaler = Scaler(write_thinker(tmp_path_factory.mktemp("model")))
    scaler.measure(USUAL["streams"], 1, calls)  # whatever is done once is then done
    return scaler


@pytest.mark.parametrize(
    "job",
    [
        light("words in a prompt", 500, 1, 2),
        light("streams", 5, None, 2),
        light("choices of a request, with running usage", 12, 1, 4),
        light("stop strings", 6, 1, 200),
        *(pytest.param(job, id=f"all {job.unit}", marks=pytest.mark.exhaustive) for job in JOBS),
    ],
)
def test_ten_times_the_size(scaler, job):
    """The margin is for a long context's attention, which is cut into more parts until they fill the card."""
    assert scaler.ratio(job, job.usual, calls) < 1.25 * job.needs
    assert scaler.ratio(job, job.usual, peak_bytes) < 10


def test_a_planted_square_is_seen(scaler, monkeypatch):
    feed = StopStrings.feed

    def rereading(self, text):
        self.seen = getattr(self, "seen", "") + text
        for letter in self.seen * 50:
            letter.lower()
        return feed(self, text)

    monkeypatch.setattr(StopStrings, "feed", rereading)
    job = ScaleJob("tokens", 10, 10, lambda size: Work([CHAT | {"stop": "#"}], "X" * size))
    assert scaler.ratio(job, job.usual, calls) > 1.25 * job.needs


def test_the_command(monkeypatch):
    monkeypatch.setattr(scale, "JOBS", [ScaleJob("chats", 1, 10, lambda size: Work([CHAT] * size, "X"))])
    monkeypatch.setattr(scale, "tune_collector", lambda: None)
    result = CliRunner().invoke(scale.scale, ["--rounds=1", "--json"], catch_exceptions=False)
    (row,) = json.loads(result.stdout)
    assert row["unit"] == "chats" and 2 < row["calls"] < 10
