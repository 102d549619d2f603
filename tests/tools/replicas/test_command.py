"""What `nybble replicas` decides with no Ray."""

from dataclasses import replace
from pathlib import Path

import pytest
from click.testing import CliRunner
from prometheus_client.parser import text_string_to_metric_families

from nybble import NybbleError
from nybble.server.http.metrics import RequestCounts
from nybble.server.log import error_in
from nybble.tools.bench.conversations import Turn
from nybble.tools.bench.routing import row
from nybble.tools.cli import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.replicas import command
from nybble.tools.replicas.deployment_config import DeploymentConfig
from nybble.tools.replicas.merging import merged_metrics
from nybble.tools.replicas.parameters import api_keys_from_environment
from nybble.tools.replicas.replica_spec import ReplicaSpec


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("model"))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--replicas 3 --max-replicas 2", "under --replicas 3"),
        ("--devices 0,1", "Ray chooses"),
        ("--tp 63", "query heads"),
        ("--chat-template nonesuch", "nonesuch"),
        ("", "its extra `ray`"),
    ],
)
def test_bad_input_is_refused_before_ray_starts(folder, monkeypatch, flags, message):
    monkeypatch.setattr(command, "find_spec", lambda name: bool(flags))
    monkeypatch.setattr(command, "join", None)
    result = CliRunner().invoke(nybble, ["replicas", str(folder), *flags.split()])
    assert result.exit_code == 1 and message in result.output


def test_a_relative_folder_is_found_from_elsewhere_and_keeps_its_name(folder, monkeypatch):
    monkeypatch.chdir(folder.parent)
    config = DeploymentConfig.of(
        **command.replicas.make_context("", [folder.name, "--kv-cache", "int8"]).params
    )
    assert (Path(config.options.folder), config.options.kv_cache) == (folder, "int8")
    assert config.serve["typed_model"] == folder.name


def test_a_hub_model_is_pinned_to_its_commit(tmp_path, monkeypatch):
    snapshot = write_checkpoint(tmp_path / ("a" * 40))
    monkeypatch.setattr("nybble.models.checkpoint.source.download", lambda *wanted, **more: snapshot)
    config = DeploymentConfig.of(**command.replicas.make_context("", ["some/one@main"]).params)
    assert (config.serve["model"], config.serve["typed_model"]) == (
        f"some/one@{'a' * 40}",
        "some/one@main",
    )


def test_a_replica_must_have_the_same_weights_and_version(tmp_path, monkeypatch):
    monkeypatch.setenv("NCCL_DEBUG", "INFO")
    monkeypatch.setenv("HF_TOKEN", "secret")
    spec = ReplicaSpec.of({"model": str(write_checkpoint(tmp_path)), "random_weights": False})
    assert spec.environment["NCCL_DEBUG"] == "INFO" and "HF_TOKEN" not in spec.environment
    spec.check_here()
    with pytest.raises(NybbleError, match="install the same"):
        replace(spec, version="0").check_here()
    write_checkpoint(tmp_path, seed=1)
    with pytest.raises(NybbleError, match="differs from the original"):
        spec.check_here()


@pytest.mark.parametrize("variable", ["NYBBLE_API_KEYS", "NYBBLE_SERVE_API_KEYS"])
def test_the_gateway_finds_its_nodes_keys(monkeypatch, variable):
    assert api_keys_from_environment() == []
    monkeypatch.setenv(variable, "a,b")
    assert api_keys_from_environment() == ["a", "b"]


def test_metrics_keep_each_replicas_samples():
    page = '# TYPE a_total counter\na_total{{m="x"}} {}\n'
    page += '# TYPE h histogram\nh_bucket{{le="+Inf"}} 3\nh_count 3\n'
    counter, histogram = text_string_to_metric_families(
        merged_metrics({"one": page.format(1), "two": page.format(2)}).decode()
    )
    assert [(each.name, each.labels, each.value) for each in counter.samples] == [
        ("a_total", {"m": "x", "replica": "one"}, 1),
        ("a_total", {"m": "x", "replica": "two"}, 2),
    ]
    assert (histogram.type, len(histogram.samples)) == ("histogram", 4)


def test_the_benchmarks_row():
    turns = [Turn(0, "a", 100, 0), Turn(0, "a", 200, 64), Turn(1, "a", 100, 64), Turn(1, "b", 240, 0)]
    assert " ".join(row("prefix", turns).split()) == "prefix 20.0% 512 1 of 2 3, 1"


def test_the_gateways_own_refusals_are_counted():
    (counts := RequestCounts()).add("POST", "/v1/completions", 401)
    (family,) = text_string_to_metric_families(merged_metrics({}, counts.metric()).decode())
    assert [(each.labels["replica"], each.labels["code"], each.value) for each in family.samples] == [
        ("gateway", "401", 1)
    ]


def test_why_a_replica_did_not_start_is_read_from_either_kind_of_log():
    lines = ["Error: no room", '{"level": "ERROR", "message": "no room"}', '{"level": "INFO"}', "Killed", "1"]
    assert list(map(error_in, lines)) == ["no room", "no room", None, None, None]
