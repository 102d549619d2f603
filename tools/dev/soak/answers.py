"""A reply, in one form whether it was plain or streamed, and a chat or a completion."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any


class Fault(Exception):
    """The server did something wrong. The message is what the report says."""


@dataclass
class SoakChoice:
    text: str = ""
    reasoning: str = ""
    ids: list[int] = field(default_factory=list)  # if they were asked for
    logprobs: list[float] = field(default_factory=list)  # likewise; those of an echoed prompt come first
    margin: float = float("inf")  # the least lead of the likeliest token over the next, where that was told
    finish: str | None = None

    def add(self, part: dict[str, Any]) -> None:
        if self.finish:
            raise Fault("a choice went on after its finish_reason")
        said = part.get("delta") or part.get("message") or {}
        self.text += part.get("text") or said.get("content") or ""
        self.reasoning += said.get("reasoning_content") or ""
        self.ids += part.get("token_ids", ())
        self.finish = part["finish_reason"]
        if not (scores := part["logprobs"]):
            return
        if "content" in scores:
            self.logprobs += [token["logprob"] for token in scores["content"]]
            tops = [[each["logprob"] for each in token["top_logprobs"]] for token in scores["content"]]
        else:  # nothing predicts a prompt's first token
            self.logprobs += [value or 0.0 for value in scores["token_logprobs"]]
            tops = [list(top.values()) for top in scores["top_logprobs"] if top]
        self.margin = min([self.margin, *(top[0] - top[1] if len(top) > 1 else 0.0 for top in tops)])


@dataclass
class SoakReply:
    id: str | None = None
    choices: dict[int, SoakChoice] = field(default_factory=dict)
    usage: tuple[int, int] | None = None  # tokens of the prompt, and of the answers
    chunks: int = 0
    whole: bool = False  # the client read it to its end

    def add(self, chunk: Any) -> None:
        """A chunk of a stream, or all of a plain reply."""
        if "error" in chunk:
            raise Fault(f"an error in mid-stream: {chunk['error']['message']}")
        if self.id not in (None, chunk["id"]):
            raise Fault("a chunk belongs to another request")
        self.id = chunk["id"]
        self.chunks += 1
        for part in chunk["choices"]:
            self.choices.setdefault(part["index"], SoakChoice()).add(part)
        if usage := chunk.get("usage"):
            self.usage = usage["prompt_tokens"], usage["completion_tokens"]
