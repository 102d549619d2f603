"""Images in requests, on the real routes and an engine that says what it is told."""

import asyncio
import json
import threading

import pytest
from aiohttp import web
from PIL import Image

from nybble import NybbleError
from nybble.server.generate.inputs import InputProcessor
from nybble.server.generate.llm import AsyncLLM
from nybble.server.http.listener import listen
from nybble.server.images import loader, sources
from nybble.server.text.templates.choice import choose_template
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.drawings import data_url, noise, part, saved, user

SQUARE, WIDE = noise(56, 56), noise(112, 56)
HELLO = {"role": "system", "content": "S"}
CONVERSATION = [
    HELLO,
    user(part(SQUARE), "A"),
    {"role": "assistant", "content": "B"},
    user("C", part(WIDE), part(SQUARE), "D"),
]
INTRODUCTION = (
    "你是由上海人工智能实验室联合商汤科技开发的书生多模态大模型\uff0c"
    "英文名叫InternVL, 是一个有用无害的人工智能助手。"
)
ONLY_PARTS = (
    "{% for message in messages %}{{ message.role }}:{{ '' if message.content[0].type == 'image' else ' ' }}"
    "{% for each in message.content %}{% if each.type == 'text' %}{{ each.text }}"
    "{% elif each.type == 'image' %}<image>{% endif %}{% endfor %};{% endfor %}"
)


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    families = ("internvl_chat", "minicpmv", "idefics3")
    return {family: write_vision_checkpoint(tmp_path_factory.mktemp(family), family) for family in families}


@pytest.fixture
def see(client, folders):
    """Serve a vision model."""

    def see(family="internvl_chat", template=None, domains=()):
        model = InputProcessor(folders.get(family, family), choose_template(template), domains)
        client.server.llm = AsyncLLM(["tiny"], model, client.server.llm.engine)
        return model

    return see


@pytest.fixture
def refused(client, engine):
    async def refused(*parts, status=400, **fields):
        body = await client.plain({"messages": [user(*parts)], "stream": True, **fields}, status)
        assert engine.started.empty()
        return body["error"]["message"]

    return refused


@pytest.fixture
def decoded(monkeypatch):
    """The thread of each decoding."""
    threads, read_pixels = [], loader.read_pixels
    monkeypatch.setattr(
        loader, "read_pixels", lambda file: threads.append(threading.current_thread()) or read_pixels(file)
    )
    return threads


def shown(request, model):
    """The prompt, with # for the placeholders of each tile."""
    pieces = [model.tokenizer.vocabulary.pieces[token] for token in request.prompt]
    for tile in reversed(request.tiles):
        assert set(pieces[tile.start : tile.stop]) in (
            {b"<IMG_CONTEXT>"},
            {b"<unk>"},
            {b"<image>"},
            {b"<|image_pad|>"},
        )
        pieces[tile.start : tile.stop] = [b"#"]
    return b"".join(pieces).decode()


def idefics(rows):
    lines = ("".join(f"@<row_{row}_col_{column}>#" for column in (1, 2)) + "\n" for row in rows)
    return ("".join(lines) + "\n@<global-img>#@").replace("@", "<fake_token_around_image>")


