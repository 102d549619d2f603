"""One row's routing in plain Python."""

import math
from dataclasses import replace

import numpy as np

from nybble.gpu.device import upload


def with_arrays(rng, router, count, *, scaled=False):
    bias, scales = rng.uniform(-0.3, 0.3, (2, count)).astype(np.float32)
    return replace(
        router, bias=bias if router.sigmoid else None, expert_scales=1 + scales if scaled else None
    )


def on_device(device, router):
    arrays = {name: getattr(router, name) for name in ("bias", "expert_scales")}
    return replace(
        router, **{name: upload(device, each) for name, each in arrays.items() if each is not None}
    )


def routed(logits, top_k, router):
    """The weight of each chosen expert, the likeliest first. `top_k` counts a shared one."""
    count = len(logits)
    if router.sigmoid:
        scores = [1 / (1 + math.exp(-logit)) for logit in logits]
        keys = [score + float(bias) for score, bias in zip(scores, router.bias, strict=True)]
    else:
        keys = scores = [math.exp(logit) / sum(map(math.exp, logits)) for logit in logits]
    size = count // router.groups
    groups = [range(first, first + size) for first in range(0, count, size)]
    groups.sort(key=lambda group: -sum(sorted(keys[expert] for expert in group)[-2:]))
    allowed = sorted(expert for group in groups[: router.top_groups] for expert in group)
    top = sorted(allowed, key=lambda expert: -keys[expert])[: top_k - router.shared]
    total = sum(scores[expert] for expert in top) if router.normalise else 1
    scales = [1] * count if router.expert_scales is None else router.expert_scales.tolist()
    weights = {expert: scores[expert] / total * router.scale * scales[expert] for expert in top}
    return weights | ({count: 1} if router.shared else {})
