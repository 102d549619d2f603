"""Real weights. The answers are the greedy ones of transformers 5.27, in float32, with its PIL processor."""

import hashlib

import pytest

from support.drawings import questions
from support.served import served

pytestmark = pytest.mark.exhaustive

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
ANSWERS = {  # the prompt's length and the hash of its ids; the answer, and its log-probability
    "circle": (82, "a67f7ccd519a", " The shape is a circle.", -3.312),
    "text first": (
        79,
        "c72f1e25f2e8",
        " This image has a single blue triangle on a yellow background.",
        -7.877,
    ),
    "two turns": (164, "ad91ab58d5e2", " A blue circle.", -1.199),
    "sign": (346, "e6d608feb9e5", " Open 24 Hours.", -0.275),
    "traffic light": (
        349,
        "321c6305159c",
        " A street sign with three circular symbols for red, yellow, and green.",
        -5.104,
    ),
    "house": (
        612,
        "03f3f50b3e41",
        " In this image we can see a house. In the background there is the sun.",
        -7.791,
    ),
    "no image": (15, "3066912dd0b2", " The capital of France is Paris.", -0.643),
}


@pytest.fixture(scope="module")
def server():
    with served(MODEL, "--device", "cpu", "--session-len", "2048") as server:
        yield server


@pytest.mark.parametrize("name", ANSWERS)
def test_smolvlm_answers_as_in_transformers(server, name):
    length, digest, text, logprob = ANSWERS[name]
    messages = questions()[name]
    ids = server.post("/tokenize", messages=messages)["tokens"]
    assert (len(ids), hashlib.sha256(str(ids).encode()).hexdigest()[:12]) == (length, digest)
    reply = server.post(
        "/v1/chat/completions", messages=messages, max_tokens=24, temperature=0, logprobs=True
    )
    (choice,) = reply["choices"]
    assert choice["message"]["content"] == text
    assert sum(token["logprob"] for token in choice["logprobs"]["content"]) == pytest.approx(
        logprob, abs=0.05
    )
