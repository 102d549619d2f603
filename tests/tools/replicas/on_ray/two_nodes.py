"""Ranks and replicas on one cluster of two nodes, which have different addresses."""

import asyncio
import json
import os
import signal
import socket
import subprocess
import sys
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

import pytest

from nybble import NybbleError
from nybble.server.engine.distributed.cluster import fingerprint, joining
from nybble.server.engine.ipc.messages import EngineOptions, Generate
from nybble.server.engine.loop import StepLoop
from nybble.tools.bench.conversations import converse
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.adapters import logprobs, write_adapter
from support.cluster import (
    KEY,
    OTHER_KEY,
    Endpoint,
    eventually,
    last_error,
    parent_of,
    processes,
    refusal,
    replicas,
    require_isolation,
)
from support.draining import drain
from support.ranks import on_ranks
from support.scoring import worst_error
from support.served import served

exhaustive, faults = pytest.mark.exhaustive, pytest.mark.faults
RANK = "distributed.process"


@pytest.fixture(scope="module")
def cluster():
    require_isolation()
    os.environ.update(joining.QUIET | joining.LOCAL | {"RAY_AUTH_MODE": "token", "RAY_AUTH_TOKEN": "a" * 64})
    os.environ["RAY_SERVE_CONTROL_LOOP_INTERVAL_S"] = "0.5"  # to spare the CPU
    os.environ["RAY_worker_register_timeout_seconds"] = "300"  # noqa: SIM112
    from ray.cluster_utils import Cluster

    cluster = Cluster(shutdown_at_exit=False)  # it ends with the namespace
    lean = {"include_dashboard": False, "no_monitor": True, "include_log_monitor": False}
    cluster.add_node(node_ip_address="127.0.0.2", **lean)
    cluster.add_node(node_ip_address="127.0.0.3", **lean)
    return cluster


@contextmanager
def further_node(cluster, **resources):
    node = cluster.add_node(node_ip_address="127.0.0.4", **resources)
    try:
        yield node
    finally:
        if node in cluster.worker_nodes:
            cluster.remove_node(node)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 64}
    return write_checkpoint(
        tmp_path_factory.mktemp("m"), group_size=64, max_position_embeddings=65536, **heads
    )


def flags(cluster):
    return "--executor", "ray", "--ray-address", cluster.address


def test_ranks_on_two_nodes_match_the_oracle_and_leave_nothing(cluster, folder, caplog, tmp_path):
    caplog.set_level("INFO", "nybble")
    options = {"executor": "ray", "ray_address": cluster.address}
    options |= {"adapters": {"a": str(write_adapter(tmp_path, folder))}}
    with on_ranks(folder, 2, device="auto", dtype="float32", **options) as (runner, _):
        assert worst_error(runner, folder, prompt_lengths=(40, 3, 1)) < 1e-4
        (token,) = drain(StepLoop(runner), Generate(0, [1, 2], 1, adapter=0))[0][0].tokens
        assert abs(token.logprob - logprobs(folder, tmp_path, [1, 2, 0])[1, token.id]) < 1e-4
        assert "(127.0.0.2), 1 on" in caplog.text and "(127.0.0.3)" in caplog.text
        assert len(processes(RANK)) == 2
    eventually(lambda: not processes(RANK) and not processes("ray::WorkerActor"))


def test_a_small_cluster_is_an_error_with_what_it_has(cluster, folder):
    said = r"3 CPUs must be free for --tp 3, and after 0.5 s Ray has \d free of 2, on 2 nodes \(1 \+ 1\)"
    options = {"executor": "ray", "ray_address": cluster.address, "ray_timeout": 0.5}
    with pytest.raises(NybbleError, match=said), on_ranks(folder, 3, **options):
        pass


def test_an_unreachable_cluster_is_an_error(cluster):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        with pytest.raises(
            NybbleError, match=rf"no Ray cluster answered at {address} within 0.2 s .*refused"
        ):
            joining.join(address, 0.2)


