"""Images for tests: noise, files and data URLs, and a few scenes that a real model can describe."""

import base64
import hashlib
from io import BytesIO

from PIL import Image, ImageDraw, ImageFont


def noise(width, height, seed=""):
    data = hashlib.shake_128(f"{width} {height}{seed}".encode()).digest(3 * width * height)
    return Image.frombytes("RGB", (width, height), data)


def saved(image, kind="PNG", **options):
    image.save(file := BytesIO(), kind, **options)
    return file.getvalue()


def data_url(image):
    data = image if isinstance(image, bytes) else saved(image)
    return "data:image/png;base64," + base64.b64encode(data).decode()


def part(image, **fields):
    url = image if isinstance(image, str) else data_url(image)
    return {"type": "image_url", "image_url": {"url": url, **fields}}


def user(*parts):
    content = [{"type": "text", "text": each} if isinstance(each, str) else each for each in parts]
    return {"role": "user", "content": content}


def _canvas(size, colour):
    return (image := Image.new("RGB", size, colour)), ImageDraw.Draw(image)


def circle():
    image, pen = _canvas((400, 400), "white")
    pen.ellipse((80, 80, 320, 320), "red")
    return image


def triangle():
    image, pen = _canvas((300, 260), "yellow")
    pen.polygon([(150, 30), (270, 230), (30, 230)], "blue")
    return image


def sign():
    image, pen = _canvas((800, 200), "darkgreen")
    pen.text((400, 100), "OPEN 24 HOURS", "white", ImageFont.load_default(90), anchor="mm")
    return image


def traffic_light():
    image, pen = _canvas((150, 600), "skyblue")
    pen.rectangle((65, 380, 85, 600), "grey")
    pen.rounded_rectangle((15, 30, 135, 390), 20, "black")
    for top, colour in ((50, "red"), (165, "yellow"), (280, "lime")):
        pen.ellipse((30, top, 120, top + 90), colour)
    return image


def house():
    image, pen = _canvas((640, 320), "skyblue")
    pen.rectangle((0, 250, 640, 320), "green")
    pen.ellipse((520, 20, 600, 100), "yellow")
    pen.rectangle((200, 140, 380, 270), "white")
    pen.polygon([(180, 140), (290, 50), (400, 140)], "red")
    pen.rectangle((270, 200, 310, 270), "brown")
    for left in (220, 330):
        pen.rectangle((left, 165, left + 32, 197), "blue")
    return image


def questions():
    """Conversations by name. An image in low detail is one tile, which saves seconds on a CPU."""
    red, blue = part(circle(), detail="low"), part(triangle(), detail="low")
    said = {"role": "assistant", "content": "A red circle."}
    return {
        "circle": [user(red, "What shape and colour is this?")],
        "text first": [user("Describe this picture.", blue)],
        "two turns": [user(red, "What is this?"), said, user(blue, "And what is this?")],
        "sign": [user(part(sign()), "What does the sign say?")],
        "traffic light": [user(part(traffic_light()), "What is in this picture?")],
        "house": [user(part(house()), "Describe this picture in one sentence.")],
        "no image": [{"role": "user", "content": "What is the capital of France?"}],
    }
