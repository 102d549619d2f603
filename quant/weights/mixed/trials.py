"""A block with one unit rounded and the rest exact, and what the unit's other choices would cost beside that.

The rounding is that of `awq`, with the channel scales taken out again, so nothing else in the block changes.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ....gpu.formats.dense import DTYPES, DenseWeight
from ....models.blocks.block import BlockWeights
from ....models.blocks.branches import DENSE, BranchesConfig
from ....models.blocks.moe import MoeConfig, shared_expert
from ..arrays import Arrays, Floats, Tensor
from ..experts import SAMPLED, gated
from ..grid import CHOSEN_LOSS, spanning_grid
from ..hessian import Hessian
from ..latent import query_latents
from ..precision import Precision
from ..rounding import round_gptq, round_to_nearest, transposed
from ..scales import input_sources, search_scales
from ..scores import score_hessians
from ..sinks import AT_INPUT, AT_OUTPUT, emphasis
from ..stepper import Stepper, require_finite
from .units import EXPERTS, Unit

Hessians = Mapping[str, Hessian]  # by the role of a matrix that reads those inputs


class Trial(NamedTuple):
    unit: Unit
    block: BlockWeights  # with the unit at its first choice
    ratios: NDArray[np.float64]  # of each choice's squared error to that one's


class _Gram:
    """XᵀX over the tokens that are not left out."""

    def __init__(self, arrays: Arrays) -> None:
        self._arrays, self._tokens = arrays, 0
        self._sums: Tensor = 0
        self._power: Tensor = 0

    def add(self, x: Tensor, kept: Floats, factors: Floats) -> None:
        """`factors` are the tokens' `emphasis`."""
        x = x * self._arrays.floats(kept.reshape(-1, 1))
        self._tokens += int(kept.sum())
        self._power += (x * x).sum(axis=0)
        x *= self._arrays.floats(factors)
        self._sums += x.T @ x

    def hessian(self, name: str) -> Hessian:
        require_finite(name, float(self._sums.diagonal().sum()))
        return Hessian(self._arrays, self._sums, self._tokens, self._arrays.host(self._power))


def _block_hessians(stepper: Stepper, weights: BlockWeights, residuals: Floats, kept: Floats) -> Hessians:
    if isinstance(block := weights.config, BranchesConfig):
        mlp, moe = block.split(weights)
        dense = _mlp_hessians(stepper, mlp, mlp.matrices, residuals, kept)
        found = {DENSE + role: each for role, each in dense.items()}
        found |= dict.fromkeys(("gate", "up"), _input_hessian(stepper, moe, residuals, kept))
    elif isinstance(block, MoeConfig) and (shared := shared_expert(weights)):
        own = _mlp_hessians(stepper, weights, shared, residuals, kept)
        found = {f"shared_{role}": each for role, each in own.items()} | {"gate": own["up"], "up": own["up"]}
    elif block.experts:
        found = dict.fromkeys(("gate", "up"), _input_hessian(stepper, weights, residuals, kept))
    else:
        return _dense_hessians(stepper, weights, residuals, kept)
    stepper.advance(weights, residuals)
    return found


def _input_hessian(
    stepper: Stepper,
    weights: BlockWeights,
    residuals: Floats,
    kept: Floats,
    inner: Callable[[Tensor], Tensor] = lambda x: x,
) -> Hessian:
    """Of the block's normed input, or of an `inner` function of that."""
    gram = _Gram(stepper.arrays)
    for some, own in zip(stepper.batches(residuals), stepper.batches(kept), strict=True):
        gram.add(
            inner(stepper.normed(some, weights.input_gain)),
            own,
            emphasis(some, stepper.config.hidden, AT_INPUT),
        )
    return gram.hessian(next(iter(weights.matrices.values())).name)


def _mlp_hessians(
    stepper: Stepper, weights: BlockWeights, mlp: Mapping[str, Any], residuals: Floats, kept: Floats
) -> dict[str, Hessian]:
    """Of an MLP beside routed experts, which reads the input of `weights`."""
    config: Any = weights.config
    activation = (config.expert if config.experts else config).activation
    inner = partial(gated, stepper.arrays, gate=mlp["gate"], up=mlp["up"], activation=activation)
    found = dict.fromkeys(("gate", "up"), _input_hessian(stepper, weights, residuals, kept))
    return found | {"down": _input_hessian(stepper, weights, residuals, kept, inner)}