@pytest.mark.parametrize(
    ("family", "tile_tokens", "prompt"),
    [
        (
            "internvl_chat",
            4,
            "<|im_start|>system\nS<|im_end|><|im_start|>user\n<img>#</img>\nA<|im_end|>"
            "<|im_start|>assistant\nB<|im_end|>"
            "<|im_start|>user\nC<img>###</img>\n<img>#</img>\nD<|im_end|><|im_start|>assistant\n",
        ),
        (
            "minicpmv",
            6,
            "<|begin_of_text|>[system]S<|eot_id|>[user]<image>#</image>\nA<|eot_id|>[assistant]B<|eot_id|>"
            "[user]C\n<image>#</image><slice><image>#</image><image>#</image></slice>\n<image>#</image>\nD"
            "<|eot_id|>[assistant]".replace("[", "<|start_header_id|>").replace("]", "<|end_header_id|>\n\n"),
        ),
        (
            "idefics3",
            4,
            f"<|im_start|>System: S<end_of_utterance>\nUser:{idefics([1, 2])}A<end_of_utterance>\n"
            "Assistant: B<end_of_utterance>\n"
            f"User: C{idefics([1])}{idefics([1, 2])}D<end_of_utterance>\nAssistant:",
        ),
    ],
    ids=["internvl", "minicpm", "idefics"],
)
async def test_each_familys_prompt(client, sent, see, family, tile_tokens, prompt):
    model = see(family)
    request = await sent({"messages": CONVERSATION})
    assert shown(request, model) == prompt
    assert {tile.stop - tile.start for tile in request.tiles} == {tile_tokens}
    whole = b"".join(model.tokenizer.vocabulary.pieces[token] for token in request.prompt).decode()
    assert model.tokenizer.encode(whole) == request.prompt
    async with client.session.post("/tokenize", json={"messages": CONVERSATION}) as response:
        assert (await response.json())["tokens"] == request.prompt


@pytest.mark.parametrize("label", ["", "Picture: "])
async def test_an_image_of_dynamic_resolution_has_tokens_by_its_area(sent, see, tmp_path, label):
    model = see(write_vision_checkpoint(tmp_path, "qwen3_5"))
    messages = [user("<|image_pad|>", part(WIDE), part(noise(3, 3)), part(noise(400, 200)), "<|video_pad|>")]
    request = await sent({"messages": messages, "chat_template_kwargs": {"add_vision_id": bool(label)}})
    images = f"{label}<|vision_start|>#<|vision_end|>" * 3
    text = f"<|im_start|>user\n<|image_pad|>{images}<|video_pad|><|im_end|>\n<|im_start|>assistant\n"
    assert shown(request, model) == text
    tiles = [(tile.width, tile.height, tile.stop - tile.start) for tile in request.tiles]
    assert tiles == [(112, 56, 98), (16, 16, 4), (176, 88, 242)]
    assert request.prompt.count(request.prompt[request.tiles[0].start]) == 98 + 4 + 242


async def test_a_video_is_refused(see, refused):
    see()
    assert "Videos are not served" in await refused({"type": "video_url", "video_url": {"url": "data:,"}})


async def test_tiles_are_kept_apart_for_each_key_and_salt(client, see, decoded):
    see()
    for key, salt, decodings in [("a", "", 1), ("a", "", 1), ("b", "", 2), ("a", "s", 3)]:
        body = {"messages": [user(part(SQUARE))], "cache_salt": salt}
        headers = {"Authorization": f"Bearer {key}"}
        assert (await client.session.post("/v1/chat/completions", json=body, headers=headers)).status == 200
        assert len(decoded) == decodings


async def test_every_transport_sends_the_same_tiles_and_counts_them(client, engine, see, decoded):
    see()
    body = {"messages": CONVERSATION, "n": 2, "stream_options": {"include_usage": True}}
    replies = [await client.plain(body), (await client.sse(body))[-1], (await client.websocket(body))[-1]]
    thumbnail = WIDE.resize((56, 56), Image.Resampling.BICUBIC)
    tiles = [SQUARE, WIDE.crop((0, 0, 56, 56)), WIDE.crop((56, 0, 112, 56)), thumbnail, SQUARE]
    for reply in replies:
        request = engine.started.get_nowait().request
        assert [tile.pixels for tile in request.tiles] == [tile.tobytes() for tile in tiles]
        assert reply["usage"]["prompt_tokens"] == len(request.prompt)
    assert 2 <= len(decoded) <= 3  # the first request's two squares may race
    assert threading.current_thread() not in decoded


