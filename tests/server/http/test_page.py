"""The chat page in headless Chromium, on the real routes and an engine that says what it is told."""

import asyncio
import json
import sys

import pytest
from aiohttp import web

from nybble.server.engine.ipc.messages import Output, Stats, Token
from nybble.server.generate.inputs import InputProcessor
from nybble.server.generate.llm import AsyncLLM
from nybble.server.http.access import Access
from nybble.server.http.listener import listen, url_of
from nybble.server.images.reading import MAX_SIDE
from nybble.server.page import files
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.browser import ENTER, ESCAPE, RELEASE, SHIFT, TAB, chromium
from support.drawings import noise, saved

DONE = "$('[aria-busy=false]') && !$('[aria-busy=true]')"
FIGURES, NO_FIGURES = "$$('dd').map((each) => each.textContent).join('')", "\N{EN DASH}" * 4
FRAMES = "new Promise((done) => requestAnimationFrame(() => requestAnimationFrame(done)))"
DOWN, UP = "pointerDown", "pointerUp"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
async def page(browser, client):
    await browser.devtools("Emulation.setDeviceMetricsOverride", **screen(1000, 700))
    await browser.open("about:blank")  # the last test's page still polls its server, which has gone
    await browser.errors()
    await browser.open(client.url)
    await browser.until("$('#model').textContent != 'Connecting…'")
    yield browser
    await browser.value(
        "[onpagehide = document.onvisibilitychange = null, localStorage.clear(), sessionStorage.clear()]"
    )


@pytest.fixture
async def seeing(page, client, engine, tmp_path):
    """The page, before a model that takes images."""
    assert await page.value("$('#attach').hidden")
    client.server.llm = AsyncLLM(
        ["tiny"], InputProcessor(write_vision_checkpoint(tmp_path, "internvl_chat")), engine
    )
    await page.open(client.url)
    await page.until("!$('#attach').hidden")
    return page


@pytest.fixture
async def proxy():
    """The page at /a/ and at /b/, before an API that never answers. Its address, and the calls' headers."""
    calls = asyncio.Queue()

    async def serve(request):
        if (path := request.path[len("/a") :]) in files.PAGE_ROUTES:
            return await files._send(request.clone(rel_url=path))
        calls.put_nowait(request.headers)
        return await asyncio.Future()

    runner = web.ServerRunner(web.Server(serve, handler_cancellation=True), shutdown_timeout=0.01)
    await runner.setup()
    with listen("127.0.0.1", 0) as listener:
        await web.SockSite(runner, listener).start()
        yield url_of(listener), calls
        await runner.cleanup()


async def ask(page, text):
    await page.type("#message", text + ENTER)
    await page.until(DONE)


async def drawn(page, markdown, selector, what="node.textContent"):
    script = f"""import('./page/markdown.js').then((module) => {{
        const answer = document.createElement('div');
        module.render(answer, {json.dumps(markdown)});
        return [...answer.querySelectorAll('{selector}')].map((node) => {what});
    }})"""
    return await page.value(script)


def screen(width, height):
    return {"width": width, "height": height, "deviceScaleFactor": 1, "mobile": width < 600}


def say_more(generation, text, finish=None):
    generation.outputs.put_nowait(Output(0, tuple(Token(byte, -1.0) for byte in text), finish=finish))


def prompt_of(generation, model):
    return b"".join(model.tokenizer.vocabulary.pieces[token] for token in generation.request.prompt).decode()


