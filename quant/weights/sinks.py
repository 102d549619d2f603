"""Attention sinks, which count for far more in a fit than other tokens do.

A few tokens, above all a window's first, get a residual that is hundreds of times the usual size (Sun et al.,
2024). Every later token attends to them, so an error there moves every prediction. Yet seen through a norm
they are one token in hundreds, and a plain fit neglects them. They are nearly alike in every window, so
fitting them closely takes little from the rest.
"""

from __future__ import annotations

import numpy as np

from .arrays import Floats

USUAL = 4  # times the median token's mean square: up to this, a token counts once
# The most tokens that one counts for: in matrices that read a norm, and in those that add to the residual.
AT_INPUT, AT_OUTPUT = 256, 4096


def emphasis(residuals: Floats, hidden: int, most: int) -> Floats:
    """[windows * tokens][1]: a factor for each token's row in a least-squares fit."""
    squares = np.vecdot(residuals[..., :hidden], residuals[..., :hidden])
    relative = squares / (np.median(squares, axis=1, keepdims=True) + 1e-30)
    factors: Floats = np.sqrt((relative - (USUAL - 1)).clip(1, most)).reshape(-1, 1)
    return factors