class TestReplicas:
    @pytest.fixture(scope="class")
    @staticmethod
    def endpoint(cluster, folder):
        with replicas(folder, "--ray-address", cluster.address, "--grace-period", 1) as endpoint:
            yield endpoint
        assert endpoint.process.returncode == 0
        eventually(lambda: not processes("nybble.server") and not processes("ray::Serve"))

    def test_keys_and_errors_are_the_servers(self, endpoint):
        assert endpoint.open("/v1/models", key="wrong").status == 401
        assert endpoint.open("/metrics", key="wrong").status == 401
        assert endpoint.open("/ready", key="wrong").status == 200
        assert endpoint.open("/nowhere").status == 404
        assert "not valid JSON" in json.load(endpoint.open("/v1/completions", b"{"))["error"]["message"]

    def test_other_apis_keep_their_errors_and_find_their_stored_responses(self, endpoint):
        assert (
            json.load(endpoint.open("/v1/messages", {}, "wrong"))["error"]["type"] == "authentication_error"
        )
        body = {"input": "a", "max_output_tokens": 1}
        replies = [endpoint.open("/v1/responses", body | {"input": text}) for text in "abcd"]
        assert len({reply.headers["X-Replica"] for reply in replies}) == 2
        for id in (json.load(reply)["id"] for reply in replies):
            assert endpoint.open("/v1/responses", body | {"previous_response_id": id}).status == 200
            assert endpoint.open(f"/v1/responses/{id}").status == 200
            assert endpoint.open(f"/v1/responses/{id}", key=OTHER_KEY).status == 404

    def test_conversations_stay_put_and_are_shared_out(self, endpoint):
        turns = asyncio.run(converse(endpoint.url, 6, 3, 3, 0, {"Authorization": f"Bearer {KEY}"}))
        homes = {(turn.conversation, turn.replica) for turn in turns}
        assert len(homes) == 6
        assert sorted(Counter(replica for _, replica in homes).values()) in ([2, 4], [3, 3])
        for conversation in range(6):
            _, second, third = (turn for turn in turns if turn.conversation == conversation)
            assert third.cached_tokens > second.prompt_tokens - 64

    def test_a_page_is_checked_at_the_gateway(self, endpoint):
        body = {"prompt": [1], "max_tokens": 1}
        for host, status in [("llm.example", 200), ("other.example", 403)]:
            assert (
                endpoint.open("/v1/completions", body, Origin="http://llm.example", Host=host).status
                == status
            )

    def test_no_prefix_is_shared_across_keys_or_salts(self, endpoint):
        def cached(key, **fields):
            body = {"prompt": list(range(200)), "max_tokens": 1} | fields
            usage = json.load(endpoint.open("/v1/completions", body, key))["usage"]
            return usage["prompt_tokens_details"]["cached_tokens"]

        # There are more of them than replicas, so some meet on one.
        firsts = [cached(key, cache_salt=salt) for key in (KEY, OTHER_KEY) for salt in ("", "a")]
        assert firsts == [0] * 4 and max(cached(KEY) for _ in range(3)) == 192

    def test_a_client_that_leaves_cancels_its_request(self, endpoint):
        body = json.dumps({"prompt": [1], "max_tokens": 60000, "ignore_eos": True})
        with endpoint.endless(1), socket.create_connection(endpoint.address) as plain:
            head = f"Host: h\r\nAuthorization: Bearer {KEY}\r\nContent-Type: application/json"
            plain.sendall(f"POST /v1/completions HTTP/1.1\r\n{head}\r\n".encode())
            plain.sendall(f"Content-Length: {len(body)}\r\n\r\n{body}".encode())
            eventually(lambda: sum(endpoint.running().values()) == 2)
        eventually(lambda: list(endpoint.running().values()) == [0, 0], 20)

    @pytest.mark.parametrize(
        "victim",
        [
            "ray::ServeReplica:nybble:Replica",
            pytest.param("replicas.server_process", marks=[exhaustive, faults]),
            pytest.param("ipc.process", marks=[exhaustive, faults]),
        ],
    )
    def test_a_killed_replica_fails_only_its_own_requests_and_comes_back(self, endpoint, victim):
        before = set(endpoint.running())
        opened = [endpoint.endless(token) for token in (1, 2, 3)]
        streams = {stream.headers["X-Replica"]: stream for stream in opened}
        del opened  # which closes the third
        eventually(lambda: endpoint.running() == dict.fromkeys(before, 1), 30)
        os.kill(min(processes(victim)), signal.SIGKILL)

        def survivor():
            return (names := endpoint.running().keys() & before) != before and names

        turns = asyncio.run(converse(endpoint.url, 4, 2, 2, 1, {"Authorization": f"Bearer {KEY}"}))
        assert len(turns) == 8
        (kept,) = eventually(survivor)
        (lost,) = before - {kept}
        assert last_error(streams[lost]).startswith(
            ("The replica that had this request was lost", "the engine")
        )
        assert endpoint.running()[kept] == 1
        streams[kept].close()
        (new,) = eventually(lambda: endpoint.running().keys() - before)
        eventually(
            lambda: (
                endpoint.open("/v1/completions", {"prompt": [1], "max_tokens": 1}).headers["X-Replica"] == new
            )
        )
        assert len(processes("ipc.process")) == 2

    @exhaustive
    @faults
    def test_a_silent_replica_is_skipped(self, endpoint):
        victim = min(processes("ray::ServeReplica:nybble:Replica"))
        os.kill(victim, signal.SIGSTOP)
        try:
            assert [endpoint.health("/ready") for _ in range(2)] == [200, 200]
            turns = asyncio.run(converse(endpoint.url, 4, 1, 4, 2, {"Authorization": f"Bearer {KEY}"}))
            assert len(turns) == 4 and len({turn.replica for turn in turns}) == 1
        finally:
            os.kill(victim, signal.SIGCONT)

    @exhaustive
    def test_a_second_command_is_refused(self, cluster, folder, endpoint):
        assert "already running" in refusal("replicas", folder, "--ray-address", cluster.address)
        assert endpoint.health("/ready") == 200