def _dense_hessians(stepper: Stepper, weights: BlockWeights, residuals: Floats, kept: Floats) -> Hessians:
    *first, last = weights.config.matrices
    found = dict.fromkeys(first, _input_hessian(stepper, weights, residuals, kept))
    if "q_b" in found:
        inner = partial(query_latents, stepper.arrays, weights)
        found["q_b"] = _input_hessian(stepper, weights, residuals, kept, inner)
    gram, seen = _Gram(stepper.arrays), list[Tensor]()
    for some, own in zip(stepper.batches(residuals), stepper.batches(kept), strict=True):
        stepper.advance(weights, some, seen.append)
        x = seen.pop() * stepper.inverse_rms(stepper.rows(some))  # as the fit weights tokens
        gram.add(x, own, emphasis(some, stepper.config.hidden, AT_OUTPUT))
    return found | {last: gram.hessian(weights.matrices[last].name)}


def block_trials(
    stepper: Stepper, weights: BlockWeights, units: Sequence[Unit], residuals: Floats, kept: Floats
) -> Iterator[Trial]:
    """`kept` is [windows][tokens]: 1 to fit on, or 0. The residuals are taken through the block, in place."""
    arrays, heads = stepper.arrays, score_hessians(stepper, weights, residuals)
    hessians = _block_hessians(stepper, weights, residuals, kept)
    for unit in units:
        if unit.kind == EXPERTS:
            yield _experts_trial(arrays, weights, unit, hessians["up"])
            continue
        parts: Any = [weights.matrices[role] for role in unit.roles]
        hessian, sources = hessians[unit.roles[0]], np.arange(parts[0].inputs)
        if not weights.experts and unit.roles[0] == [*weights.config.matrices][-1]:
            sources = input_sources(weights.config)
        rounded, errors = _rounding(arrays, parts, hessian, sources, unit.choices)
        changed = {role: rounded(part, heads.get(role)) for role, part in zip(unit.roles, parts, strict=True)}
        yield Trial(unit, weights.updated(None, **changed), errors)


def _experts_trial(arrays: Arrays, weights: BlockWeights, unit: Unit, hessian: Hessian) -> Trial:
    """An expert has too few tokens for compensation to do much for its `down`, which is plainly rounded."""
    experts: Any = weights.experts
    sampled = [mlp[role] for mlp in experts[:: -(-len(experts) // SAMPLED)] for role in ("gate", "up")]
    rounded, errors = _rounding(arrays, sampled, hessian, np.arange(sampled[0].inputs), unit.choices)
    changed = [
        {role: rounded(mlp[role], None) for role in ("gate", "up")}
        | {"down": round_to_nearest(arrays, mlp["down"], unit.choices[0])}
        for mlp in experts
    ]
    return Trial(unit, replace(weights, experts=changed), errors)


def _rounding(
    arrays: Arrays,
    parts: Sequence[DenseWeight],
    hessian: Hessian,
    sources: NDArray[np.intp],
    choices: Sequence[Precision],
) -> tuple[Callable[[DenseWeight, Floats | None], DenseWeight], NDArray[np.float64]]:
    """How to round a matrix that reads these inputs, and the `error_ratios` of the parts."""
    matrices, group = [transposed(arrays, part) for part in parts], choices[0].group or len(sources)
    scales = search_scales(arrays, matrices, hessian.costs, group, sources)[sources]

    def rounded(weight: DenseWeight, heads: Floats | None) -> DenseWeight:
        packed = round_gptq(arrays, weight, transposed(arrays, weight), scales, hessian, choices[0], heads)
        values = (packed.dequantize() / scales).astype(DTYPES["bfloat16"], order="C")
        return DenseWeight(weight.name, values, bias=weight.bias)

    scaled = (matrix * arrays.floats(scales)[:, None] for matrix in matrices)
    return rounded, error_ratios(arrays, scaled, hessian.costs / scales**2, choices)


def error_ratios(
    arrays: Arrays, matrices: Iterator[Tensor], costs: Floats, choices: Sequence[Precision]
) -> NDArray[np.float64]:
    """Each choice's output error, over the first's. A weight's is in proportion to step² · its input's cost.

    The matrices are [inputs][outputs].
    """
    errors = np.full(len(choices), 1e-300)
    for matrix in matrices:
        for index, precision in enumerate(choices):
            group = precision.group or len(matrix)
            steps = spanning_grid(arrays, matrix.reshape(-1, group, matrix.shape[1]), precision).steps
            squares = arrays.host((steps * steps).sum(axis=1))
            errors[index] += costs.reshape(-1, group).sum(axis=1, dtype=np.float64) @ squares
    errors *= [CHOSEN_LOSS[each.group] for each in choices]
    ratios: NDArray[np.float64] = errors / errors[0]
    return ratios
