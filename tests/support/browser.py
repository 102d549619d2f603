"""Headless Chromium, through the WebDriver protocol that chromedriver speaks on loopback."""

import asyncio
import json
import os
import re
import shutil
import signal
import subprocess
import tempfile
import urllib.error
import urllib.request
from contextlib import contextmanager

import pytest

from .served import DIRECT

PATIENCE_SECONDS = 120  # bounds a hang
ENTER, SHIFT, TAB, ESCAPE, RELEASE = "\ue007", "\ue008", "\ue004", "\ue00c", "\ue000"
ELEMENT = "element-6066-11e4-a52e-4f735466cecf"  # WebDriver's key for a reference to one
FLAGS = [
    "--headless=new",
    "--no-sandbox",  # which cannot start as root, and the page is our own
    "--disable-gpu",
    "--disable-software-rasterizer",
    "--disable-dev-shm-usage",
    "--disable-extensions",
    "--disable-site-isolation-trials",  # or each test's port would get a new renderer
    "--renderer-process-limit=1",
    "--force-prefers-reduced-motion",
    "--no-proxy-server",
    "--disable-background-networking",
    "--disable-component-update",
    "--host-resolver-rules=MAP * ~NOTFOUND, EXCLUDE 127.0.0.1",
]


def _call(method, url, body=None):
    data = None if body is None else json.dumps(body).encode()
    try:
        with DIRECT.open(urllib.request.Request(url, data, method=method), timeout=PATIENCE_SECONDS) as reply:
            return json.load(reply)["value"]
    except urllib.error.HTTPError as error:
        raise RuntimeError(json.load(error)["value"]["message"]) from None


class Browser:
    """Its calls wait in a thread, since the server under test may run on the caller's loop."""

    def __init__(self, session):
        self._session = session

    async def call(self, route, body=None):
        return await asyncio.to_thread(_call, "GET" if body is None else "POST", self._session + route, body)

    async def open(self, url):
        await self.call("/url", {"url": url})

    async def value(self, expression):
        """`$` and `$$` select one element and an array of them."""
        names = "const $ = (s) => document.querySelector(s), $$ = (s) => [...document.querySelectorAll(s)];"
        return await self.call("/execute/sync", {"script": f"{names} return {expression}", "args": []})

    async def until(self, expression):
        """The page does the waiting, which costs far less than asking it again and again."""
        await self.value(
            f"new Promise(function look(done) {{ ({expression}) ? done() : setTimeout(look, 30, done) }})"
        )

    async def click(self, selector):
        await self.call(f"/element/{await self._find(selector)}/click", {})

    async def mouse(self, selector, *actions):
        """Moves to the element, and then makes each "pointerDown" or "pointerUp" there."""
        move = {"type": "pointerMove", "x": 0, "y": 0, "origin": {ELEMENT: await self._find(selector)}}
        steps = [move, *({"type": action, "button": 0} for action in actions)]
        await self.call("/actions", {"actions": [{"type": "pointer", "id": "mouse", "actions": steps}]})

    async def reload(self):
        await self.call("/refresh", {})

    async def type(self, selector, keys):
        await self.call(f"/element/{await self._find(selector)}/value", {"text": keys})

    async def devtools(self, command, **parameters):
        return await self.call("/goog/cdp/execute", {"cmd": command, "params": parameters})

    async def errors(self):
        """What the console has shown since the last call: exceptions, refusals by policy, failed loads."""
        return [entry["message"] for entry in await self.call("/se/log", {"type": "browser"})]

    async def _find(self, selector):
        (element,) = (await self.call("/element", {"using": "css selector", "value": selector})).values()
        return element


@contextmanager
def chromium():
    if not shutil.which("chromedriver"):
        remedy = "the chat page's tests need Chromium: apt install chromium chromium-driver"
        (pytest.fail if os.environ.get("CI", "").lower() == "true" else pytest.skip)(remedy)
    shell = shutil.which("chromium-headless-shell")  # the same engine, for less CPU time
    options = {"args": FLAGS} | ({"binary": shell} if shell else {})
    settings = {"stdout": subprocess.PIPE, "text": True, "process_group": 0}
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as scratch,
        subprocess.Popen(
            ["chromedriver", "--port=0"], env=os.environ | {"TMPDIR": scratch}, **settings
        ) as driver,
    ):
        try:
            found = (re.search(r"successfully on port (\d+)", line) for line in driver.stdout)
            url = f"http://127.0.0.1:{next(filter(None, found))[1]}/session"
            wanted = {"goog:chromeOptions": options, "goog:loggingPrefs": {"browser": "SEVERE"}}
            wanted["timeouts"] = {"script": PATIENCE_SECONDS * 900}  # in ms, and short of our own limit
            session = f"{url}/{_call('POST', url, {'capabilities': {'alwaysMatch': wanted}})['sessionId']}"
            try:
                yield Browser(session)
            finally:
                _call("DELETE", session)
        finally:
            os.killpg(driver.pid, signal.SIGKILL)  # Debian starts the shell by a script, which it outlives
