"""Several prompts and several samples in one request."""

import asyncio

import msgspec

from nybble.server.engine.messages import Output, Token
from support.replies import gather

BATCH = {"prompt": ["XY", [90]], "n": 3, "seed": 1, "stream_options": {"include_usage": True}}


async def started(engine, count):
    return [await engine.started.get() for _ in range(count)]


async def test_two_prompts_and_three_samples(client, engine):
    engine.script = [msgspec.structs.replace(output, cached_tokens=1) for output in engine.script]
    body = BATCH | {"echo": True}
    for replies in ([await client.plain(body)], await client.sse(body), await client.websocket(body)):
        assert [choice["content"] for choice in gather(replies)] == ["XYok"] * 3 + ["Zok"] * 3
        assert replies[-1]["usage"] == {
            "prompt_tokens": 3,
            "completion_tokens": 12,
            "total_tokens": 15,
            "prompt_tokens_details": {"cached_tokens": 2},
        }


async def test_each_choice_has_a_seed_of_its_own_and_keeps_it(client, engine):
    async def seeds(seed):
        await client.plain(BATCH | {"seed": seed})
        return [generation.request.sampling.seed for generation in await started(engine, 6)]

    one, again, two = await seeds(1), await seeds(1), await seeds(2)
    assert one == again and one[0] == 1
    assert len({*one, *two}) == 12


async def test_each_choice_of_a_chat_gets_its_role_once(client):
    chunks = await client.sse({"messages": [{"role": "user", "content": "X"}], "n": 2})
    choices = [choice for chunk in chunks for choice in chunk["choices"]]
    for index in range(2):
        assert [c["delta"].get("role") for c in choices if c["index"] == index] == ["assistant", None]


async def test_a_choice_does_not_wait_for_those_before_it(client, engine):
    engine.say(b"", None)
    async with client.post(BATCH | {"stream": True}) as response:
        generations = await started(engine, 6)
        generations[4].outputs.put_nowait(Output(0, (Token(33, 0.0),), finish="length"))
        assert b'"index":4,"text":"!"' in await response.content.readline()
    await asyncio.wait_for(asyncio.gather(*(each.cancelled.wait() for each in generations)), 60)


async def test_an_error_in_one_choice_ends_them_all(client, engine):
    engine.say(b"a", None)
    reply = asyncio.create_task(client.plain(BATCH, 500))
    generations = await started(engine, 6)
    generations[2].outputs.put_nowait(Output(0, finish="error", error="broken"))
    assert (await reply)["error"]["message"] == "broken"
    assert all(each.cancelled.is_set() for each in generations)


async def test_usage_so_far_on_every_chunk(client):
    options = {"include_usage": True, "continuous_usage_stats": True}
    chunks = await client.sse({"prompt": "X", "stream_options": options})
    assert [(len(each["choices"]), each["usage"]["completion_tokens"]) for each in chunks] == [
        (1, 1),
        (1, 2),
        (0, 2),
    ]
