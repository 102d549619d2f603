"""The load generator against a mock server on loopback, and its arithmetic against worked figures."""

import asyncio
import json
import socket
import statistics
from itertools import pairwise

import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from click.testing import CliRunner

from nybble import NybbleError
from nybble.tools.bench.load_report import format_table, summarize
from nybble.tools.bench.load_run import ReportedUsage, Timing, run_load
from nybble.tools.bench.load_traffic import Traffic
from nybble.tools.bench.load_transports import read_events
from nybble.tools.bench.serve import serve
from nybble.tools.dev.synthetic.decoder import write_checkpoint

both_transports = pytest.mark.parametrize("transport", ["sse", "websocket"])


class Mock:
    """Sends two tokens to a chunk, so that only the usage gives the right count."""

    def __init__(self):
        self.bodies = []
        self.faults = {}  # by order of arrival
        self.open = self.max_open = 0
        self.hold_for = 1  # answer nobody until this many are open
        self.gate = asyncio.Event()
        self.sockets = 0
        self.cancels = []
        self.models = ["first", "second"]
        self.authorization = None

    async def chunks(self, body, chat):
        fault = self.faults.get(len(self.bodies))
        self.bodies.append(body)
        self.open += 1
        self.max_open = max(self.max_open, self.open)
        if self.open >= self.hold_for:
            self.gate.set()
        await self.gate.wait()
        if chat:
            yield {"choices": [{"delta": {"role": "assistant", "content": ""}}]}
        for _ in range(0, body["max_tokens"], 2):
            yield {"choices": [{"delta": {"content": "ab"}} if chat else {"text": "ab"}], "usage": None}
            await asyncio.sleep(0)
        self.open -= 1
        if fault == "hang":
            await asyncio.Event().wait()
        if fault == "error":
            yield {"error": {"message": "the engine fell over"}}
        if fault == "shape":
            yield {"choices": 7}
        if fault in ("error", "cut"):
            return
        yield {"choices": [{"delta": {}, "finish_reason": "length"}]}
        prompt = body["messages"][0]["content"] if chat else body["prompt"]
        usage = {
            "prompt_tokens": len(prompt.split() if isinstance(prompt, str) else prompt),
            "completion_tokens": body["max_tokens"],
            "prompt_tokens_details": {"cached_tokens": 1},
        }
        if fault != "no usage":
            yield {"choices": [], "usage": usage}

    async def list_models(self, request):
        self.authorization = request.headers.get("Authorization")
        return web.json_response({"data": [{"id": name} for name in self.models]})

    async def sse(self, request):
        body = await request.json()
        if body["model"] not in self.models:
            return web.json_response({"error": {"message": "no such model"}}, status=404)
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        await response.prepare(request)
        async for chunk in self.chunks(body, "chat" in request.path):
            await response.write(f": ping\n\ndata: {json.dumps(chunk)}\n\n".encode())
        await response.write(b"data: [DONE]\n\n")
        return response

    async def websocket(self, request):
        self.sockets += 1
        peer = web.WebSocketResponse()
        await peer.prepare(request)

        async def answer(id, type, body):
            if body["model"] == "hang up":
                return await peer.close(code=1011)
            async for chunk in self.chunks(body, type == "chat.completions"):
                if "error" in chunk:
                    return await peer.send_json({"id": id, "type": "error", "body": chunk})
                await peer.send_json({"id": id, "type": "chunk", "body": chunk})
            return await peer.send_json({"id": id, "type": "done"})

        tasks = {}
        async for frame in peer:
            message = frame.json()
            if message["type"] == "cancel":
                self.cancels.append(message["id"])
                tasks[message["id"]].cancel()
            else:
                tasks[message["id"]] = asyncio.create_task(answer(**message))
        await asyncio.gather(*tasks.values(), return_exceptions=True)
        return peer


@pytest.fixture
async def mock():
    mock = Mock()
    app = web.Application()
    app.router.add_get("/v1/models", mock.list_models)
    app.router.add_get("/v1/ws", mock.websocket)
    app.router.add_post("/v1/completions", mock.sse)
    app.router.add_post("/v1/chat/completions", mock.sse)
    async with TestServer(app, host="127.0.0.1") as server:
        mock.url = f"http://127.0.0.1:{server.port}"
        yield mock


async def bench(url, options):
    return await asyncio.to_thread(CliRunner().invoke, serve, [url, "--timeout", "20", *options.split()])