async def test_a_conversation_by_keyboard_alone(page, engine, model):
    assert await page.value("[$('#model').textContent, document.activeElement.id]") == ["tiny", "message"]
    engine.say("北京".encode(), finish=None)
    engine.stats = Stats(kv_usage=0.125)
    await page.type("#message", f"one{SHIFT}{ENTER}{RELEASE}two{ENTER}")
    first = await engine.started.get()
    await page.until("$('.answer').textContent == '北京' && $('#pool').textContent == '12.5%'")
    say_more(first, b" and more")
    await page.until("$('.answer').textContent == '北京 and more' && parseFloat($('#speed').textContent) > 0")
    assert await page.value("$('#context').textContent") == f"{len(first.request.prompt) + 15} / 20,000"

    await page.type("#message", f"three{ENTER}{ESCAPE}")  # Enter waits while a reply runs
    await first.cancelled.wait()
    await page.until("$('.note')?.textContent == 'Stopped.'")
    engine.say(b"ok", "stop")
    await page.type("#message", TAB)
    assert await page.value("document.activeElement.textContent") == "Send"
    await page.type("#send", ENTER)
    turns = [("user", "one\ntwo"), ("assistant", "北京 and more"), ("user", "three")]
    wanted = "".join(f"<|im_start|>{role}\n{text}<|im_end|>\n" for role, text in turns)
    assert prompt_of(await engine.started.get(), model) == wanted + "<|im_start|>assistant\n"

    await page.until(DONE)
    await page.type("#clear", ENTER)
    await page.type("#message", f"four{ENTER}")
    assert prompt_of(await engine.started.get(), model).startswith("<|im_start|>user\nfour")
    assert await page.errors() == []


async def test_markdown_is_drawn_and_html_is_not(page, client, engine):
    markup = '<b id="made">x</b><img src="/missing"> [link](/missing) ![image](/missing) &amp;'
    code = "if a < b:\n\n    print('<i>', 2 * 3 * 4)"
    text = f"# Title\n{markup}\n\n3. **bold** `<u>`\n4. *it*\n\n|a|b|\n|-|-|\n|1|<s>|\n\n```py<hr>\n{code}"
    engine.say(text.encode(), together=8)
    await page.type("#message", f"<b>me</b>{ENTER}")
    await page.until(DONE)
    shown = await page.value("$$('.answer :not(:has(*))').map((node) => [node.localName, node.textContent])")
    assert shown == [
        *(["h3", "Title"], ["p", markup], ["strong", "bold"], ["code", "<u>"], ["em", "it"]),
        *(["th", "a"], ["th", "b"], ["td", "1"], ["td", "<s>"]),
        *(["span", "py<hr>"], ["button", "Copy"], ["code", code]),
    ]
    assert await page.value("[$('ol').start, $('.user').textContent]") == [3, "<b>me</b>"]
    loaded = await page.value("performance.getEntriesByType('resource').map((entry) => entry.name)")
    assert loaded and all(name.startswith(client.url) and "missing" not in name for name in loaded)
    assert await page.errors() == []
    with pytest.raises(RuntimeError, match="TrustedHTML"):  # the policy is in force
        await page.value("$('.answer').innerHTML = 'text'")


@pytest.mark.parametrize("access", [Access(["secret"])])
async def test_the_key_and_the_settings(page, client, engine, model):
    asking = await page.value("[$('#problem').textContent, document.activeElement.id]")
    assert asking == ["This server needs an API key.", "key"]
    await page.type("#message", f"hello{ENTER}")
    await page.until("$('#message').value == 'hello' && !$('article')")  # given back, to be sent again

    await page.type("#key", "secret")
    for name, value in {"system": "Be brief.", "temperature": "0.5", "top_k": "7", "max_tokens": "9"}.items():
        await page.type(f"[name={name}]", value)
    await page.open(client.url)  # and all of that is remembered
    await page.type("#message", f"hello{ENTER}")
    generation = await engine.started.get()
    sampling = generation.request.sampling
    assert (sampling.temperature, sampling.top_k, sampling.top_p, generation.request.max_tokens) == (
        0.5,
        7,
        1,
        9,
    )
    assert prompt_of(generation, model).startswith("<|im_start|>system\nBe brief.<|im_end|>")
    await page.until(DONE)
    assert await page.value("[$('#problem').hidden, JSON.stringify(localStorage).includes('secret')]") == [
        True,
        False,
    ]


