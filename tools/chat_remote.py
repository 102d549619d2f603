"""The client behind `nybble chat URL`. It blocks, so that Ctrl-C interrupts it wherever it is."""

from __future__ import annotations

import json
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from .. import NybbleError

CONNECT_SECONDS = 10
MAX_BYTES = 1 << 20  # in a line of a stream, or in any other answer

Json = dict[str, Any]


class Delta(NamedTuple):
    reasoning: str
    text: str
    finish: str | None


def server_root(url: str) -> str:
    """People also give the address that OpenAI's client takes, which ends in /v1."""
    try:
        parts = urlsplit(url)
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.port == 0 or parts.username:
            raise ValueError("expected one such as http://localhost:23333")
    except ValueError as error:
        raise NybbleError(f"{url!r} is not a server's address: {error}") from None
    return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/').removesuffix('/v1')}"


class RemoteModel:
    def __init__(self, url: str, key: str | None, name: str | None) -> None:
        self._root = server_root(url)
        self._headers = {"Content-Type": "application/json"}
        if key:
            if not key.isprintable():
                raise NybbleError("the API key holds a line break or another control character")
            # The key goes as UTF-8, and http.client sends each character of a header as one byte.
            self._headers["Authorization"] = f"Bearer {key}".encode().decode("latin-1")
        with self._call("GET", "/v1/models") as response:
            self.name = name or str(json.loads(response.read(MAX_BYTES))["data"][0]["id"])

    def answer(self, settings: Json, messages: list[Json]) -> Generator[Delta]:
        """Closing this generator closes the connection, which stops the reply."""
        request = json.dumps(settings | {"model": self.name, "messages": messages, "stream": True})
        with self._call("POST", "/v1/chat/completions", request) as response:
            while line := response.readline(MAX_BYTES):
                field, _, data = line.partition(b":")
                if field != b"data":
                    continue
                if data.strip() == b"[DONE]":
                    return
                chunk = json.loads(data)
                if "error" in chunk:
                    raise NybbleError(chunk["error"]["message"])
                for choice in chunk.get("choices", ()):
                    reasoning, text = (choice["delta"].get(key) for key in ("reasoning_content", "content"))
                    yield Delta(reasoning or "", text or "", choice.get("finish_reason"))
        raise NybbleError("the connection closed before the reply ended")

    @contextmanager
    def _call(self, method: str, route: str, body: str | None = None) -> Iterator[HTTPResponse]:
        parts = urlsplit(self._root + route)
        kind = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        try:
            with closing(kind(parts.netloc, timeout=CONNECT_SECONDS)) as connection:
                connection.request(method, parts.path, body, self._headers)
                if body:  # a reply may wait its turn for any time
                    connection.sock.settimeout(None)
                with connection.getresponse() as response:
                    if response.status != 200:
                        raise NybbleError(self._refusal(response))
                    yield response
        except (OSError, HTTPException) as error:
            raise NybbleError(
                f"cannot reach {self._root}: {error}. Is `nybble serve` running there?"
            ) from None
        except (ValueError, LookupError, TypeError, AttributeError, RecursionError):
            raise NybbleError(f"{self._root}{route} does not answer as OpenAI's API does") from None

    def _refusal(self, response: HTTPResponse) -> str:
        if response.status == 401:
            return f"{self._root} needs the right API key: give it with --api-key or NYBBLE_API_KEY"
        try:
            body = json.loads(response.read(MAX_BYTES))
            return str(body.get("error", body)["message"])
        except (ValueError, LookupError, TypeError, AttributeError):
            return f"{self._root} answered {response.status} {response.reason}"
