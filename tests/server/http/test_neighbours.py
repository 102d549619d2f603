"""One client can neither learn of another's requests nor hold them up. Work is counted, and never timed.

The engine is the real client, loop and scheduler, on the toy device.
"""

import asyncio
import base64
import io
import json
import threading
import tracemalloc

import pytest
from PIL import Image

from nybble.gpu.spans import Limits
from nybble.server.engine import grammar
from nybble.server.engine.ipc.client import Engine
from nybble.server.engine.ipc.messages import Ready, TokenBytes
from nybble.server.engine.loop import StepLoop
from nybble.server.generate import llm
from nybble.server.generate.inputs import InputProcessor
from nybble.server.generate.llm import AsyncLLM
from nybble.server.http import admission
from nybble.server.http.sse import EventStream
from nybble.server.images import loader
from nybble.server.text.tokenizer.detokenizer import Detokenizer
from nybble.tools.dev.scale_path import _FrontEnd
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.fake_runner import FakeRunner
from support.replies import gather

SESSION_LEN = 4096
CHAT = {"messages": [{"role": "user", "content": "X"}], "ignore_eos": True}
SCORED = CHAT | {"logprobs": True, "top_logprobs": 20}
PATTERN = {"response_format": {"type": "regex_schema", "regex_schema": "[!#]{3}"}}


@pytest.fixture
def runner():
    return FakeRunner(Limits(8, SESSION_LEN, 128, 256, 256))


@pytest.fixture
async def engine(runner, model):
    vocabulary = model.tokenizer.vocabulary
    loop = StepLoop(
        runner, pieces=TokenBytes(vocabulary.pieces, vocabulary.special_ids, vocabulary.known_tokens)
    )
    yield (engine := Engine(_FrontEnd(loop), Ready(SESSION_LEN, 320, "")))
    await engine.close()


def count_calls(monkeypatch, owner, name):
    calls, real = [], getattr(owner, name)
    monkeypatch.setattr(owner, name, lambda *a, **k: calls.append(1) or real(*a, **k))
    return calls


def with_key(client, key):
    client.session.headers["Authorization"] = f"Bearer {key}"
    return client


async def until(condition):
    async with asyncio.timeout(60):
        while not condition():
            await asyncio.sleep(0)


async def most_in_a_pass(calls, work):
    """The most that `calls` grows in one pass of the event loop."""
    task, most = asyncio.ensure_future(work), 0
    while not task.done():
        before = len(calls)
        await asyncio.sleep(0)
        most = max(most, len(calls) - before)
    await task
    return most


async def test_no_hit_crosses_keys_or_salts_on_any_transport(client):
    body = {"prompt": [1] * 130, "max_tokens": 1, "stream_options": {"include_usage": True}}
    scopes = [("a", ""), ("b", ""), ("a", "s"), ("a", "t"), ("b", "s")]

    async def hits(ask):
        replies = [await ask(with_key(client, key), body | {"cache_salt": salt}) for key, salt in scopes]
        return [reply["usage"]["prompt_tokens_details"]["cached_tokens"] for reply in replies]

    async def over_websocket(client, body):
        return (await client.websocket(body))[-1]

    assert await hits(over_websocket) == [0] * 5
    assert await hits(type(client).plain) == [128] * 5


async def test_an_image_is_decoded_anew_for_another_key_or_salt(client, engine, tmp_path, monkeypatch):
    client.server.llm = AsyncLLM(
        ["tiny"], InputProcessor(write_vision_checkpoint(tmp_path, "internvl_chat")), engine
    )
    Image.new("RGB", (8, 8)).save(file := io.BytesIO(), "PNG")
    url = "data:image/png;base64," + base64.b64encode(file.getvalue()).decode()
    message = {"role": "user", "content": [{"type": "image_url", "image_url": {"url": url}}]}
    decoded, counts = count_calls(monkeypatch, loader, "_cut"), []
    for key, salt in [("a", ""), ("a", ""), ("b", ""), ("a", "s")]:
        await with_key(client, key).plain({"messages": [message], "max_tokens": 1, "cache_salt": salt})
        counts.append(len(decoded))
    assert counts == [1, 1, 2, 3]


@pytest.mark.parametrize(
    "hog", [{"prompt": ["X"] * 512, "max_tokens": 900}, CHAT | {"n": 128, "max_tokens": 900}]
)
async def test_one_token_does_not_wait_for_a_large_request(client, runner, hog):
    async with client.post(hog | {"stream": True, "ignore_eos": True}):
        await until(lambda: runner.steps)
        before = len(runner.steps)
        await client.plain({"prompt": "Y", "max_tokens": 1})
        assert len(runner.steps) - before < 300