async def test_on_a_phone_nothing_overflows_and_a_failure_keeps_the_text(page, engine):
    await page.devtools("Emulation.setDeviceMetricsOverride", **screen(320, 568))
    engine.say(b"w" * 200 + b"\n```\n" + b"x" * 200, "error", together=8, error="the card <b>fell</b> off")
    await page.type("#message", "y" * 40)
    await page.click("#send")
    await page.until(DONE)
    assert await page.value("$('#problem').textContent") == "the card <b>fell</b> off"
    assert await page.value("$('pre').textContent") == "x" * 200
    await page.click("#toggle")
    await page.value("$('#speed').textContent = '1234567.8 tok/s'")  # as chunks that arrive together can give
    boxes = await page.value(
        "$$('header *, footer *, article, #settings').map((n) => n.getBoundingClientRect())"
    )
    assert all(box["left"] >= 0 and box["right"] <= 320 for box in boxes)
    assert await page.value("$('#send').getBoundingClientRect().bottom") <= 568
    assert await page.value("$('#scroller').scrollWidth") <= 320


@pytest.mark.parametrize("access", [Access(["secret"])])
async def test_serve_gradio_puts_the_page_in_front_of_a_server(browser, client, engine):
    words = ["serve", "gradio", client.url, "--server_port", "0"]
    process = await asyncio.create_subprocess_exec(sys.executable, "-m", "nybble", *words, stderr=-1)
    try:
        address = (await process.stderr.readline()).decode().split()[-1]
        assert address.startswith("http://127.0.0.1:") and address != client.url
        await browser.open(address)
        await browser.until("document.activeElement.id == 'key'")
        await browser.type("#key", "secret")
        engine.say(b"through", finish=None)
        await browser.type("#message", f"hello{ENTER}")
        await browser.until("$('.answer')?.textContent == 'through'")
        await browser.click("#send")  # which now says Stop
        await (await engine.started.get()).cancelled.wait()
    finally:
        process.terminate()
        assert await process.wait() == 0


async def test_images_are_chosen_pasted_and_dropped(page, seeing, engine, tmp_path):
    images = [noise(56, 56, seed) for seed in "abcd"]

    async def give(event, data, kind="image/png"):
        await page.value(
            f"""(() => {{
                const given = new DataTransfer();
                given.items.add(new File([new Uint8Array({list(data)})], "<b>.png", {{ type: "{kind}" }}));
                $("#message").dispatchEvent(new {event}: given, bubbles: true }}));
            }})()"""
        )

    paste, drop = "ClipboardEvent('paste', { clipboardData", "DragEvent('drop', { dataTransfer"
    images[0].save(tmp_path / "a.png")
    await page.type("#files", str(tmp_path / "a.png"))
    for count, event in enumerate((paste, drop, drop), 1):
        await page.until(f"$$('#attached img').length == {count}")
        await give(event, saved(images[count]))
    await page.until("$$('#attached img').length == 4")
    await give(drop, b"text", "text/plain")
    await page.until("$('#problem').textContent == '<b>.png is not a JPEG, PNG, WebP or GIF.'")
    await page.click("#attached li:nth-child(3) button")
    for text in ("", "And then?"):  # images are a message by themselves, and stay in the conversation
        await page.type("#message", text + ENTER)
        tiles = (await engine.started.get()).request.tiles
        assert [tile.pixels for tile in tiles] == [images[n].tobytes() for n in (0, 1, 3)]
        await page.until(DONE)
    assert await page.value("$$('img').map((each) => each.closest('.user') && each.naturalWidth)") == [56] * 3
    assert await page.errors() == []

    await give(paste, saved(images[0])[:-100])
    await page.until("$('#problem').textContent == '<b>.png is damaged or cut short.' && !$('#attached img')")


async def test_a_bad_image_is_named(page, seeing, tmp_path):
    (tmp_path / "fake.png").write_text("just some notes")
    (tmp_path / "empty.jpg").touch()
    (tmp_path / "real.txt").write_bytes(saved(noise(56, 56, "a")))
    await page.type(
        "#files", "\n".join(str(tmp_path / name) for name in ("fake.png", "empty.jpg", "real.txt"))
    )
    await page.until("!$('#problem').hidden")
    refusals = [f"{name} is not a JPEG, PNG, WebP or GIF." for name in ("fake.png", "empty.jpg")]
    assert await page.value("$('#problem').innerText") == "\n".join(refusals)
    assert await page.value("$$('#attached img').map((each) => each.alt)") == ["real.txt"]

    noise(MAX_SIDE + 1, 1, "a").save(tmp_path / "long.png")  # which only the server refuses
    await page.type("#files", str(tmp_path / "long.png"))
    await page.until("$$('#attached img').length == 2")
    await page.type("#message", ENTER)
    await page.until("!$('#problem').hidden")
    assert (await page.value("$('#problem').textContent")).startswith(f"long.png is {MAX_SIDE + 1:,} x 1")


