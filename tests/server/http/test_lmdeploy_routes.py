"""/v1/encode, /generate and /get_ppl, and --chat-template as the routes see it."""

import json

import pytest

from nybble.server.engine.ipc.messages import Output, Token
from nybble.server.generate.inputs import InputProcessor
from nybble.server.http.access import Access
from nybble.server.text.templates.choice import choose_template
from nybble.tools.dev.synthetic.decoder import write_checkpoint

BOS, IM_START, IM_END = 317, 318, 319


@pytest.fixture
def post(client):
    async def post(path, status=200, **body):
        async with client.session.post(path, json=body) as response:
            assert response.status == status, await response.text()
            return await response.json()

    return post


@pytest.fixture
def with_bos(client, tmp_path):
    def serve(template=None):
        path = write_checkpoint(tmp_path, num_hidden_layers=1) / "tokenizer_config.json"
        settings = json.loads(path.read_text()) | {"bos_token": "<|endoftext|>", "add_bos_token": True}
        path.write_text(json.dumps(settings))
        client.server.llm.processor = InputProcessor(tmp_path, choose_template(template))

    return serve


async def test_encode(post, with_bos):
    with_bos()
    assert await post("/v1/encode", input="XY") == {"input_ids": [BOS, *b"XY"], "length": 3}
    assert await post("/v1/encode", input=["X", ""], add_bos=False) == {
        "input_ids": [[88], []],
        "length": [1, 0],
    }
    ids = (await post("/v1/encode", input="X", do_preprocess=True))["input_ids"]
    assert (await post("/detokenize", tokens=ids))[
        "prompt"
    ] == "<|im_start|>user\nX<|im_end|>\n<|im_start|>assistant\n"


async def test_generate_whole_and_streamed(post, client, engine):
    engine.say([*b"ok", IM_END], "stop")
    body = {"prompt": "XY", "return_logprob": True, "top_k": 3, "session_id": 7}
    info = {"prompt_tokens": 2, "completion_tokens": 2, "finish_reason": {"type": "stop"}}
    logprobs = {"output_token_logprobs": [[-1.0, 111], [-2.0, 107]]}
    assert await post("/generate", **body) == {
        "text": "ok",
        "output_ids": [*b"ok"],
        "meta_info": info | logprobs,
    }
    asked = engine.started.get_nowait().request
    assert (asked.prompt, asked.max_tokens, asked.sampling.top_k) == ([*b"XY"], 128, 3)

    async with client.session.post("/generate", json={"input_ids": [1, 2], "stream": True}) as response:
        *events, done = filter(None, (await response.text()).splitlines())
    deltas = [json.loads(event.removeprefix("data: ")) for event in events]
    assert [(delta["text"], delta["output_ids"]) for delta in deltas] == [
        ("o", [111]),
        ("k", [107]),
        ("", []),
    ]
    assert (deltas[-1]["meta_info"], done) == (info | {"output_token_logprobs": None}, "data: [DONE]")


async def test_a_budget_that_overruns_is_cut_to_fit(post, engine):
    await post("/generate", input_ids=[1] * 10, max_tokens=10**9)
    assert engine.started.get_nowait().request.max_tokens == 20_000 - 10


async def test_ppl_is_the_mean_cross_entropy(post, engine):
    engine.script = [Output(0, prompt_tokens=(Token(2, -1.0), Token(3, -4.0)), finish="length")]
    assert await post("/get_ppl", input=[1, 2, 3]) == {"ppl": 2.5}


@pytest.mark.parametrize(
    ("path", "body", "words"),
    [
        ("/generate", {}, "either `prompt` or `input_ids`"),
        ("/generate", {"prompt": "a", "input_ids": [1]}, "either `prompt` or `input_ids`"),
        ("/generate", {"input_ids": [320]}, "outside the model's vocabulary"),
        ("/generate", {"input_ids": [1] * 20_000}, "maximum context length"),
        ("/generate", {"prompt": "a", "n": 2}, "`n` must be 1"),
        (
            "/generate",
            {"prompt": "a", "max_tokens": 2, "min_new_tokens": 3},
            "at least 3 tokens and at most 2",
        ),
        ("/generate", {"prompt": "a", "request_output_len": 5}, "with `max_tokens`"),
        ("/generate", {"prompt": "a", "prompt_logprobs": 1}, "not supported"),
        ("/get_ppl", {"input": [1]}, "at least 2 tokens"),
        ("/get_ppl", {"input": []}, "empty"),
        ("/get_ppl", {"input": [[1, 2]]}, "Expected `int`"),
        ("/v1/encode", {"input": 3}, "Expected `str | array`"),
    ],
)
async def test_bad_requests(post, engine, path, body, words):
    assert words in (await post(path, 400, **body))["error"]["message"]
    assert engine.started.empty()


@pytest.mark.parametrize("access", [Access(["secret"])])
async def test_they_need_the_key_and_the_page_does_not(post, client):
    for path in ("/v1/encode", "/generate", "/get_ppl"):
        await post(path, 401)
    client.server.llm = None  # nor need the model have loaded
    async with client.session.get("/") as response:
        assert response.status == 200
        assert response.headers["Content-Security-Policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )


@pytest.mark.parametrize("user", ["U", "<|endoftext|>U"])
async def test_a_chosen_template_has_one_bos_and_its_stop_words(client, engine, with_bos, user):
    with_bos(json.dumps({"user": user, "assistant": "A", "stop_words": ["<|im_start|>", "HALT"]}))
    engine.say(b"ok HALT more")
    reply = await client.plain({"messages": [{"role": "user", "content": "X"}]})
    asked = engine.started.get_nowait().request
    assert (asked.prompt, asked.stop_ids) == ([BOS, *b"UXA"], {IM_START, IM_END})
    assert reply["choices"][0]["message"]["content"] == "ok "
