"""The messages between the front process and the engine process."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Sequence
from hashlib import blake2b
from operator import attrgetter
from typing import Any, Literal

import msgspec

from ....gpu.sampling import Sampling
from ...log import LogFormat

DeviceName = Literal["auto", "cuda", "emulator", "cpu"]
DtypeName = Literal["auto", "float16", "bfloat16", "float32"]
KvCacheName = Literal["auto", "int8", "int4"]
SumDtypeName = Literal["float32", "bfloat16"]
SpeculateName = Literal["off", "ngram", "draft", "mtp"]
ExecutorName = Literal["local", "ray"]
TaskName = Literal["auto", "generate", "embed"]
PoolingName = Literal["auto", "last", "mean"]
Finish = Literal["stop", "length", "error"]

OWN_ADAPTER = ""  # the name of the adapter that MODEL itself holds

# Errors that begin with one of these are the request's own fault.
GRAMMAR_FAILED = "the grammar failed"
NO_TOKEN_ERROR = "the request's grammar, allowed tokens, bad words and stop ids allow no token at this point"


class EngineOptions(msgspec.Struct, frozen=True, kw_only=True):
    """The first message to the engine. A size left as None is chosen to suit the model and the device."""

    folder: str
    known_tokens: int | None = None  # ids from here up have no text, and are never sampled
    model_format: str | None = None  # if given, it is checked against the files
    random_weights: bool = False
    hf_overrides: dict[str, Any] | None = None  # of config.json
    # LoRA adapters by name. Like `folder`, each may still be a hub id until the front process has fetched it.
    adapters: dict[str, str] | None = None
    adapter_slots: int | None = None
    task: TaskName = "auto"
    pooling: PoolingName = "auto"
    device: DeviceName = "auto"
    arch: int | None = None  # the architecture to build kernels for, if not the GPU's own
    dtype: DtypeName = "auto"
    threads: int | None = None  # of the CPU, for all its ranks together
    kv_cache: KvCacheName = "auto"
    session_len: int | None = None
    max_batch_size: int | None = None
    kv_tokens: int | None = None
    kv_share: float | None = None
    prefix_cache: bool = True
    snapshots: int | None = None  # of recurrent states, for the prefix cache
    step_tokens: int | None = None
    max_image_tokens: int | None = None  # for an encoder with dynamic resolution; 0 leaves it out
    tp: int = 1
    devices: tuple[int, ...] | None = None
    gpu_memory_gib: float | None = None
    gpu_memory_share: float | None = None  # of the card's whole memory
    all_reduce_dtype: SumDtypeName = "float32"
    step_timeout: float | None = None
    speculate: SpeculateName = "off"
    draft_model: str | None = None  # as `folder`. With it, `speculate` may be left off.
    draft_tokens: int | None = None  # the most in a span
    pdl: bool = True  # programmatic dependent launch: a kernel may start while the one before it ends
    tune: bool = True  # time the kernels at a model's first start on a GPU, and use the winners
    batch_invariant: bool = False  # a request's logits do not depend on the rest of the batch
    executor: ExecutorName = "local"
    ray_address: str | None = None  # None starts Ray on this machine
    ray_timeout: float = 60.0  # seconds for a cluster to answer, and again for its resources to be free
    log_format: LogFormat = "plain"

    @property
    def cards(self) -> tuple[int, ...]:
        """The GPU of each rank."""
        return self.devices or tuple(range(self.tp))

    @property
    def is_adapted(self) -> bool:
        """Whether MODEL came with an adapter, which `folder` may then hold."""
        return OWN_ADAPTER in (self.adapters or ())


class TokenBytes(msgspec.Struct, frozen=True):
    """The second message, or None in its place: the bytes of each token. Grammars need them."""

    pieces: list[bytes]  # by id, for the model's whole vocabulary; empty where there is no token
    special_ids: frozenset[int]  # a grammar names these by id, and its text never matches them
    known_tokens: int  # overrides `EngineOptions.known_tokens`


class Ready(msgspec.Struct, frozen=True, tag=True):
    """The engine has loaded the model and passed its self-check."""

    session_len: int
    vocab_size: int
    summary: str  # device, precision and pool size, for the start-up line
    pages: int = 0  # in the KV pool
    step_seconds: float = 0.0  # a step that takes longer has hung
    has_encoder: bool = True
    prefix_cache: bool = True
    adapter_slots: int = 0


class ImageTile(msgspec.Struct, frozen=True):
    """One tile of an image. Its embeddings replace the prompt's tokens from `start` to `stop`."""

    start: int
    stop: int
    height: int
    width: int
    pixels: bytes  # uint8 [height][width][3], RGB
    digest: bytes  # SHA-256 of the size and the pixels, for the prefix cache


def tiles_in(tiles: Sequence[ImageTile], start: int, stop: int) -> Sequence[ImageTile]:
    """The tiles of a prompt that overlap positions [start, stop)."""
    first = bisect_right(tiles, start, key=attrgetter("stop"))
    return tiles[first : bisect_left(tiles, stop, key=attrgetter("start"))]