@pytest.mark.parametrize("access", [Access(["secret"])])
async def test_a_wrong_key_is_said_to_be_wrong(page):
    await page.type("#key", f"secre{ENTER}")
    await page.until("$('#problem').textContent != 'This server needs an API key.'")
    assert await page.value("$('#problem').textContent") == "The server does not accept this API key."
    await page.type("#key", f"t{ENTER}")
    await page.until("$('#problem').hidden && $('#model').textContent == 'tiny'")


async def test_stars_that_are_not_emphasis_survive(page):
    literal = [
        *("2**3 + 4**2 = 24", "长*宽*高", "长**2 + 宽**2", "*.py,*.js", "*.tar.*"),
        *("f(*args, **kwargs) and g(**opts)", "f(**a)**2 and (*p)*(*q)", "a * b * c, a*(b+c)*d, x ** y ** z"),
        *("int *a, *b; char **argv, **envp", "SELECT COUNT(*), MAX(*)", r"C:\*.txt or \(a*b*c\)"),
        *("/* note */", ">>> 1 + 1", ">= 3", "*.*", "5%*3*(2)", "4**(1/2)**2", "[*a, *b]", "__init__"),
        "**/*.py and src/**/test/**",
    ]  # fmt: skip
    assert await drawn(page, "\n\n".join(literal), "*") == literal
    emphasis = {
        "**Note:** 2**3": ["Note:"],
        "这是**重点**内容": ["重点"],
        "**2 * 3 = 2**1 * 3**.": ["2 * 3 = 2**1 * 3"],
        "*args are *special*, (*very*)": ["special", "very"],
        "**a *b* `c**`** ***d***": ["a b c**", "b", "d", "d"],
    }
    for text, phrases in emphasis.items():
        assert await drawn(page, text, "em, strong") == phrases


async def test_a_reply_is_copied_as_it_was_written(page, client, engine):
    text = "# Sum\n**2**3** and\n\n```\ncode\n```"
    engine.say(text.encode(), together=8)
    await ask(page, "hello")
    await page.devtools(
        "Browser.grantPermissions", permissions=["clipboardReadWrite", "clipboardSanitizedWrite"]
    )
    await page.click("article > .copy")
    await page.until("$('article > .copy').textContent == 'Copied'")
    assert await page.value("(window.board = navigator.clipboard).readText()") == text
    await page.value("delete Navigator.prototype.clipboard")  # as over plain HTTP
    await page.click("figure .copy")
    assert await page.value("board.readText()") == "code"


async def test_lists_and_tables_are_as_written(page):
    item = "[node.firstChild.data, node.value, node.parentNode.localName, node.matches('li li')]"
    steps = [["mix", 1, "ol", False], ["bake", 2, "ol", False], ["eat", 7, "ol", False]]
    for indent, gap in [("", "\n"), ("   ", "\n"), ("\t", "\n\n")]:
        text = gap.join(["1. mix", f"{indent}- eggs", f"{indent}- milk", "2. bake", "7. eat"])
        bullets = [[name, 0, "ul", bool(indent)] for name in ("eggs", "milk")]
        assert await drawn(page, text, "li", item) == [steps[0], *bullets, *steps[1:]]
    table = "| x | y |\n|-|-|\n| a \\| b | `c | d` |\n| | `e \\| f`"
    assert await drawn(page, table, "td") == ["a | b", "c | d", "", "e | f"]


