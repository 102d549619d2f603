"""Requests with every kind of constraint, and a comparison of their answers with and without drafts."""

import json
from dataclasses import replace

import pytest

from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import Generate, TokenBytes
from nybble.server.engine.loop import StepLoop
from support.draining import drain

PIECES = TokenBytes([bytes([byte]) for byte in range(256)] + [b"ab", b'":', b"<s>"] + [b""] * 61, {258}, 259)
SCHEMA = {"type": "array", "items": {"enum": ["abab", "ba"]}, "minItems": 9, "maxItems": 9}
FEW = {5: 30.0, 6: 29.5}  # a random model that has only these to say soon repeats itself


def run(loop, *requests):
    outputs = drain(loop, *requests)
    return {
        id: ([token for each in got for token in each.tokens], got[-1].finish) for id, got in outputs.items()
    }


def requests(length):
    penalized = Sampling(1.2, 0.3, 0.1, temperature=0.5, top_k=2, seed=3, top_logprobs=2)
    grammar = f"start: %json {json.dumps({**SCHEMA, 'x-guidance': {'whitespace_flexible': False}})}"
    return [
        Generate(0, [5, 6, 6] * 19, length, Sampling(temperature=0), logit_bias={**FEW, -1: 1, 999: 1}),
        Generate(1, [6, 5] * 3, length, penalized, logit_bias=FEW),
        Generate(2, [5] * 4, 99, Sampling(seed=1), {7}, logit_bias={5: 50, 7: 99}, min_tokens=length - 3),
        Generate(3, list(b'["abab","ba",'), 5 * length, Sampling(seed=2), {258}, grammar=grammar),
    ]


def assert_same_answers(runner, asked, atol, **narrower):
    plain = run(StepLoop(runner, replace(runner.limits, drafts=0), PIECES), *asked)
    loop = StepLoop(runner, replace(runner.limits, **narrower), PIECES)
    for id, (tokens, finish) in run(loop, *asked).items():
        for got, wanted in zip(tokens, plain[id][0], strict=True):
            assert (got.id, len(got.top), finish) == (wanted.id, len(wanted.top), plain[id][1])
            assert got.logprob == pytest.approx(wanted.logprob, abs=atol)
    assert 0 < loop.stats.accepted < loop.stats.drafted
    return plain, loop
