"""`truncation: "auto"`: the oldest turns are dropped until the conversation fits."""

from __future__ import annotations

from typing import cast

from ...generate.context import RequestContext
from ...generate.llm import AsyncLLM
from ...generate.request import Conversation, GenerationRequest, Json

ANSWER_SHARE = 4  # one part in so many of the session is left for an answer that may be as long


async def drop_oldest_turns(llm: AsyncLLM, request: GenerationRequest, context: RequestContext) -> None:
    """As few as will do, found by bisection. If no cut is enough, it makes the deepest."""
    chat = cast(Conversation, request.inputs)
    messages, text_bytes = chat.messages, context.body_bytes - _image_bytes(chat)
    room = llm.session_len - min(request.max_tokens or llm.session_len, llm.session_len // ANSWER_SHARE)
    if await llm.count_tokens(request, context) <= room:
        return
    system = int(messages[0]["role"] == "system")
    cuts = _cuts(messages)

    def make(cut: int) -> None:
        question, start = cuts[cut]
        chat.messages = [*messages[:system], messages[question], *messages[start:]]
        context.body_bytes = text_bytes + _image_bytes(chat)  # or dropped images would count as text

    low, high = 0, len(cuts) - 1
    while low < high:
        make(middle := (low + high) // 2)
        fits = await llm.count_tokens(request, context) <= room
        low, high = (low, middle) if fits else (middle + 1, high)
    if cuts:
        make(low)


def _cuts(messages: list[Json]) -> list[tuple[int, int]]:
    """Each keeps a user's message, and all from a later index. No result is parted from its call.

    First whole exchanges go, and then the rounds of calls that followed the user's last message.
    """
    roles = [message["role"] for message in messages]
    users = [index for index, role in enumerate(roles) if role == "user"]
    later = range(users[-1] + 1, len(roles)) if users else ()
    rounds = [(users[-1], index) for index in later if roles[index - 1 : index + 1] == ["tool", "assistant"]]
    return [(index, index + 1) for index in users] + rounds


def _image_bytes(chat: Conversation) -> int:
    return sum(len(image.source) for image in chat.images() if isinstance(image.source, str))