def cache_scope(caller: bytes, salt: bytes) -> bytes:
    """The salt of a request's cache keys. A hit can reveal only what a request in the same scope sent."""
    return blake2b(salt, key=caller, digest_size=32).digest()


class PackedPrompt(msgspec.Struct, frozen=True, array_like=True):
    """A request may have millions of ids, which are far cheaper to send as bytes than as a list."""

    ids: bytes  # int32
    max_tokens: int


class ThinkingBudget(msgspec.Struct, frozen=True):
    """An answer that still reasons after so many tokens is made to write the marker that ends that."""

    tokens: int
    opening: bytes  # with which an answer begins if it reasons; empty if the prompt has opened the thought
    end: bytes
    end_ids: tuple[int, ...]


class TokenRules(msgspec.Struct, frozen=True):
    allowed: bytes = b""  # int32: if there are any, no other id is sampled
    bad_words: tuple[tuple[int, ...], ...] = ()  # of two tokens or more: the last never follows the others
    thinking: ThinkingBudget | None = None  # it overrides the other two


class Generate(msgspec.Struct, frozen=True, tag=True):
    """Each prompt is answered `n` times. Choice i answers prompt i // n.

    The front process has checked that the ids are in the vocabulary, and that each answer fits a session.
    """

    id: int
    prompt: list[int]
    max_tokens: int  # 0 only with `score_prompt`
    sampling: Sampling = Sampling()
    stop_ids: frozenset[int] = frozenset()
    score_prompt: bool = False  # report prompt[1:] with log-probabilities, ahead of its first choice
    grammar: str | None = None  # llguidance's Lark. The answer matches it, unless `max_tokens` cuts it short.
    logit_bias: dict[int, float] = {}  # added to the logits of at most MAX_BIASES ids
    min_tokens: int = 0  # the stop ids are banned until the answer has this many tokens
    tiles: tuple[ImageTile, ...] = ()  # in the prompt's order
    more_prompts: tuple[PackedPrompt, ...] = ()
    n: int = 1
    caller: bytes = b""  # a digest of the API key; callers are served round-robin
    priority: int = 0  # among the caller's own requests, the lowest goes first
    cache_salt: bytes = b""
    rules: TokenRules | None = None
    embed: bool = False  # each prompt's only output has its embedding. An engine is sent only one kind.
    adapter: int | None = None  # its place in `EngineOptions.adapters`; None is the base model

    @property
    def choices(self) -> int:
        return (1 + len(self.more_prompts)) * self.n

    def sampling_of(self, choice: int) -> Sampling:
        """The first choice has the request's seed. Adding to it would make seeds 1 and 2 share choices."""
        if not choice:
            return self.sampling
        digest = blake2b(f"{self.sampling.seed} {choice}".encode(), digest_size=8).digest()
        return msgspec.structs.replace(self.sampling, seed=int.from_bytes(digest))


class Cancel(msgspec.Struct, frozen=True, tag=True):
    id: int
    choice: int | None = None  # None is all of them


class Token(msgspec.Struct, frozen=True, array_like=True, gc=False):
    id: int
    logprob: float
    top: tuple[tuple[int, float], ...] = ()  # the most likely ids and their log-probabilities, best first


class Output(msgspec.Struct, frozen=True, array_like=True, gc=False):
    """What one step produced for one choice. Its last output, and no other, has a `finish`.

    An error ends the whole request, and its other choices get no more outputs.
    """

    id: int
    tokens: tuple[Token, ...] = ()  # a stop id that ends the answer is included
    prompt_tokens: tuple[Token, ...] = ()  # the next run of prompt[1:], if it is being scored
    cached_tokens: int = 0  # how much of the prompt came from the prefix cache
    finish: Finish | None = None
    error: str | None = None
    queue_seconds: float = 0.0  # on a choice's first output: from its arrival to its first step
    choice: int = 0
    embedding: bytes = b""  # float32, not yet normalised


class Stats(msgspec.Struct, frozen=True, array_like=True):
    """The engine after its latest step. From `cache_queries` on, the fields are totals since it started."""

    running: int = 0  # choices
    waiting: int = 0  # for a slot, for pages, or for a grammar to compile
    kv_usage: float = 0.0  # the fraction of the pool that requests hold; of two, the fuller
    cache_queries: int = 0  # prompt tokens
    cache_hits: int = 0  # those of them that were in the prefix cache
    preemptions: int = 0
    drafted: int = 0  # draft tokens
    accepted: int = 0  # those of them that were accepted
    adapter_swaps: int = 0


class StepOutputs(msgspec.Struct, frozen=True, tag=True):
    """The outputs of one step. None is sent for a step that changes nothing."""

    outputs: list[Output]
    stats: Stats


class Failed(msgspec.Struct, frozen=True, tag=True):
    """The engine's last message, at start-up or later."""

    reason: str
