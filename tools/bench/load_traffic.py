"""The requests that the load generator sends, and when. Everything follows from one seed."""

from __future__ import annotations

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from itertools import accumulate
from typing import Any, Literal

from .sharegpt import FirstTurn

Api = Literal["chat", "completions"]
Json = dict[str, Any]

# Each is one token, with its leading space, in the usual vocabularies. So no tokenizer is needed.
_WORDS = """
    the of and to in is that for it as with was on be by at this have from or one had not but what all were
    when we there can an your which their said if do will each about how up out them then she many some so
    these would other into has more her two like him see time could no make than first been its who now people
    my made over did down only way find use may water long little very after words called just where most know
"""
WORDS = _WORDS.split()


@dataclass(frozen=True, kw_only=True)
class Traffic:
    api: Api
    requests: int = 1
    concurrency: int | None = None  # keep this many open, or else
    rate: float | None = None  # start this many a second on average, however many are open
    prompt_tokens: tuple[int, int]  # minimum and maximum
    output_tokens: tuple[int, int]
    vocab_size: int | None = None  # if given, prompts are token ids below it and not words
    extra_body: Json = field(default_factory=dict)  # a field set to None is left out
    seed: int = 0
    exchanges: Sequence[FirstTurn] = ()  # one for each request, in place of random prompts and lengths

    @property
    def pace(self) -> tuple[str, float]:
        return ("rate", self.rate) if self.rate else ("concurrency", self.concurrency or 0)

    def bodies(self, model: str) -> list[Json]:
        given = [(each.prompt, each.output_tokens) for each in self.exchanges]
        return [self._body(model, *request) for request in given or self._random_requests()]

    def _body(self, model: str, prompt: str | list[int], max_tokens: int) -> Json:
        body: Json = {"model": model, "max_tokens": max_tokens, "ignore_eos": True}
        body |= {"stream": True, "stream_options": {"include_usage": True}}
        chat = {"messages": [{"role": "user", "content": prompt}]}
        body |= chat if self.api == "chat" else {"prompt": prompt}
        return {key: value for key, value in (body | self.extra_body).items() if value is not None}

    def _random_requests(self) -> Iterator[tuple[str | list[int], int]]:
        """Each prompt is random from its first token, so a prefix cache has nothing to reuse."""
        rng = random.Random(self.seed)
        for _ in range(self.requests):
            length = rng.randint(*self.prompt_tokens)
            if self.vocab_size:
                yield rng.choices(range(self.vocab_size), k=length), rng.randint(*self.output_tokens)
            else:
                yield " ".join(rng.choices(WORDS, k=length)), rng.randint(*self.output_tokens)

    def arrivals(self) -> list[float]:
        """The earliest that each request may start, in seconds: a Poisson process, if there is a rate."""
        rng = random.Random(f"arrivals {self.seed}")
        gaps = (rng.expovariate(self.rate) if self.rate else 0.0 for _ in range(self.requests - 1))
        return list(accumulate(gaps, initial=0.0))