@pytest.mark.parametrize(
    ("settings", "template", "prompt"),
    [
        (
            {},
            None,
            f"<s><|im_start|>system\n{INTRODUCTION}<|im_end|><|im_start|>user\nQ<|im_end|><|im_start|>",
        ),
        ({"template": "Hermes-2", "system_message": "S"}, None, "system\nS<|im_end|><|im_start|>user\nQ"),
        (
            {"template": "internvl2_5"},
            None,
            "大语言模型。<|im_end|>\n<|im_start|>user\nQ<|im_end|>\n<|im_start|>",
        ),
        (
            {"template": "phi3-chat"},
            None,
            f"<s><|system|>\n{INTRODUCTION}<|end|><|user|>\nQ<|end|><|assistant|>\n",
        ),
        ({}, '{"meta_instruction": "M"}', "<s><|im_start|>system\nM<|im_end|><|im_start|>user\nQ"),
        ({"template": "other"}, "chatml", "<|im_start|>user\nQ<|im_end|>\n<|im_start|>assistant\n"),
    ],
    ids=range(6),
)
async def test_internvl_names_its_template(sent, see, tmp_path, settings, template, prompt):
    write_vision_checkpoint(tmp_path, "internvl_chat", language={"eos_token_id": 0}, **settings)
    (tmp_path / "tokenizer_config.json").write_text('{"bos_token": "<s>", "add_bos_token": true}')
    model = see(tmp_path, template)
    request = await sent({"messages": [user("Q")]})
    assert prompt in shown(request, model)
    assert "<|end|>" in model.chat_stops or model.tokenizer.encode("<|im_end|>")[0] in request.stop_ids


def test_a_checkpoint_that_would_give_nonsense_is_refused(tmp_path):
    with pytest.raises(NybbleError, match=r'template is "other", expected .*--chat-template'):
        InputProcessor(write_vision_checkpoint(tmp_path, "internvl_chat", template="other"))
    path = write_vision_checkpoint(tmp_path, "internvl_chat") / "tokenizer.json"
    path.write_text(path.read_text().replace("<IMG_CONTEXT>", "<other>"))
    with pytest.raises(NybbleError, match="has no token <IMG_CONTEXT>"):
        InputProcessor(tmp_path)


async def test_minicpm_ends_its_turn_whatever_its_files_say(sent, see, tmp_path):
    see("minicpmv")
    expected = await sent({"messages": CONVERSATION})
    write_vision_checkpoint(tmp_path, "minicpmv", language={"eos_token_id": 0})
    (tmp_path / "tokenizer_config.json").write_text("{}")
    model = see(tmp_path)
    request = await sent({"messages": CONVERSATION})
    assert (request.prompt, request.stop_ids) == (expected.prompt, {0, *model.tokenizer.encode("<|eot_id|>")})


async def test_a_template_that_reads_only_parts(sent, see, refused, tmp_path):
    (path := tmp_path / "template.jinja").write_text(ONLY_PARTS)
    model = see("idefics3", str(path))
    assert shown(await sent({"messages": [HELLO, user("Q")]}), model) == "system: S;user: Q;"
    request = await sent({"messages": [HELLO, user(part(WIDE), "<image>Q")]})
    assert shown(request, model) == f"system: S;user:{idefics([1])}<image>Q;"
    (write_vision_checkpoint(tmp_path, "idefics3") / "chat_template.jinja").write_text(ONLY_PARTS)
    model = see(tmp_path, '{"meta_instruction": "M"}')
    assert shown(await sent({"messages": [user("Q")]}), model) == "system: M;user: Q;"
    path.write_text("{{ messages[0].role }}")
    see("idefics3", str(path))
    assert "template wrote 0 of the 1 images" in await refused(part(WIDE))


