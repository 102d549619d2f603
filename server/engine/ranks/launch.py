"""Starts a model on as many ranks as the options ask for."""

from __future__ import annotations

import logging
import os
from pathlib import Path
from typing import Any

import msgspec

from .... import NybbleError
from ....gpu.choice import resolve_device
from ....gpu.cuda import nccl
from ....gpu.cuda.detect import count_gpus
from ....models.config import read_config
from ....models.sharding import split_model
from ..messages import EngineOptions, Ready
from ..runner import Runner
from ..startup import KnownTokens, start_runner
from .children import Children, RankError
from .group import RankGroup
from .team import Share

log = logging.getLogger(__name__)

LINK_SECONDS = 90.0  # NCCL has no timeout of its own
GPU_STEP_SECONDS, HOST_STEP_SECONDS = 60.0, 600.0
PATIENCE_SECONDS = 30.0  # loading takes as long as it takes, but a rank must answer its pulse this often


class LinkError(NybbleError):
    pass


def start_model(
    options: EngineOptions, known_tokens: KnownTokens = lambda: None
) -> tuple[Runner | RankGroup, Ready]:
    """One rank runs in this process, and several each in its own."""
    if len(options.cards) != options.tp:
        raise NybbleError(
            f"--devices names {len(options.cards)}, and --tp is {options.tp}: name one card for each rank"
        )
    if options.tp == 1:
        return start_runner(options, known_tokens=known_tokens)
    split_model(read_config(Path(options.folder)), options.tp)
    options = msgspec.structs.replace(
        options, device=resolve_device(options.device), known_tokens=known_tokens() or options.known_tokens
    )
    if options.device != "cuda":
        return _launch(options, {})
    _require_cards(options)
    try:
        return _launch(options, {})
    except LinkError as error:
        log.warning("WARNING: %s. Trying again without peer-to-peer copies, which is slower.", error)
    try:
        return _launch(options, nccl.WITHOUT_P2P)
    except LinkError as error:
        raise NybbleError(
            f"{error}, even without peer-to-peer copies. In a container, give it --shm-size=1g and "
            "--ulimit memlock=-1; NCCL_DEBUG=INFO shows what NCCL tried"
        ) from None


def _require_cards(options: EngineOptions) -> None:
    """If there is no driver to ask, the ranks will give the remedy for that."""
    if (count := count_gpus()) and max(options.cards) >= count:
        asked = f"--devices names GPU {max(options.cards)}" if options.devices else f"--tp is {options.tp}"
        raise NybbleError(
            f"{asked}, and the driver sees {count} GPU{'s' * (count > 1)}, numbered from 0: "
            f"use --tp {count} or fewer, or check CUDA_VISIBLE_DEVICES"
        )


def _launch(options: EngineOptions, overrides: dict[str, str]) -> tuple[RankGroup, Ready]:
    seconds = options.step_timeout or (GPU_STEP_SECONDS if options.device == "cuda" else HOST_STEP_SECONDS)
    children = Children([_environment(options, rank) | overrides for rank in range(options.tp)], seconds)
    try:
        for rank in range(options.tp):
            children.send(rank, (options, rank))
        trying_link = False
        while isinstance((messages := _next_round(children, trying_link))[0], Share):
            trying_link = messages[0].tries_link
            for rank in range(options.tp):
                children.send(rank, [share.value for share in messages])
    except BaseException:
        children.end()
        raise
    limits, ready = messages[0]
    return RankGroup(children, limits, seconds), ready


def _next_round(children: Children, trying_link: bool) -> list[Any]:
    if not trying_link:
        return children.gather(PATIENCE_SECONDS, "a stage of start-up", patient=True)
    try:
        return children.gather(LINK_SECONDS, "the trial")
    except RankError as error:
        raise LinkError(f"the link between the ranks does not work: {error}") from None


def _environment(options: EngineOptions, rank: int) -> dict[str, str]:
    threads = {"OPENBLAS_NUM_THREADS": str(max(len(os.sched_getaffinity(0)) // options.tp, 1))}
    shared = nccl.on_a_shared_card(rank) if len(set(options.cards)) < options.tp else {}
    return {**threads, **nccl.DEFAULTS, **os.environ, **shared}