async def test_a_number_is_read_as_it_was_meant_or_refused(page, engine):
    await page.click("#toggle")
    await page.type("[name=temperature]", "0,7")
    await ask(page, "hello")
    assert engine.started.get_nowait().request.sampling.temperature == 0.7
    for name, text in [("max_tokens", "1,000"), ("top_p", "1,5"), ("seed", "9" * 17), ("top_k", "ten")]:
        await page.type(f"[name={name}]", text)
        await page.type("#message", f"again{ENTER}")
        field = await page.value("[document.activeElement.name, document.activeElement.validationMessage]")
        assert field[0] == name and field[1].startswith("Enter a") and engine.started.empty()
        await page.value("document.activeElement.value = ''")


async def test_a_message_to_a_hung_server_can_be_taken_back(browser, proxy):
    await browser.open(f"{proxy[0]}/a/")
    await browser.type("#message", "hello")
    for button in ("#send", "#clear", None):
        await browser.type("#message", ENTER)
        await browser.until("$('#send').textContent == 'Stop'")
        await (browser.click(button) if button else browser.type("#message", ESCAPE))
        await browser.until("$('#send').textContent == 'Send'")
        assert await browser.value("[$('#message').value, $$('article').length]") == ["hello", 0]


async def test_servers_behind_one_proxy_share_no_key_or_text(browser, proxy):
    url, calls = proxy
    await browser.open(f"{url}/a/")
    await calls.get()
    await browser.click("#toggle")
    await browser.type("#message", "private")
    await browser.value("[$('#key').value = 'secret', $('#key').dispatchEvent(new Event('input'))]")
    for prefix, key, draft in [("b", None, ""), ("a", "Bearer secret", "private")]:
        await browser.open(f"{url}/{prefix}/")
        assert (await calls.get()).get("Authorization") == key
        assert await browser.value("$('#message').value") == draft


async def test_a_double_click_is_one_action(page, engine):
    state = "[$('#send').textContent, $('#message').value, $$('.user').length]"
    engine.say(b"so", finish=None)
    await page.type("#message", "one")
    await page.mouse("#send", DOWN, UP, DOWN, UP)
    await page.until("$('.answer')?.textContent == 'so' || $('#message').value")
    assert await page.value(state) == ["Stop", "", 1]
    await page.type("#message", "draft")
    await page.mouse("#message", DOWN, UP)  # or the next would count as the third click
    await page.mouse("#send", DOWN, UP, DOWN, UP)
    await page.until("$('.note')")
    assert await page.value(state) == ["Send", "draft", 1]


async def test_a_stop_that_comes_too_late_does_not_send_the_draft(page, engine):
    engine.say(b"so", finish=None)
    await page.type("#message", f"one{ENTER}draft")
    generation = await engine.started.get()
    await page.mouse("#send", DOWN)
    say_more(generation, b".", "stop")
    await page.until(DONE)
    await page.mouse("#send", UP)
    assert await page.value("[$('#message').value, $$('.user').length]") == ["draft", 1]


async def test_old_figures_and_errors_clear(page, client, engine):
    engine.say(b"so", "error", error="the card fell off")
    await ask(page, "one")
    assert await page.value(FIGURES) != NO_FIGURES
    await page.click("#clear")
    assert await page.value(f"[{FIGURES}, $('#problem').hidden]") == [NO_FIGURES, True]

    engine.say(b"so")
    await ask(page, "two")
    llm, client.server.llm = client.server.llm, None  # as while it restarts
    await page.type("#message", f"three{ENTER}")
    await page.until("!$('#problem').hidden")
    client.server.llm = llm
    await page.until("$('#problem').hidden")
    assert await page.value(f"[{FIGURES}, $('#message').value]") == [NO_FIGURES, "three"]

    await ask(page, "")
    llm.created += 1  # it restarted while the user was in another window
    await page.value("dispatchEvent(new Event('focus'))")
    await page.until(f"{FIGURES} == '{NO_FIGURES}'")