@pytest.mark.parametrize(
    ("family", "typed"),
    [
        ("internvl_chat", "<img><IMG_CONTEXT></img><image><IMAGE_TOKEN>"),
        ("minicpmv", "(<image><unk></image>)<slice></slice>"),
        ("idefics3", "<fake_token_around_image><row_1_col_1><image><global-img><image>"),
    ],
)
async def test_typed_markers_stay_text_and_move_no_image(sent, see, family, typed):
    model = see(family)
    special = model.tokenizer.vocabulary.special_ids
    for images in ([], [part(WIDE)]):
        plain, tricky = [await sent({"messages": [user(text, *images, text)]}) for text in ("§", typed)]
        assert shown(tricky, model) == shown(plain, model).replace("§", typed)
        assert [t for t in tricky.prompt if t in special] == [t for t in plain.prompt if t in special]


async def test_an_image_can_ask_for_fewer_tiles_and_come_from_a_tool(sent, see):
    see()
    large = noise(224, 168)
    for fields, tiles in [
        ({}, 13),
        ({"detail": "high"}, 13),
        ({"detail": "low"}, 1),
        ({"max_dynamic_patch": 6}, 7),
    ]:
        assert len((await sent({"messages": [user(part(large, **fields))]})).tiles) == tiles
    result = {"role": "tool", "content": [{"type": "image_url", "image_url": data_url(SQUARE)}]}
    assert len((await sent({"messages": [user("Q"), result]})).tiles) == 1


async def test_only_a_vision_model_takes_images_and_says_so(client, see, refused):
    async def card():
        async with client.session.get("/v1/models") as response:
            return (await response.json())["data"][0]

    assert "text model" in await refused(part(SQUARE))
    assert "input_modalities" not in await card()
    see()
    assert (await card())["input_modalities"] == ["text", "image"]


async def test_bad_images_are_named(client, see, refused, tmp_path):
    see()
    (path := tmp_path / "private.png").write_bytes(saved(SQUARE))
    for bad, words in [
        (part(saved(WIDE)[:-100]), "Image 2 is corrupt or cut short"),
        (part(b"hello"), "Image 2 is not a JPEG"),
        (part("data:image/png;base64,!"), "Image 2 is not valid base64"),
        (part(str(path)), "Image 2 has a URL that is neither"),
        (part(path.as_uri()), "Image 2 has a URL that is neither"),
        ({"type": "image_url", "image_url": {"url": [str(path)]}}, "Image 2 needs a URL"),
        ({"type": "image_url"}, "needs `image_url`"),
        ({"type": "image_data", "image_data": {"data": str(path)}}, "not 'image_data'"),
        (part(SQUARE, max_dynamic_patch=0), "max_dynamic_patch"),
    ]:
        assert words in await refused(part(SQUARE), bad)
    assert "There are 65 images, and a request may have 64" in await refused(*[part(b"")] * 65)
    body = await client.plain({"messages": [user(part(SQUARE)) | {"role": "assistant"}]}, 400)
    assert "not in assistant ones" in body["error"]["message"]


async def test_what_cannot_fit_is_refused_before_it_is_decoded(see, refused, decoded):
    see()
    assert "Images count as well" in await refused(part(noise(224, 168)), max_tokens=19_850)
    assert not decoded


async def test_images_may_make_a_body_larger_but_text_may_not(client, see, sent, refused, monkeypatch):
    text_limit = client.server.llm.max_body_bytes
    see()
    large = part(saved(SQUARE) + bytes(text_limit))
    assert len((await sent({"messages": [user(large)]})).tiles) == 1
    assert "Without its images" in await refused(part(SQUARE), "a" * text_limit, status=413)
    monkeypatch.setattr(loader, "MAX_REQUEST_BYTES", 2 * len(saved(SQUARE)))
    assert "takes the request past its limit" in await refused(*[part(SQUARE)] * 3)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", len(saved(SQUARE)) - 1)
    assert "Image 1 is larger than the limit" in await refused(part(SQUARE))


