"""The loop's part of an embedding model. To the scheduler, an embedding is an answer of one token."""

from __future__ import annotations

import numpy as np
from msgspec.structs import replace
from numpy.typing import NDArray

from ...gpu.sampling import NOT_FINITE
from .ipc.messages import Output, Token
from .request import ScheduledStep
from .scheduler import Scheduler


def commit_embeddings(scheduler: Scheduler, step: ScheduledStep, rows: NDArray[np.float32]) -> list[Output]:
    """In place of `Scheduler.commit`. There is a row from pooling.py for each span with a sample."""
    ending = (choice for span, choice in zip(step.spans, step.choices, strict=True) if span.samples)
    row_of = {(choice.request.id, choice.index): row for choice, row in zip(ending, rows, strict=True)}
    samples = tuple(Token(0 if np.isfinite(row).all() else NOT_FINITE, 0.0) for row in rows)

    def with_embedding(output: Output) -> Output:
        return replace(output, tokens=(), finish="stop", embedding=row_of[output.id, output.choice].tobytes())

    return [each if each.error else with_embedding(each) for each in scheduler.commit(step, samples)]
