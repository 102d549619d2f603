"""Runs a step loop until it is idle."""

from collections import defaultdict


def drain(loop, *requests):
    """Each request's outputs, by its id."""
    outputs = defaultdict(list)
    for request in requests:
        loop.add(request)
    while loop.busy:
        for output in loop.step():
            outputs[output.id].append(output)
    return outputs