def traffic(**changes):
    settings = {
        "api": "chat",
        "requests": 3,
        "concurrency": 1,
        "rate": None,
        "prompt_tokens": (20, 20),
        "output_tokens": (6, 6),
        "vocab_size": None,
        "extra_body": {},
        "seed": 0,
    }
    return Traffic(**settings | changes)


@both_transports
@pytest.mark.parametrize("api", ["chat", "completions"])
async def test_tokens_are_counted_from_usage(mock, transport, api):
    options = f"--api {api} --transport {transport} --requests 12 --prompt-tokens 30 --output-tokens 4:9"
    result = await bench(mock.url + "/v1/", options + " --seed 1 --json")
    assert result.exit_code == 0, result.output
    report = json.loads(result.stdout)
    assert (report["completed"], report["failed"]) == (12, 0)
    assert (report["prompt_tokens"], report["cached_tokens"]) == (360, 12)
    assert report["output_tokens"] == sum(body["max_tokens"] for body in mock.bodies)
    assert report["settings"]["model"] == mock.bodies[0]["model"] == "first"
    assert mock.sockets == (transport == "websocket")


@both_transports
async def test_only_chunks_with_text_are_timed(mock, transport):
    _, timings = await run_load(traffic(), mock.url, transport=transport, model=None, api_key="k", timeout=20)
    assert [len(timing.chunks) for timing in timings] == [3, 3, 3]
    assert mock.authorization == "Bearer k"


@both_transports
@pytest.mark.parametrize(
    ("pace", "most"), [("--concurrency 3", 3), ("--concurrency 110", 110), ("--rate 5000", 120)]
)
async def test_the_concurrency_is_reached_and_kept_and_a_rate_has_no_cap(mock, transport, pace, most):
    mock.hold_for = most
    result = await bench(
        mock.url, f"--transport {transport} --requests 120 --output-tokens 2 --seed 0 {pace}"
    )
    assert "120 completed, 0 failed" in result.output
    assert mock.max_open == most


@both_transports
async def test_failures_are_counted_and_explained(mock, transport):
    mock.faults = {0: "error", 2: "error", 3: "cut", 4: "no usage", 5: "shape"}
    result = await bench(mock.url, f"--transport {transport} --requests 7 --concurrency 1 --output-tokens 4")
    assert result.exit_code == 1
    for line in [
        "2 completed, 5 failed",
        "8 out",
        "2  the engine fell over",
        "1  the stream ended with no finish_reason",
        "1  the stream had no usage",
        "1  a chunk is not in OpenAI's shape",
    ]:
        assert line in result.output


@both_transports
async def test_a_request_that_hangs_is_given_up(mock, transport):
    mock.faults = {0: "hang"}
    result = await bench(mock.url, f"--transport {transport} --requests 1 --model first --timeout 0.5")
    assert "1  not finished after 0.5 s" in result.output
    assert len(mock.cancels) == (transport == "websocket")


async def test_a_refusal_gives_the_status_and_the_servers_message(mock):
    result = await bench(mock.url, "--requests 2 --model third --json")
    report = json.loads(result.stdout)
    assert result.exit_code == 1
    assert report["failures"] == {"HTTP 404: no such model": 2}
    assert report["end_to_end_ms"] is None


async def test_a_closed_websocket_fails_open_and_later_requests(mock):
    sent = traffic(requests=5, concurrency=2)
    _, timings = await run_load(
        sent, mock.url, transport="websocket", model="hang up", api_key=None, timeout=20
    )
    assert [timing.failure for timing in timings] == ["the WebSocket closed with code 1011"] * 5


async def test_a_server_that_cannot_be_used_is_one_message(mock):
    mock.models = []
    assert "name one with --model" in str((await bench(mock.url, "")).exception)
    error = (await bench(mock.url + "/elsewhere", "--model m --transport websocket")).exception
    assert "cannot open a WebSocket" in str(error)
    with socket.socket() as deaf:  # our own port, on which nothing listens
        deaf.bind(("127.0.0.1", 0))
        error = (await bench(f"http://127.0.0.1:{deaf.getsockname()[1]}", "")).exception
    assert isinstance(error, NybbleError)
    assert "cannot reach" in str(error)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--rate 1 --concurrency 1", "not both"),
        ("--prompt-tokens 9:3", "range such as"),
        ("--output-tokens 0", "range such as"),
        ("--extra-body [1]", "not a JSON object"),
        ("--vocab-size 9", "--api completions"),
        ("--rate 1,nan", "a list such as"),
        ("--sharegpt chats.json --output-tokens 9", "leave out --output-tokens"),
        ("--tokenizer model", "--sharegpt, which is not given"),
    ],
)
async def test_bad_options_are_refused(mock, options, message):
    result = await bench(mock.url, options)
    assert result.exit_code == 2
    assert message in result.output


