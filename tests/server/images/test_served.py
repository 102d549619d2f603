"""Images all the way to a real engine, through `nybble serve` and `pipeline`."""

import subprocess
import sys
import threading
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer

import pytest
from PIL import Image

from nybble import (
    IMAGE_TOKEN,
    GenerationConfig,
    NybbleError,
    VisionConfig,
    encode_image_base64,
    load_image,
    pipeline,
)
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from support.drawings import data_url, noise, part, saved, user
from support.served import served

FIRST, SECOND = noise(112, 56), noise(112, 56, "other")
SHORT = GenerationConfig(max_new_tokens=2, logprobs=1, ignore_eos=True)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = write_vision_checkpoint(tmp_path_factory.mktemp("model"), "internvl_chat", system_message="S")
    FIRST.save(folder / "first one.png")
    return folder


@pytest.fixture(scope="module")
def host(folder):
    """A web server for that folder."""
    with (
        ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=folder)) as server,
        pytest.MonkeyPatch.context() as patch,
    ):
        patch.setenv("no_proxy", "*")
        threading.Thread(target=server.serve_forever, args=(0.05,)).start()
        yield f"127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture(scope="module")
def pipe(folder):
    with pipeline(folder, device="cpu", vision_config=VisionConfig(max_batch_size=16)) as pipe:
        yield pipe


def score(response):
    return response.input_token_len, pytest.approx(response.logprobs[0][response.token_ids[0]], abs=1e-4)


def test_the_prefix_cache_knows_an_image_by_its_pixels(folder, host):
    def ask(image):
        messages = [user(part(image), "Q" * 200)]
        reply = server.post(
            "/v1/chat/completions", messages=messages, max_tokens=1, temperature=0, logprobs=True
        )
        cached = reply["usage"]["prompt_tokens_details"]["cached_tokens"]
        return cached, reply["choices"][0]["logprobs"]["content"][0]["logprob"]

    nearly = FIRST.copy()
    nearly.putpixel((111, 55), (0, 0, 0))
    with served(folder, "--device", "cpu", "--allowed-media-domains", host) as server:
        first, second = ask(FIRST), ask(SECOND)
        assert (first[0], second[0], ask(nearly)[0]) == (0, 0, 0)
        assert abs(first[1] - second[1]) > 1e-3
        for same in (FIRST, saved(FIRST, "WEBP", lossless=True), f"http://{host}/first%20one.png"):
            assert ask(same) == (192, pytest.approx(first[1], abs=1e-4))


def test_every_form_of_a_prompt_gives_one_answer(pipe, folder, host):
    path, url = folder / "first one.png", f"http://{host}/first%20one.png"
    expected = score(pipe([user(part(FIRST), "Q")], SHORT))
    with Image.open(path) as unloaded:
        sources = [FIRST, unloaded, path, str(path), path.as_uri(), url, data_url(FIRST), saved(FIRST)]
        assert [score(each) for each in pipe([("Q", source) for source in sources], SHORT)] == [expected] * 8
        assert {load_image(source).tobytes() for source in sources} == {FIRST.tobytes()}
    for prompt in [
        ("Q", str(path)),
        ("Q", [FIRST]),
        (FIRST, "Q"),
        [user({"type": "image_url", "image_url": {"url": path}}, "Q")],
        [user(part(f"data:image/png;base64,{encode_image_base64(path)}"), "Q")],
        [user({"type": "image_data", "image_data": {"data": FIRST}}, "Q")],
        [user(f"{IMAGE_TOKEN}\nQ", part(FIRST))],
    ]:
        assert score(pipe(prompt, SHORT)) == expected
    assert score(pipe(("Q", SECOND), SHORT)) != expected
    assert pipe([user(part(FIRST, max_dynamic_patch=1), "Q")], SHORT).input_token_len == expected[0] - 2 * 4


def test_a_string_in_a_message_gets_the_servers_rules(pipe, folder, host):
    path, url = folder / "first one.png", f"http://{host}/first%20one.png"
    for source, words in [
        (str(path), "pathlib.Path"),
        (path.as_uri(), "pathlib.Path"),
        (url, "does not list"),
    ]:
        for each in (
            part(source),
            {"type": "image_url", "image_url": source},
            {"type": "image_data", "image_data": {"data": source}},
        ):
            with pytest.raises(NybbleError, match=words):
                pipe([user(each, "Q")], SHORT)
            with pytest.raises(NybbleError, match=words):
                pipe.chat([each], gen_config=SHORT)
    with pipeline(folder, device="cpu", allowed_media_domains=[host]) as listed:
        assert score(listed([user(part(url), "Q")], SHORT)) == score(listed(("Q", path), SHORT))
        with pytest.raises(NybbleError, match="does not list"):
            listed(("Q", url.replace("127.0.0.1", "localhost")), SHORT)


def test_images_go_where_the_prompt_says_and_last_through_a_chat(pipe):
    placed = pipe((f"A{IMAGE_TOKEN}B{IMAGE_TOKEN}C", [FIRST, SECOND]), SHORT)
    assert score(placed) == score(pipe([user("A", part(FIRST), "B", part(SECOND), "C")], SHORT))
    assert score(placed) != score(pipe([user("A", part(SECOND), "B", part(FIRST), "C")], SHORT))
    session = pipe.chat(("Q", FIRST), gen_config=SHORT)
    messages = [user(part(FIRST), "Q"), {"role": "assistant", "content": session.response.text}, user("R")]
    assert score(pipe.chat("R", session, SHORT).response) == score(pipe(messages, SHORT))


def test_bad_prompts(pipe, folder):
    for prompt, words in [
        (["fine", ("Q", folder / "missing.png")], "prompt 1: Image 1 cannot be read from .*No such file"),
        (("Q", [FIRST, folder / "config.json"]), "Image 2 is not a JPEG"),
        (("Q", saved(FIRST)[:-100]), "cut short"),
        (("Q", 3), "not int"),
        (("Q", Image.new("RGB", (0, 3))), "has no pixels"),
        ((IMAGE_TOKEN * 2, FIRST), "2 of <IMAGE_TOKEN> and 1 images"),
    ]:
        with pytest.raises(NybbleError, match=words):
            pipe(prompt)
    with pytest.raises(NybbleError, match="the image cannot be read"):
        load_image(folder)


TEXT_ONLY = """
import sys, nybble, nybble.tools.serve, nybble.server.api.routes
with nybble.pipeline(sys.argv[1], device="cpu", vision_config=nybble.VisionConfig()) as pipe:
    assert len(pipe(("two", "prompts"), nybble.GenerationConfig(max_new_tokens=1))) == 2
for_images = ("PIL", "nybble.server.images", "nybble.models.vision")
print([name for name in sys.modules if name.startswith(for_images)])
"""


def test_a_text_model_imports_nothing_for_images(tmp_path):
    command = [sys.executable, "-c", TEXT_ONLY, write_checkpoint(tmp_path)]
    assert subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout == "[]\n"
