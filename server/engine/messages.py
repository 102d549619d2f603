"""What the front process and the engine process say to each other."""

from __future__ import annotations

from typing import Literal

import msgspec

from ...gpu.sampling import Sampling

DeviceName = Literal["auto", "cuda", "emulator", "cpu"]
DtypeName = Literal["auto", "float16", "bfloat16"]
KvCacheName = Literal["auto", "int8", "int4"]
SumDtypeName = Literal["float32", "bfloat16"]
Finish = Literal["stop", "length", "error"]


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The first message to the engine. A size left as None is chosen to suit the model and the device."""

    folder: str
    known_tokens: int | None = None  # ids from here up have no text, and are never sampled
    random_weights: bool = False
    device: DeviceName = "auto"
    dtype: DtypeName = "auto"
    kv_cache: KvCacheName = "auto"
    session_len: int | None = None
    max_batch_size: int | None = None
    kv_tokens: int | None = None
    step_tokens: int | None = None
    tp: int = 1
    devices: tuple[int, ...] | None = None
    gpu_memory_gib: float | None = None
    all_reduce_dtype: SumDtypeName = "float32"
    step_timeout: float | None = None

    @property
    def cards(self) -> tuple[int, ...]:
        """The GPU of each rank."""
        return self.devices or tuple(range(self.tp))


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The engine has loaded the model and passed its self-check."""

    session_len: int
    vocab_size: int
    summary: str  # device, precision and pool size, for the start-up line


class Generate(msgspec.Struct, frozen=True, tag=True):
    """The front has checked that the ids are in the vocabulary, and that prompt and answer fit a session."""

    id: int
    prompt: list[int]
    max_tokens: int  # 0 only with `score_prompt`
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    score_prompt: bool = False  # report prompt[1:] with log-probabilities, ahead of the answer


class Cancel(msgspec.Struct, frozen=True, tag=True):
    id: int


class Token(msgspec.Struct, frozen=True, array_like=True):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the likeliest ids and their log-probabilities, best first


class Output(msgspec.Struct, frozen=True, array_like=True):
    """One request's news from one step. A request's last output, and no other, has a `finish`."""

    id: int
    tokens: tuple[Token, ...] = ()  # a stop id that ends the answer is included
    prompt_tokens: tuple[Token, ...] = ()  # the next run of prompt[1:], if it is being scored
    cached_tokens: int = 0  # how much of the prompt came from the prefix cache
    finish: Finish | None = None
    error: str | None = None


class Failed(msgspec.Struct, frozen=True, tag=True):
    """The engine's last message, at start-up or later."""

    reason: str