@exhaustive
def test_the_golden_awq_case_on_two_nodes(cluster, fixtures):
    case = fixtures / "golden/qwen2_awq_g128_odd_groups"
    with served(case, "--tp", "2", "--dtype", "float32", *flags(cluster)) as server:
        assert "(127.0.0.2), 1 on" in server.log
        for prompt in json.loads((case / "expected.json").read_text())["prompts"]:
            reply = server.post(
                "/v1/completions", prompt=prompt["prompt_ids"], max_tokens=0, echo=True, logprobs=0
            )
            got = reply["choices"][0]["logprobs"]["token_logprobs"]
            assert got[1:] == pytest.approx(prompt["prompt_logprobs"][1:], abs=1e-3)
        server.process.kill()
        eventually(lambda: not processes(RANK) and not processes("ray::WorkerActor"))


@exhaustive
@faults
@pytest.mark.parametrize("fault", ["killed", "frozen", "node"])
def test_a_lost_rank_ends_the_requests_and_is_named(cluster, folder, fault):
    with further_node(cluster) as node, served(folder, "--tp", "3", *flags(cluster)) as server:
        stream = server.open(
            "/v1/completions", {"prompt": [1], "max_tokens": 60000, "ignore_eos": True, "stream": True}
        )
        stream.readline()
        raylet = node.all_processes["raylet"][0].process.pid
        (rank,) = (pid for pid in processes(RANK) if parent_of(parent_of(pid)) == raylet)
        os.kill(raylet if fault == "node" else rank, signal.SIGSTOP if fault == "frozen" else signal.SIGKILL)
        said = {
            "killed": "(127.0.0.4) was ended by SIGKILL",
            "frozen": "(127.0.0.4) gave no sign of life",
            "node": "(127.0.0.4) was lost",
        }
        error = last_error(stream)
        assert error.startswith("rank 2 ") and said[fault] in error and ";" not in error
        assert server.exit_status() == 1
        eventually(lambda: not processes(RANK))