async def test_the_view_follows_a_reply_until_the_user_scrolls_up(page, engine):
    engine.say(b"line\n" * 60, finish=None, together=300)
    await page.type("#message", f"one{ENTER}")
    generation = await engine.started.get()

    async def distance_after(word):
        say_more(generation, b"line\n" * 9 + word.encode())
        await page.until(f"$('.answer').textContent.endsWith('{word}')")
        await page.value(FRAMES)
        return await page.value(
            "(view => view.scrollHeight - view.scrollTop - view.clientHeight)($('#scroller'))"
        )

    assert await distance_after("first") < 2
    await page.type("#message", SHIFT + ENTER * 8 + RELEASE)
    assert await distance_after("second") < 2
    await page.value(f"($('#scroller').scrollTop = 0, {FRAMES})")
    assert await distance_after("third") > 500 and await page.value("$('#scroller').scrollTop") == 0


async def test_a_reload_keeps_the_conversation_and_the_draft_in_this_tab_alone(page, client, engine, model):
    engine.say(b"<i>**first**</i>", "stop")
    await ask(page, "<b>one")
    engine.say(b"half", finish=None)
    await page.type("#message", f"two{ENTER}draft")
    await page.until("$$('.answer')[1].textContent == 'half'")
    await page.reload()
    shown = await page.value("$$('.user, .answer, .note').map((node) => node.textContent)")
    assert shown == ["<b>one", "<i>**first**</i>", "two", "half", "Cut short."]
    assert await page.value("indexedDB.databases().then((all) => all.length + localStorage.length)") == 0

    engine.say(b"", finish=None)
    await page.type("#message", ENTER)
    *_, last = [await engine.started.get() for _ in range(3)]
    turns = zip(["user", "assistant"] * 3, [*shown[:4], "draft"], strict=False)
    assert prompt_of(last, model).startswith("".join(f"<|im_start|>{r}\n{t}<|im_end|>\n" for r, t in turns))
    await page.reload()  # before any reply, so the message comes back
    assert await page.value("[$('#message').value, $$('.user').length]") == ["draft", 2]
    await page.click("#clear")
    assert "first" not in await page.value("JSON.stringify(sessionStorage)")


async def test_a_reload_keeps_the_images_that_fit_and_names_the_rest(page, seeing, engine, tmp_path):
    images = {
        "old.png": noise(200, 200, "a"),
        "large.png": noise(1600, 100, "b"),
        "new.png": noise(56, 56, "c"),
    }
    for name, image in images.items():
        image.save(tmp_path / name)
        await page.type("#files", str(tmp_path / name))
        await page.until(f"$('#attached img[alt=\"{name}\"]')")
        if name != "new.png":
            await ask(page, name)
    state = "[$$('img').map((each) => each.naturalWidth), $$('.user .note').map((each) => each.textContent)]"
    smaller = "large.png was made smaller to last over the reload."
    await page.reload()
    await page.until("$$('img').every((each) => each.complete)")
    assert await page.value(state) == [[200, 1280, 56], [smaller]]

    await page.value("sessionStorage.rest = 'x'.repeat(5 * 2 ** 20 - JSON.stringify(sessionStorage).length)")
    await page.type("#message", "y" * 200)  # for which there is no room now
    await page.reload()
    await page.until("$$('img').every((each) => each.complete)")
    assert await page.value(state) == [
        [1280, 56],
        ["old.png was lost in the reload, for lack of room.", smaller],
    ]
    await ask(page, "")
    *_, last = [engine.started.get_nowait() for _ in range(3)]
    assert last.request.tiles[-1].pixels == images["new.png"].tobytes()


async def test_an_adapter_is_chosen_from_a_menu_and_is_never_swapped_for_the_base(page, client, engine):
    assert await page.value("$('#adapter').hidden")
    base = client.server.llm
    client.server.llm = AsyncLLM(base.names, base.processor, engine, adapters=["sql", "poet"])
    await page.open(client.url)
    await page.until("$('#adapter').options.length == 3 && !$('#adapter').hidden")
    await page.value("[$('#adapter').value = 'poet', $('#adapter').dispatchEvent(new Event('change'))]")
    await page.open(client.url)
    await page.until("$('#adapter').value == 'poet'")
    await page.type("#message", "Hi" + ENTER)
    assert (await engine.started.get()).request.adapter == 1
    await page.until(DONE)
    client.server.llm = base
    await page.type("#message", "Hi" + ENTER)
    await page.until("$('#problem').textContent.includes('poet')")
    assert engine.started.empty()