async def test_priority_reaches_the_scheduler(client, engine, runner):
    async with client.session.ws_connect("/v1/ws") as socket:
        for id, (tokens, priority) in enumerate([(4000, 0)] * 8 + [(1, 3), (1, -1), (1, 2)]):
            body = {"prompt": "X", "max_tokens": tokens, "priority": priority, "ignore_eos": True}
            await socket.send_json({"id": id, "type": "completions", "body": body})
            await until(lambda id=id: engine.stats.running + engine.stats.waiting > id)
        await socket.send_json({"id": 0, "type": "cancel"})
        order = []
        while len(order) < 4:
            message = await socket.receive_json()
            order += [message["id"]] * (message["type"] == "done")
    assert order == [0, 9, 10, 8]


async def test_choices_share_their_prompt_in_the_queue_on_the_wire_and_on_the_device(client, engine, runner):
    sent, send = [], engine._child.send
    engine._child.send = lambda command: sent.append(command) or send(command)
    body = {"prompt": [[1] * 641, [2] * 641], "n": 128, "max_tokens": 1, "user": "x" * (2 << 20)}
    replies = await asyncio.gather(*(client.plain(body | {"cache_salt": salt}) for salt in "abc"))
    assert [len(reply["choices"]) for reply in replies] == [256] * 3 and len(sent) == 3
    assert sum(span.stop - span.start for step in runner.steps for span in step) == 3 * 2 * (640 + 128)


async def test_a_stop_string_ends_one_choice_and_frees_its_slot(client, runner):
    body = {"prompt": "X", "n": 24, "seed": 0, "max_tokens": 900, "ignore_eos": True}
    stopped = (await client.plain(body | {"stop": "!"}))["choices"]
    assert len(runner.steps) < 400 and {choice["finish_reason"] for choice in stopped} == {"stop"}
    longer = (await client.plain(body | {"max_tokens": 60}))["choices"]
    assert [each["text"][:60] for each in stopped] == [each["text"].partition("!")[0] for each in longer]


async def test_a_grammar_is_compiled_once_for_all_its_choices(client, monkeypatch):
    compiled = count_calls(monkeypatch, grammar, "LLMatcher")
    reply = await client.plain({"prompt": ["X", "Y"], "n": 16, "seed": 0} | PATTERN)
    texts = {choice["text"] for choice in reply["choices"]}
    assert len(compiled) == 1 and len(texts) > 4 and all(len(t) == 3 and not t.strip("!#") for t in texts)


async def test_an_echo_is_decoded_once_for_all_its_choices(client, monkeypatch):
    decoded = count_calls(monkeypatch, Detokenizer, "feed")
    reply = await client.plain({"prompt": [[88] * 999, [89] * 999], "n": 128, "echo": True, "max_tokens": 0})
    assert [choice["text"] for choice in reply["choices"]] == ["X" * 999] * 128 + ["Y" * 999] * 128
    assert len(decoded) == 2 * 999