def test_prompts_follow_the_seed_and_share_no_prefix():
    bodies = traffic(requests=500).bodies("m")
    assert bodies == traffic(requests=500).bodies("m") != traffic(requests=500, seed=1).bodies("m")
    assert len({tuple(body["messages"][0]["content"].split()[:6]) for body in bodies}) == 500


def test_token_ids_and_extra_fields():
    extra = {"ignore_eos": None, "temperature": 0}
    body = traffic(api="completions", vocab_size=7, extra_body=extra).bodies("m")[0]
    assert len(body["prompt"]) == 20
    assert set(body["prompt"]) <= set(range(7))
    assert "ignore_eos" not in body
    assert body["temperature"] == 0


def test_arrivals_are_a_poisson_process():
    gaps = [b - a for a, b in pairwise(traffic(requests=5000, concurrency=None, rate=20).arrivals())]
    assert statistics.mean(gaps) == pytest.approx(0.05, rel=0.06)
    assert statistics.stdev(gaps) == pytest.approx(0.05, rel=0.06)


async def test_events_survive_any_cut():
    wire = b': ping\r\n\r\nevent: x\r\ndata: {"a":\r\ndata:1}\r\n\r\ndata: [DONE]\n\n'

    async def pieces(size):
        for start in range(0, len(wire), size):
            yield wire[start : start + size]

    for size in range(1, len(wire) + 1):
        assert [data async for data in read_events(pieces(size))] == [b'{"a":\n1}', b"[DONE]"]


def test_figures_match_a_worked_example():
    report = summarize(
        [
            Timing(start=10, end=12, chunks=[11, 11.5, 12], usage=ReportedUsage(100, 5)),
            Timing(start=11, end=14, chunks=[14], usage=ReportedUsage(50, 1)),
            Timing(start=12, end=15, chunks=[12.1, 12.2], failure="lost"),
        ]
    )
    assert (report.completed, report.failed, report.duration_s) == (2, 1, 5)
    assert (report.requests_per_s, report.output_tokens_per_s, report.total_tokens_per_s) == (0.4, 1.2, 31.2)
    rows = {line[:22].strip(): line[22:].split() for line in format_table(report).splitlines()}
    assert rows["time to first token"] == ["2,000.00", "2,000.00", "2,800.00", "2,980.00", "3,000.00"]
    assert rows["time between tokens"] == ["500.00"] * 5
    assert rows["time per output token"] == ["250.00"] * 5
    assert rows["end to end"] == ["2,500.00", "2,500.00", "2,900.00", "2,990.00", "3,000.00"]


async def test_a_sweep_makes_a_run_for_each_level_with_prompts_of_its_own(mock):
    mock.faults = {5: "error"}
    result = await bench(mock.url, "--rate 4000,2000 --requests 4 --output-tokens 4 --seed 0")
    rows = [line.split()[:2] for line in result.stdout.splitlines()]
    assert rows[2:5] == [["rate", "failed"], ["2000", "0"], ["4000", "1"]]
    assert result.exit_code == 1 and "1  the engine fell over" in result.stdout
    assert len({body["messages"][0]["content"] for body in mock.bodies}) == 8


async def test_conversations_set_the_prompts_and_lengths(mock, tmp_path):
    wanted = {f"question {index} of the six": 4 + index for index in range(6)}
    turns = [
        [{"from": "human", "value": ask}, {"from": "gpt", "value": "abcd" * n}] for ask, n in wanted.items()
    ]
    (tmp_path / "chats.json").write_text(json.dumps([{"conversations": each} for each in turns]))
    flags = f"--sharegpt {tmp_path}/chats.json --requests 3 --concurrency 1,2 --json"
    runs = json.loads((await bench(mock.url, flags)).stdout)
    assert [(run["settings"]["concurrency"], run["completed"]) for run in runs] == [(1, 3), (2, 3)]
    assert {body["messages"][0]["content"]: body["max_tokens"] for body in mock.bodies} == wanted

    bytewise = write_checkpoint(tmp_path / "model", vocab_size=259)
    runs = json.loads((await bench(mock.url, f"{flags} --tokenizer {bytewise}")).stdout)
    assert sum(run["output_tokens"] for run in runs) == 4 * sum(wanted.values())
