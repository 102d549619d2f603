"""A seeded workload of multi-turn chats, which all share one system prompt."""

from __future__ import annotations

import asyncio
import random
from collections.abc import Mapping
from dataclasses import dataclass

import aiohttp

from ... import NybbleError

WORDS = """
river stone window garden letter market winter engine bridge paper forest island candle mirror harbor
valley ladder pocket thunder basket copper meadow signal anchor pepper castle needle planet violin lantern
"""
SYSTEM_WORDS, TURN_WORDS, ANSWER_TOKENS = 80, 60, 8


@dataclass(frozen=True, slots=True)
class Turn:
    conversation: int
    replica: str
    prompt_tokens: int
    cached_tokens: int


async def converse(
    url: str, conversations: int, turns: int, concurrency: int, seed: int, headers: Mapping[str, str] = {}
) -> list[Turn]:
    """Each turn sends the whole conversation so far, with the server's own answers."""
    system = _words(random.Random(seed), SYSTEM_WORDS)
    permits, done = asyncio.Semaphore(concurrency), []

    async def chat(session: aiohttp.ClientSession, number: int) -> None:
        rng, messages = random.Random(f"{seed} {number}"), [{"role": "system", "content": system}]
        async with permits:
            for _ in range(turns):
                messages.append({"role": "user", "content": _words(rng, TURN_WORDS)})
                body = {"messages": messages, "max_tokens": ANSWER_TOKENS, "temperature": 0}
                async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                    if response.status != 200:
                        raise NybbleError(f"a turn got {response.status}: {await response.text()}")
                    replica, reply = response.headers.get("X-Replica", ""), await response.json()
                messages.append({"role": "assistant", "content": reply["choices"][0]["message"]["content"]})
                usage = reply["usage"]
                cached = usage["prompt_tokens_details"]["cached_tokens"]
                done.append(Turn(number, replica, usage["prompt_tokens"], cached))

    async with aiohttp.ClientSession(
        headers=headers, connector=aiohttp.TCPConnector(limit=0), timeout=aiohttp.ClientTimeout(total=None)
    ) as session:
        await asyncio.gather(*(chat(session, number) for number in range(conversations)))
    return done


def _words(rng: random.Random, count: int) -> str:
    return " ".join(rng.choices(WORDS.split(), k=count))