@pytest.mark.parametrize("max_tokens", [0, 3])
async def test_a_scored_echo_is_the_same_for_each_choice_as_alone(client, runner, max_tokens):
    prompts = [[*range(1, 30)] * 10, [7], [0xC3]]  # the last ends in the middle of a character
    body = {"echo": True, "logprobs": 2, "max_tokens": max_tokens, "ignore_eos": True, "seed": 1}
    body |= {"return_token_ids": True}
    choices = (await client.plain(body | {"prompt": prompts, "n": 3}))["choices"]
    assert sum(span.samples for step in runner.steps for span in step) == 289 + 9 * max_tokens
    chunks = await client.sse(body | {"prompt": prompts, "n": 3})
    assert [each["content"] for each in gather(chunks)] == [choice["text"] for choice in choices]
    for index, choice in enumerate(choices):
        prompt = prompts[index // 3]
        alone = {"prompt": prompt + choice["token_ids"], "max_tokens": 0}
        (scored,) = (await client.plain(body | alone))["choices"]
        assert len(choice["token_ids"]) == max_tokens
        assert (choice["text"], choice["logprobs"]) == (scored["text"], scored["logprobs"])


@pytest.mark.parametrize("fields", [{"prompt": [88] * 4000}, {"prompt": [88] * 120, "logprobs": 0}])
async def test_no_pass_of_the_loop_does_much_of_a_large_reply(client, monkeypatch, fields):
    chunks = count_calls(monkeypatch, EventStream, "_send_event")
    body = fields | {"n": 128, "echo": True, "max_tokens": 0}
    assert await most_in_a_pass(chunks, client.sse(body)) < 400 and len(chunks) > 128 * 15


async def test_no_pass_of_the_loop_takes_in_many_of_a_flood_of_requests(client, monkeypatch):
    async def flood():
        async with client.session.ws_connect("/v1/ws") as socket:
            for id in range(400):
                await socket.send_json({"id": id, "type": "completions", "body": {"prompt": ""}})
            assert [(await socket.receive_json())["type"] for _ in range(400)] == ["error"] * 400

    assert await most_in_a_pass(count_calls(monkeypatch, llm, "prepare"), flood()) < 100


async def test_large_texts_are_parsed_off_the_loop_and_tokenized_one_at_a_time(client, monkeypatch):
    threads, go, prepare = [], threading.Event(), llm.prepare

    def held(request, *arguments, **more):
        if len(request.inputs[0]) > 100_000:
            threads.append(threading.current_thread())
            assert go.wait(60)
        return prepare(request, *arguments, **more)

    monkeypatch.setattr(llm, "prepare", held)
    large = asyncio.gather(*(client.plain({"prompt": "X" * 300_000}, 400) for _ in range(5)))
    await until(lambda: threads and len(client.server.admission.tickets) == 5)
    try:
        await client.plain({"prompt": "X", "max_tokens": 1, "user": "x" * 100_000})
    finally:
        go.set()
    await large
    assert len(set(threads)) == 1


async def test_a_plain_reply_takes_little_more_memory_than_its_text(client):
    await client.plain(SCORED | {"max_tokens": 1})
    tracemalloc.start()
    try:
        async with client.post(SCORED | {"n": 16, "max_tokens": 60}) as response:
            peak = tracemalloc.get_traced_memory()[1]
            tracemalloc.stop()
            data = await response.read()
    finally:
        tracemalloc.stop()
    assert peak < 2.5 * len(data) and response.content_length == len(data)
    for choice in json.loads(data)["choices"]:
        assert [len(token["top_logprobs"]) for token in choice["logprobs"]["content"]] == [20] * 60


async def test_a_plain_reply_that_its_numbers_put_past_the_limit_is_refused_at_once(client, runner):
    scored_echo = {"prompt": [1] * 3000, "echo": True, "logprobs": 20, "max_tokens": 0}
    for body in (SCORED | {"max_tokens": 1300}, scored_echo):
        async with asyncio.timeout(20):
            error = (await client.plain(body | {"n": 128}, 400))["error"]
        assert (error["code"], error["param"]) == ("reply_too_large", "logprobs")
        assert "256 MiB" in error["message"] and "Stream it" in error["message"]
    assert not runner.steps


@pytest.mark.parametrize(("limit", "status"), [("MAX_REPLY_BYTES", 400), ("REPLIES_BYTES", 429)])
async def test_a_plain_reply_is_counted_as_it_grows(client, engine, runner, monkeypatch, limit, status):
    monkeypatch.setattr(admission, limit, 100_000)
    await client.plain(SCORED | {"n": 2}, status)
    await until(lambda: not engine.stats.running)
    assert 20 < len(runner.steps) < 60 and not client.server.admission.reply_bytes.total
    await client.sse(SCORED | {"n": 2, "max_tokens": 100})  # which holds nothing while it is read


async def test_what_a_stream_has_not_sent_is_counted(client, engine, runner, monkeypatch):
    monkeypatch.setattr(admission, "MAX_REPLY_BYTES", 1 << 20)
    reading, send = asyncio.Event(), EventStream._send_event

    async def blocked(self, data):
        await reading.wait()
        await send(self, data)

    monkeypatch.setattr(EventStream, "_send_event", blocked)
    chunks = asyncio.create_task(client.sse(SCORED | {"n": 8}))
    await until(lambda: len(runner.steps) > 9 and (not engine.stats.running or len(runner.steps) > 99))
    assert 40 < len(runner.steps) < 60  # a token with its alternatives takes about 2.7 KB
    reading.set()
    assert (await chunks)[-1]["error"]["code"] == "reply_too_large"


def test_a_full_queue_keeps_room_for_small_requests_and_for_other_keys():
    def fill(queue, key, n):
        count = 0
        with pytest.raises(admission.RequestError, match="queue is full"):
            while True:
                queue.enter(0, key).hold_sequences(1, n)
                count += n
        return count

    queue = admission.Admission(1024)
    turns = [(b"a", 128), (b"a", 1), (b"b", 1), (b"c", 1), (b"d", 1)]
    assert [fill(queue, *turn) for turn in turns] == [896, 128, 64, 64, 0]