async def test_the_cache_keeps_the_latest_images_that_fit(sent, see, decoded, monkeypatch):
    monkeypatch.setattr(loader, "CACHE_BYTES", 2 * 3 * 56 * 56)
    see()
    for seed, so_far in zip("ababcba", [1, 2, 2, 2, 3, 3, 4], strict=True):
        (tile,) = (await sent({"messages": [user(part(noise(56, 56, seed)))]})).tiles
        assert (tile.pixels, len(decoded)) == (noise(56, 56, seed).tobytes(), so_far)


async def test_requests_take_turns_when_the_engine_holds_its_fill_of_tiles(client, engine, see, monkeypatch):
    monkeypatch.setattr(loader, "IN_USE_BYTES", 2 * 3 * 56 * 56)
    see()
    engine.say(b"a", finish=None)

    async def begin(image):
        response = await client.post({"messages": [user(image)], "stream": True})
        await asyncio.sleep(0.05)
        return response

    first, second = await begin(part(SQUARE)), await begin(part(SQUARE))
    assert [len((await engine.started.get()).request.tiles) for _ in "12"] == [1, 1]
    left, large, small, text = [await begin(each) for each in (part(SQUARE), part(WIDE), part(SQUARE), "Q")]
    assert not (await engine.started.get()).request.tiles and engine.started.empty()
    for response in (left, first, second):
        response.close()
        await asyncio.sleep(0.05)
    assert len((await engine.started.get()).request.tiles) == 3  # more than the whole allowance, so alone
    assert engine.started.empty()
    large.close()
    assert len((await engine.started.get()).request.tiles) == 1
    small.close()
    text.close()


async def test_a_key_does_not_wait_for_all_of_anothers_images(client, engine, see, monkeypatch):
    monkeypatch.setattr(loader, "IN_USE_BYTES", 3 * 56 * 56)
    see()
    engine.say(b"a", finish=None)
    responses, order = [], []
    for number, key in enumerate("aaaaab"):  # a salt of its own gives a request no further turn
        client.session.headers["Authorization"] = f"Bearer {key}"
        body = {"messages": [user(part(SQUARE))], "stream": True, "cache_salt": str(number)}
        responses.append(await client.post(body))
    for _ in responses:
        order.append(int((await engine.started.get()).request.cache_salt))
        responses[order[-1]].close()
    assert order == [0, 1, 5, 2, 3, 4]


class Store:
    """A web server on loopback that has one image, and some bad habits."""

    def __init__(self):
        self.visits = []

    async def answer(self, request):
        self.visits.append(request.path)
        if request.path in ("/to", "/loop"):
            return web.Response(status=302, headers={"Location": request.query.get("url", "/loop")})
        if request.path not in ("/endless", "/slow"):
            return web.Response(body=saved(SQUARE), status=200 if request.path == "/a.png" else 404)
        await (response := web.StreamResponse()).prepare(request)
        while True:
            await response.write(bytes(1 << 14 if request.path == "/endless" else 1))
            await asyncio.sleep(0.001)


@pytest.fixture
async def stores():
    """Two of them."""
    made, runners = [Store(), Store()], []
    with listen("127.0.0.1", 0) as first, listen("127.0.0.1", 0) as second:
        for store, listener in zip(made, (first, second), strict=True):
            store.port = listener.getsockname()[1]
            store.host = f"127.0.0.1:{store.port}"
            runners.append(web.ServerRunner(web.Server(store.answer, handler_cancellation=True)))
            await runners[-1].setup()
            await web.SockSite(runners[-1], listener).start()
        yield made
        for runner in runners:
            await runner.cleanup()


async def test_only_allowed_hosts_are_asked(see, sent, refused, stores, tmp_path):
    ours, other = stores
    see()
    assert "--allowed-media-domains" in await refused(part(f"http://{ours.host}/a.png"))
    assert not ours.visits
    see(domains=[ours.host])
    for url in (f"HTTP://{ours.host}/a.png", f"http://{ours.host}/to?url=/a.png"):
        assert (await sent({"messages": [user(part(url))]})).tiles[0].pixels == SQUARE.tobytes()
    for url, words in [
        (f"http://{other.host}/a.png", f"is at {other.host}, which"),
        (f"http://localhost:{ours.port}/a.png", "is at localhost"),
        (f"http://{ours.host}@{other.host}/a.png", f"is at {other.host}, which"),
        (f"http://{ours.host}/to?url=//{other.host}/a.png", f"is redirected to {other.host}, which"),
        (f"http://{ours.host}/to?url={(tmp_path / 'a.png').as_uri()}", "a URL that is not http"),
    ]:
        assert words in await refused(part(url))
    assert not other.visits


