"""A layer's weights by role, whichever block has them."""

from types import SimpleNamespace


def by_role(layer):
    found = {role: each for block in layer for role, each in (*block.gains.items(), *block.matrices.items())}
    return SimpleNamespace(**found, experts=layer[-1].experts)
