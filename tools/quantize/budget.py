"""What `--method mixed` may spend: a size for the files, or the memory of a card."""

from __future__ import annotations

import hashlib
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import msgspec

from ... import NybbleError
from ...models.checkpoint.json_file import MAX_BYTES, read_json
from ...models.checkpoint.metadata import WeightMetadata
from ...models.checkpoint.plain_file import read_plain
from ...models.weights import ModelWeights
from ...quant.weights import report, survey
from ...quant.weights.checkpoint import skipped_tensors
from ...quant.weights.mixed import knapsack, size
from ...quant.weights.mixed.units import EMBEDDING, Allocation, Costs, Unit, list_units
from ...server.engine.ipc.messages import EngineOptions
from ...server.engine.startup.checkpoint import config_of
from ...server.engine.startup.plan.advice import plan_mixed, shortfall
from ...server.engine.startup.plan.planner import Planner
from ..plan import USUAL_SESSION, planned_devices

_REMEDY = "leave out --sensitivities"


@dataclass(frozen=True, slots=True, kw_only=True)
class MixedBudget:
    """With neither a size nor a card, it is the size that `awq` would write."""

    size_gb: float | None = None
    card: Mapping[str, Any] = field(default_factory=dict)  # those of `plan.CARD_FLAGS` that were given
    keep_embedding: bool = False
    sensitivities: Path | None = None  # an earlier run's report, or its folder

    def check(self, method: str, group_size: int | None) -> None:
        if method != "mixed":
            if self != MixedBudget():
                named = ("size_gb", "keep_embedding", "sensitivities")
                first, *_ = *(name for name in named if getattr(self, name)), *self.card
                raise NybbleError(f"{_flag(first)} is for --method mixed: add that, or leave it out")
        elif group_size is not None:
            raise NybbleError("--method mixed chooses each matrix's group size: leave out --group-size")
        elif self.card and "gpu_memory_gib" not in self.card:
            raise NybbleError(f"{_flag(min(self.card))} is for fitting a card: add --gpu-memory-gib")
        elif self.card and self.size_gb:
            raise NybbleError("--size-gb and --gpu-memory-gib are two budgets: give one of them")

    def described(self) -> dict[str, Any]:
        """What a run must share to resume."""
        saved = self.report and hashlib.sha256(read_plain(self.report, MAX_BYTES)).hexdigest()[:16]
        own = {"size_gb": self.size_gb, "keep_embedding": self.keep_embedding, "sensitivities": saved}
        return {_flag(name): value for name, value in (own | dict(self.card)).items()}

    @property
    def report(self) -> Path | None:
        path = self.sensitivities
        return path / report.FILE if path and path.is_dir() else path


class PrecisionChooser:
    """Making one refuses a budget that nothing meets. `source` may be the `WeightMetadata` of a config."""

    def __init__(self, budget: MixedBudget, folder: Path, source: ModelWeights) -> None:
        config, metadata = source.config, source.metadata()
        tied, carried = metadata.head() is None, dict(source.encoder_tensors())
        if not isinstance(source, WeightMetadata):
            carried |= skipped_tensors(folder, config)
        self._budget, self._planner = budget, None
        self.units = list_units(config, tied=tied, keep_embedding=budget.keep_embedding)
        self._sizes = {unit: list(map(unit.file_bytes, unit.choices)) for unit in self.units}
        self._earlier = _read_costs(budget.report, self.units) if budget.report else None
        smallest = sum(own[0] for own in self._sizes.values())
        self._least = size.fixed_bytes(metadata, self.units, carried) + smallest
        self.most_bytes = self._least + knapsack.most_spare(self._sizes)  # of the safetensors files
        if budget.card:
            self._planner = self._card_planner(folder, metadata)
            if not tied and self._planner.infos[0].can_offload:  # the host can hold the embedding
                self._sizes |= {
                    unit: [0] * len(unit.choices) for unit in self.units if unit.kind == EMBEDDING
                }
        elif budget.size_gb is None:
            usual = size.awq_bytes(metadata, survey.choose_group(config, None), carried)
            self.most_bytes = min(self.most_bytes, max(usual, self._least))
        elif (asked := round(budget.size_gb * 1e9)) >= self._least:
            self.most_bytes = min(self.most_bytes, asked)
        else:
            raise NybbleError(
                f"--size-gb is {budget.size_gb:g}, and the smallest that this model can be is "
                f"{self._least / 1e6:,.2f} MB: give --size-gb {_rounded_up(self._least / 1e9):g} or more"
            )

    def choose(self, costs: Costs) -> Allocation:
        if planner := self._planner:
            return knapsack.best_that_fits(costs, self._sizes, lambda each: plan_mixed(planner, each).fits)
        return knapsack.allocate(costs, self._sizes, self.most_bytes - self._least)

    def saved_costs(self, digest: str) -> Costs | None:
        """From `--sensitivities`, which must be of the model with this digest."""
        if self._earlier is None:
            return None
        model, costs = self._earlier
        if model != digest:
            raise NybbleError(f"{self._budget.report} is of another model, or another config.json: {_REMEDY}")
        return costs

    def _card_planner(self, folder: Path, metadata: ModelWeights) -> Planner:
        flags = dict(self._budget.card)
        if "kv_tokens" not in flags:
            flags.setdefault("session_len", min(metadata.config.context, USUAL_SESSION))
        options = EngineOptions(folder=str(folder), **flags)
        planner = Planner(options, config_of(options), metadata, planned_devices(options)[0])
        if not (plan := plan_mixed(planner, {unit: unit.choices[0] for unit in self.units})).fits:
            needed = _rounded_up(max(rank.memory - rank.spare for rank in plan.ranks) / 2**30)
            raise NybbleError(
                f"even at its smallest, {self._least / 1e6:,.2f} MB, {shortfall(plan)}. "
                f"Give --gpu-memory-gib {needed:g} or more, a lower --session-len, or a --kv-cache or --tp"
            )
        return planner


def _read_costs(path: Path, units: Sequence[Unit]) -> tuple[str, Costs]:
    """From an earlier run's report, with the digest of its model."""
    try:
        earlier = msgspec.convert(read_json(path), report.QuantizationReport).mixed
    except msgspec.ValidationError as error:
        raise NybbleError(f"{path} is not a report of `nybble quantize` ({error}): {_REMEDY}") from None
    if earlier is msgspec.UNSET:
        raise NybbleError(f"{path} is not the report of a run with --method mixed: {_REMEDY}")
    known, costs = {each.name: each.kl for each in earlier.matrices}, {}
    for unit in units:
        costs[unit] = [known.get(unit.name, {}).get(report.label(each), -1) for each in unit.choices]
        if not all(0 <= cost < math.inf for cost in costs[unit]):
            raise NybbleError(
                f"{path} does not have the costs of {unit.name}, so it is of another model, or of a run with "
                f"--keep-embedding: {_REMEDY}"
            )
    return earlier.model, costs


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"


def _rounded_up(value: float) -> float:
    """To four digits."""
    unit = 10.0 ** (math.floor(math.log10(value)) - 3)
    return math.ceil(value / unit) * unit