@exhaustive
def test_a_different_model_on_a_node_is_refused(cluster, folder, monkeypatch):
    monkeypatch.setattr(fingerprint, "_digest", lambda path: b"as only the engine has it")
    with (
        pytest.raises(
            NybbleError, match=r"on .* \(127.0.0.[23]\): .* differs from the original, first in config.json"
        ),
        on_ranks(folder, 2, executor="ray", ray_address=cluster.address),
    ):
        pass


@exhaustive
def test_ranks_take_the_gpus_that_nodes_declare(cluster, folder):
    """Ray only counts them, so the ranks can be placed with no card."""
    joining.join(cluster.address, 30)
    from nybble.server.engine.distributed.cluster.placement_group import choose_device
    from nybble.server.engine.distributed.cluster.ranks import spawn_ray_ranks

    options = EngineOptions(
        folder=str(folder), device="cuda", tp=3, executor="ray", ray_address=cluster.address
    )
    with further_node(cluster, num_gpus=2), further_node(cluster, num_gpus=1):
        assert choose_device(EngineOptions(folder="", ray_address=cluster.address)) == "cuda"
        ranks = spawn_ray_ranks(options, {})
        variables = [Path(f"/proc/{pid}/environ").read_text().split("\0") for pid in processes(RANK)]
        for rank in ranks:
            rank.release()
    visible = sorted(each for rank in variables for each in rank if each.startswith("CUDA_VISIBLE_DEVICES="))
    assert [each.partition("=")[2] for each in visible] == ["0", "0,1", "0,1"]
    assert sorted(ranks[0].config.options.cards) == [0, 0, 1]
    assert not any("NCCL_SOCKET_IFNAME=lo" in rank for rank in variables)


@exhaustive
def test_replicas_grow_under_load_and_survive_a_lost_node(cluster, folder):
    sizes = ("--replicas", 2, "--max-replicas", 3, "--target-requests", 1, "--grace-period", 1)
    with (
        replicas(folder, "--ray-address", cluster.address, *sizes) as endpoint,
        further_node(cluster) as node,
    ):
        load, before = [endpoint.endless(token) for token in range(3)], set(endpoint.running())
        (new,) = eventually(lambda: endpoint.running().keys() - before)
        body = {"prompt": [9], "max_tokens": 60000, "ignore_eos": True}
        plain = ThreadPoolExecutor().submit(endpoint.open, "/v1/completions", body)
        eventually(lambda: endpoint.running().get(new) == 1, 60)
        for stream in load[1:]:
            stream.close()
        cluster.remove_node(node, allow_graceful=False)
        assert plain.result().status == 502
        eventually(lambda: sorted(endpoint.running().values()) == [0, 1], 60)
        endpoint.post("/v1/completions", prompt=[1], max_tokens=1)


@exhaustive
def test_a_config_file_starts_a_replica_that_spans_the_nodes(cluster, folder, tmp_path):
    application = {
        "name": "nybble",
        "route_prefix": "/tiny",
        "import_path": "nybble.tools.replicas.command:build",
        "args": {"command": f"{folder} --replicas 1 --device cpu --tp 2 --executor ray --api-keys {KEY}"},
    }
    config = {"proxy_location": "HeadOnly", "http_options": {"host": "127.0.0.1", "port": 23333}}
    (tmp_path / "serve.yaml").write_text(json.dumps(config | {"applications": [application]}))
    command = [
        Path(sys.executable).with_name("serve"),
        "run",
        "--address",
        cluster.address,
        tmp_path / "serve.yaml",
    ]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job would pass on SIG_IGN
    with (tmp_path / "log").open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            endpoint = Endpoint(process, 23333, tmp_path / "log")
            endpoint.url += "/tiny"
            endpoint.wait_until(lambda: time.sleep(1) or endpoint.health("/ready") == 200)
            assert (
                endpoint.post("/v1/completions", prompt=[1], max_tokens=2, ignore_eos=True)["usage"][
                    "total_tokens"
                ]
                == 3
            )
            assert len({parent_of(parent_of(pid)) for pid in processes(RANK)}) == 2
        finally:
            process.send_signal(signal.SIGINT)
    eventually(lambda: not processes(RANK))
