"""The chat page in headless Chromium, on the real routes and an engine that says what it is told."""

import asyncio
import sys

import pytest

from nybble.models.vision.synthetic import write_vision_checkpoint
from nybble.server.engine.messages import Output, Stats, Token
from nybble.server.http.access import Access
from nybble.server.http.model import Model
from nybble.server.http.service import Service
from support.browser import ENTER, ESCAPE, RELEASE, SHIFT, TAB, chromium
from support.drawings import noise, saved

DONE = "$('[aria-busy=false]') && !$('[aria-busy=true]')"


@pytest.fixture(scope="module")
def browser():
    with chromium() as browser:
        yield browser


@pytest.fixture
async def page(browser, client):
    await browser.devtools("Emulation.setDeviceMetricsOverride", **screen(1000, 700))
    await browser.errors()
    await browser.open(client.url)
    await browser.until("$('#model').textContent != 'Connecting…'")
    yield browser
    await browser.value("[localStorage.clear(), sessionStorage.clear()]")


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


async def test_pictures_are_chosen_pasted_and_dropped(page, client, engine, tmp_path):
    assert await page.value("$('#attach').hidden")
    model = Model(write_vision_checkpoint(tmp_path, "internvl_chat"))
    client.routes.service = Service(["tiny"], model, engine)
    await page.open(client.url)
    await page.until("!$('#attach').hidden")
    pictures = [noise(56, 56, seed) for seed in "abcd"]

    async def give(event, data, kind="image/png"):
        await page.value(
            f"""(() => {{
                const given = new DataTransfer();
                given.items.add(new File([new Uint8Array({list(data)})], "<b>.png", {{ type: "{kind}" }}));
                $("#message").dispatchEvent(new {event}: given, bubbles: true }}));
            }})()"""
        )

    paste, drop = "ClipboardEvent('paste', { clipboardData", "DragEvent('drop', { dataTransfer"
    pictures[0].save(tmp_path / "a.png")
    await page.type("#files", str(tmp_path / "a.png"))
    for count, event in enumerate((paste, drop, drop), 1):
        await page.until(f"$$('#attached img').length == {count}")
        await give(event, saved(pictures[count]))
    await page.until("$$('#attached img').length == 4")
    await give(drop, b"text", "text/plain")
    await page.until("$('#problem').textContent == '<b>.png is not a JPEG, PNG, WebP or GIF.'")
    await page.click("#attached li:nth-child(3) button")
    for text in ("", "And then?"):  # pictures are a message by themselves, and stay in the conversation
        await page.type("#message", text + ENTER)
        views = (await engine.started.get()).request.views
        assert [view.pixels for view in views] == [pictures[n].tobytes() for n in (0, 1, 3)]
        await page.until(DONE)
    assert await page.value("$$('img').map((each) => each.closest('.user') && each.naturalWidth)") == [56] * 3
    assert await page.errors() == []

    await give(paste, saved(pictures[0])[:-100])
    await page.until("$('#attached img')")
    await page.type("#message", ENTER)
    await page.until("$('#problem').textContent.startsWith('Image 4 is corrupt') && $('#attached img')")
