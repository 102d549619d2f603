"""What each unit costs in KL, measured by forward passes alone.

A *probe* is a few short windows' residuals, to which one unit's rounding error has been added. It is run
through the rest of the original model, and its logits are compared with the original's. Small errors'
divergences add up, and grow with their squares, so one probe prices all of a unit's choices.

Only a few layers' probes exist at once, so memory does not grow with the layers. Nor may the count of probes,
or time would grow with their square: in a deep model, neighbouring layers share theirs.
"""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from tqdm import tqdm

from ....gpu.formats.dense import DenseWeight
from ....models.config import ModelConfig
from ....models.weights import ModelWeights
from ..arrays import Floats
from ..logits import divergences
from ..stepper import Stepper, layer_of, require_finite
from ..streams import Windows, embed, stream_width
from ..survey import layer_shapes
from ..tables import ROWS, fit_table, head_hessian
from ..work_dir import WorkDir
from .trials import block_trials, error_ratios
from .units import EMBEDDING, HEAD, Costs, Unit, unit_roles

log = logging.getLogger(__name__)

PROBE_LENGTH = 96
MIN_WINDOWS, MAX_WINDOWS = 3, 16  # in a probe, which otherwise has an eighth of the text's
GAIN = (
    3.0  # on a probe's error. It is then about as large as a whole model's, and above a GPU's own rounding.
)
PASSES = 4  # over the calibration text: what all the probes may cost together
POOLED = 4  # probes of each kind that run together
MAX_CHOICES = 4


def measure_costs(
    stepper: Stepper,
    short: Stepper,
    weights: ModelWeights,
    units: Sequence[Unit],
    text: Windows,
    work: WorkDir,
) -> Costs:
    """`short` is for windows of PROBE_LENGTH, or the text's if those are shorter. It resumes from `work`."""
    config, layers = weights.config, len(weights.config.layers)
    done, saved = work.progress("sensitivity")
    residuals, table = saved or (embed(weights, text), np.zeros((len(units), MAX_CHOICES), np.float32))
    costs = {unit: row[: len(unit.choices)] for unit, row in zip(units, table, strict=True)}  # views
    if done:
        log.info("Resuming after the sensitivities of %d layers of %d", min(done, layers), layers)
    prober = _Prober(stepper, short, weights, text, costs)
    with tqdm(desc="Probing", total=layers, initial=min(done, layers), unit="layer", leave=False) as bar:
        sharing = layers_per_probe(config, units, text.size, prober.tokens.size)
        for first in range(done, layers, POOLED * sharing):
            run = range(first, min(first + POOLED * sharing, layers))
            prober.price_layers(run, sharing, residuals)
            work.save_progress(run.stop, [residuals, table], always=run.stop == layers, stage="sensitivity")
            bar.update(len(run))
    if done <= layers:
        prober.price_tables(residuals)
        work.save_progress(layers + 1, [residuals[:0], table], always=True, stage="sensitivity")
    return {unit: row.tolist() for unit, row in costs.items()}


def layers_per_probe(config: ModelConfig, units: Sequence[Unit], text_tokens: int, probe_tokens: int) -> int:
    """The fewest that keep the probes within PASSES. The fit's algebra counts as a token for each input."""
    shapes = [shape for layer in layer_shapes(config) for shape in layer]
    head = config.vocab_size * config.hidden / sum(map(math.prod, shapes))
    each = probe_tokens * (0.5 + 1.5 * head)  # half of the layers on average, the head and its softmax
    allowed = PASSES * (text_tokens + max(inputs for _, inputs in shapes))
    return min(math.ceil(len(units) * each / allowed), len(config.layers))


