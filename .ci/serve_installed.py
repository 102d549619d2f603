"""Serve a tiny AWQ model on the device named in argv, from an installed copy, and compare with the oracle."""

import importlib.util
import sys
import tempfile
from pathlib import Path

import nybble
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import oracle
from support.served import served

assert Path(nybble.__file__).is_relative_to(sys.prefix), "nybble must come from the environment"
assert importlib.util.find_spec("torch") is None, "something has brought in torch"

with tempfile.TemporaryDirectory() as folder:
    model, prompt = write_checkpoint(Path(folder), group_size=64), list(range(20))
    with served(model, "--device", sys.argv[1]) as server:
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=0, echo=True, logprobs=1)
        assert server.open("/page/chat.js").status == 200, "the chat page is not in the package"
        print(server.log, end="")
    got = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    error = abs(oracle.logprobs(model, prompt)[range(19), prompt[1:]] - got).max()
print(f"Worst error of a log-probability: {error:.2g}")
assert error < 0.03
