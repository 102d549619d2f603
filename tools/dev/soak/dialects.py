"""A chat through the Responses API or Anthropic's. Its reply is read as a chat's, so one judge serves all."""

from __future__ import annotations

from collections.abc import AsyncIterator, Callable
from typing import Any, Literal, NamedTuple

import msgspec

from ...bench.load_traffic import Json
from .answers import Fault

Api = Literal["completions", "responses", "messages"]
APIS: tuple[Api, ...] = ("completions", "responses", "messages")


class ApiReader(NamedTuple):
    route: str
    body: Callable[[Json], Json]  # from a chat's
    whole: Callable[[Any], Json]
    chunks: Callable[[AsyncIterator[bytes]], AsyncIterator[Json | None]]  # None is the proper end


def _chunk(
    id: str,
    text: str = "",
    reasoning: str = "",
    finish: str | None = None,
    usage: tuple[int, int] | None = None,
) -> Json:
    delta = {"content": text, "reasoning_content": reasoning}
    choice = {"index": 0, "delta": delta, "finish_reason": finish, "logprobs": None}
    counts = usage and dict(zip(("prompt_tokens", "completion_tokens"), usage, strict=True))
    return {"id": id, "choices": [choice], "usage": counts}


def _responses_body(chat: Json) -> Json:
    """It is not stored, or the store's growth would hide a leak."""
    names = {"messages": "input", "max_tokens": "max_output_tokens"}
    return {names.get(name, name): value for name, value in chat.items()} | {"store": False}


def _response_end(response: Any, text: str = "", reasoning: str = "") -> Json:
    finish, usage = {"completed": "stop", "incomplete": "length"}[response["status"]], response["usage"]
    return _chunk(response["id"], text, reasoning, finish, (usage["input_tokens"], usage["output_tokens"]))


def _whole_response(response: Any) -> Json:
    parts = [part for item in response["output"] for part in item["content"]]
    texts = (
        "".join(p["text"] for p in parts if p["type"] == kind) for kind in ("output_text", "reasoning_text")
    )
    return _response_end(response, *texts)


async def _response_chunks(events: AsyncIterator[bytes]) -> AsyncIterator[Json | None]:
    id, number = "", 0
    async for data in events:
        event = msgspec.json.decode(data)
        if event["sequence_number"] != number:
            raise Fault("a response's events are not numbered in order")
        number += 1
        match event["type"].removeprefix("response."):
            case "created":
                id = event["response"]["id"]
            case "output_text.delta":
                yield _chunk(id, event["delta"])
            case "reasoning_text.delta":
                yield _chunk(id, reasoning=event["delta"])
            case "completed" | "incomplete":
                yield _response_end(event["response"])
                yield None
            case "error":
                yield event


def _message_end(id: str, reason: str, usage: Any, text: str = "", reasoning: str = "") -> Json:
    finish = {"end_turn": "stop", "stop_sequence": "stop", "max_tokens": "length"}[reason]
    prompt = usage["input_tokens"] + usage["cache_read_input_tokens"]
    return _chunk(id, text, reasoning, finish, (prompt, usage["output_tokens"]))


def _whole_message(message: Any) -> Json:
    texts = ("".join(block.get(kind, "") for block in message["content"]) for kind in ("text", "thinking"))
    return _message_end(message["id"], message["stop_reason"], message["usage"], *texts)


async def _message_chunks(events: AsyncIterator[bytes]) -> AsyncIterator[Json | None]:
    id = ""
    async for data in events:
        match (event := msgspec.json.decode(data))["type"]:
            case "message_start":
                id = event["message"]["id"]
            case "content_block_delta":
                yield _chunk(id, event["delta"].get("text", ""), event["delta"].get("thinking", ""))
            case "message_delta":
                yield _message_end(id, event["delta"]["stop_reason"], event["usage"])
            case "message_stop":
                yield None
            case "error":
                yield event


DIALECTS = {
    "responses": ApiReader("/v1/responses", _responses_body, _whole_response, _response_chunks),
    "messages": ApiReader("/v1/messages", dict, _whole_message, _message_chunks),
}