def probed_windows(windows: int) -> int:
    return min(max(windows // 8, MIN_WINDOWS), MAX_WINDOWS, windows)


def probe_bytes(config: ModelConfig, windows: int) -> int:
    """A bound on those that exist at once, and on a layer's trial matrices, which are in 16 bits."""
    kinds = {kind for block in config.blocks for kind in unit_roles(block)}
    probes = 4 * (3 + POOLED * len(kinds)) * probed_windows(windows) * PROBE_LENGTH * stream_width(config)
    return probes + 2 * max(sum(map(math.prod, layer)) for layer in layer_shapes(config))


class _Prober:
    """It fills in `costs`."""

    def __init__(
        self,
        stepper: Stepper,
        short: Stepper,
        weights: ModelWeights,
        text: Windows,
        costs: dict[Unit, Floats],
    ) -> None:
        self._stepper, self._short, self._weights, self._costs = stepper, short, weights, costs
        count = probed_windows(len(text))
        self._probed = np.arange(count) * len(text) // count, slice(PROBE_LENGTH)
        self.tokens = text[self._probed]
        # Rounding is fitted on the other tokens, or it would seem better than it is. A first token is unlike
        # any other, so it stays. So does everything, where little would be left.
        self._kept = np.ones(text.shape, np.float32)
        self._kept[self._probed[0], 1:PROBE_LENGTH] = 2 * self.tokens.size > text.size

    def price_layers(self, run: range, sharing: int, residuals: Floats) -> None:
        """The residuals are taken through these layers, in place."""
        stepper, short, weights = self._stepper, self._short, self._weights
        units = [unit for unit in self._costs if unit.layer in run]
        keys = {unit: ((unit.layer or 0) // sharing, unit.kind) for unit in units}
        numbers = {key: number for number, key in enumerate(dict.fromkeys(keys.values()), 1)}
        probes = np.empty((1 + len(numbers), *self.tokens.shape, residuals.shape[-1]), np.float32)
        probes[0], live, errors = residuals[self._probed], 1, {}  # the first has no error
        for index in run:
            with layer_of(weights, index) as layer:
                for block in layer:
                    before, kinds = probes[0].copy(), unit_roles(block.config)
                    short.advance(block, _windows(probes[:live]))
                    if not kinds:
                        stepper.advance(block, residuals)
                        continue
                    own = [unit for unit in units if unit.layer == index and unit.kind in kinds]
                    for unit, changed, ratios in block_trials(stepper, block, own, residuals, self._kept):
                        short.advance(changed, error := before.copy())
                        error -= probes[0]
                        if (number := numbers[keys[unit]]) == live:
                            probes[number], live = probes[0], live + 1
                        probes[number] += GAIN * error
                        errors[unit], self._costs[unit][:] = self._relative(error, probes[0]), ratios
        found = self._finished(probes, run.stop)
        for unit in units:  # a shared probe's divergence is divided by the errors that went into it
            share = errors[unit] / sum(errors[each] for each in units if keys[each] == keys[unit])
            self._costs[unit] *= share * found[numbers[keys[unit]] - 1]

    def price_tables(self, residuals: Floats) -> None:
        """From the residuals after the last layer. A tied table has both an embedding's cost and a head's."""
        weights, arrays, tied = self._weights, self._stepper.arrays, self._weights.head() is None
        gain = weights.final_norm()
        for unit in (unit for unit in self._costs if unit.layer is None):
            table: Any = weights.head() if unit.kind == HEAD else weights.embedding()
            precision, is_head, divergence = unit.choices[0], tied or unit.kind == HEAD, 0.0
            hessian = head_hessian(self._stepper, gain, residuals, precision) if is_head else None
            if unit.kind == EMBEDDING:
                rows = table.values[np.resize(self.tokens, -(-self.tokens.size // 8) * 8)]
                fitted = fit_table(arrays, DenseWeight(table.name, rows), precision, hessian)
                error = (fitted.dequantize() - rows.astype(np.float32))[: self.tokens.size]
                probes = np.stack([embed(weights, self.tokens)] * 2)
                probes[1, ..., : table.inputs] += (
                    GAIN * weights.config.embedding_scale * error.reshape(*self.tokens.shape, -1)
                )
                divergence += self._finished(probes, 0)[0]
            if is_head:
                fitted, final = fit_table(arrays, table, precision, hessian), residuals[self._probed]
                divergence += divergences(self._short, weights, final, [final], fitted)[0]
            sample = arrays.floats(table.values[:: -(-table.outputs // ROWS)]).T
            of_inputs = hessian.costs if hessian else np.ones(table.inputs, np.float32)
            self._costs[unit][:] = divergence * error_ratios(arrays, iter([sample]), of_inputs, unit.choices)

    def _finished(self, probes: Floats, first: int) -> list[float]:
        """Run them from that layer on. Returns the KL of each but the first, as it would be with no GAIN."""
        config = self._weights.config
        for index in range(first, len(config.layers)):
            with layer_of(self._weights, index) as layer:
                for block in layer:
                    self._short.advance(block, _windows(probes))
        require_finite(config.names.final_norm, probes)
        return [each / GAIN**2 for each in divergences(self._short, self._weights, probes[0], [*probes[1:]])]

    def _relative(self, error: Floats, residuals: Floats) -> float:
        error, residuals = (each[..., : self._weights.config.hidden] for each in (error, residuals))
        return float((np.vecdot(error, error) / (np.vecdot(residuals, residuals) + 1e-30)).mean()) + 1e-30


def _windows(probes: Floats) -> Floats:
    """A view, [probes · windows][tokens][width]."""
    return probes.reshape(-1, *probes.shape[2:])