async def test_a_fetch_has_limits(see, sent, refused, stores, monkeypatch):
    ours = stores[0]
    see(domains=[ours.host])
    monkeypatch.setattr(loader, "FETCHED_BYTES", len(saved(SQUARE)))
    for _ in range(3):  # each gives back what it held
        await sent({"messages": [user(part(f"http://{ours.host}/a.png"))]})
    assert "Try again" in await refused(*[part(f"http://{ours.host}/a.png")] * 8, status=429)
    monkeypatch.setattr(sources, "MAX_FILE_BYTES", 1 << 15)
    for path, words in [
        ("missing", "answered 404"),
        ("loop", "more than 5 times"),
        ("endless", "larger than"),
    ]:
        assert words in await refused(part(f"http://{ours.host}/{path}"))
    assert ours.visits.count("/loop") == 6
    monkeypatch.setattr(sources, "FETCH_SECONDS", 0.1)
    assert "did not arrive within 0.1 seconds" in await refused(part(f"http://{ours.host}/slow"))


async def test_a_tokenizer_that_adds_a_space_adds_none_after_an_image(sent, see, tmp_path):
    path = write_vision_checkpoint(tmp_path, "internvl_chat") / "tokenizer.json"
    tokenizer = json.loads(path.read_text())
    spaces = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "first", "split": False}
    tokenizer |= {"pre_tokenizer": spaces, "decoder": spaces}
    tokenizer["model"]["vocab"] |= {
        "▁": tokenizer["model"]["vocab"].pop("~"),
        "\n": tokenizer["model"]["vocab"].pop("Ċ"),
    }
    path.write_text(json.dumps(tokenizer))
    model = see(tmp_path)
    assert len(model.tokenizer.encode("Q")) == 2
    assert "user\n<img>#</img>\nQ<img>R<" in shown(
        await sent({"messages": [HELLO, user(part(SQUARE), "Q<img>R")]}), model
    )


async def test_the_other_apis_give_the_prompt_and_tiles_of_a_chat(client, engine, see, sent):
    see()
    url, call = data_url(WIDE), {"name": "f", "arguments": "{}"}
    chat = [
        user(part(WIDE), "A"),
        {"role": "assistant", "tool_calls": [{"id": "a", "function": call}]},
        {"role": "tool", "tool_call_id": "a", "content": [part(WIDE)]},
    ]
    wanted = await sent({"messages": chat})
    picture = {"type": "input_image", "image_url": url}
    items = [
        {"role": "user", "content": [picture, {"type": "input_text", "text": "A"}]},
        {"type": "function_call", "call_id": "a", **call},
        {"type": "function_call_output", "call_id": "a", "output": [picture]},
    ]
    picture = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": url.split(",")[1]},
    }
    messages = [
        {"role": "user", "content": [picture, {"type": "text", "text": "A"}]},
        {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]},
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [picture]}]},
    ]
    for route, counter, body in [
        ("/v1/responses", "input_tokens", {"input": items}),
        ("/v1/messages", "count_tokens", {"messages": messages, "max_tokens": 1}),
    ]:
        assert (await client.session.post(route, json=body)).status == 200
        got = engine.started.get_nowait().request
        assert got.prompt == wanted.prompt and len(got.tiles) == len(wanted.tiles) > 2
        counted = await (await client.session.post(f"{route}/{counter}", json=body)).json()
        assert counted["input_tokens"] == len(wanted.prompt)
