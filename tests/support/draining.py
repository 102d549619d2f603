"""Runs a step loop until it is idle."""

from collections import defaultdict
from dataclasses import replace

from nybble.server.engine.loop import StepLoop


def plain_loop(runner, **limits):
    """Without speculation, whatever the runner has room for."""
    return StepLoop(runner, replace(runner.limits, drafts=0, **limits))


def drain(loop, *requests):
    """Each request's outputs, by its id."""
    outputs = defaultdict(list)
    for request in requests:
        loop.add(request)
    while loop.busy:
        for output in loop.step():
            outputs[output.id].append(output)
    return outputs
