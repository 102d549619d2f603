"""Chooses where the model runs: in this process, or in a process for each rank (distributed/).

Either way the step loop gets a `StepRunner`, and cannot tell which.
"""

from __future__ import annotations

from ... import NybbleError
from .distributed.group import RankGroup
from .distributed.launcher import start_ranks
from .ipc.messages import EngineOptions, Ready
from .runner import Runner
from .startup.start import KnownTokens, start_runner


def start_model(
    options: EngineOptions, known_tokens: KnownTokens = lambda: None
) -> tuple[Runner | RankGroup, Ready]:
    _check_placement(options)
    if is_distributed(options):
        return start_ranks(options, known_tokens)
    return start_runner(options, known_tokens=known_tokens)


def is_distributed(options: EngineOptions) -> bool:
    return options.tp > 1 or options.executor != "local"


def _check_placement(options: EngineOptions) -> None:
    if options.executor == "ray" and options.devices:
        raise NybbleError("Ray chooses the cards: leave --devices out, and give --tp")
    if options.executor != "ray" and options.ray_address is not None:
        raise NybbleError("--ray-address needs --executor ray")
    if len(options.cards) != options.tp:
        raise NybbleError(
            f"--devices names {len(options.cards)}, and --tp is {options.tp}: name one card for each rank"
        )
