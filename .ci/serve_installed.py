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

# Bounds by --dtype. The CPU's kernels quantize the inputs of 4-bit weights to 8 bits, and NumPy does not.
BOUNDS = {"cpu": {"float32": 1e-4, "auto": 0.2}, "emulator": {"auto": 0.03}}


def worst_error(model, *flags):
    prompt = list(range(20))
    with served(model, *flags) as server:
        reply = server.post("/v1/completions", prompt=prompt, max_tokens=0, echo=True, logprobs=1)
        assert server.open("/page/chat.js").status == 200, "the chat page is not in the package"
        print(server.log, end="")
    got = reply["choices"][0]["logprobs"]["token_logprobs"][1:]
    return abs(oracle.logprobs(model, prompt)[range(19), prompt[1:]] - got).max()


with tempfile.TemporaryDirectory() as folder:
    model, device = write_checkpoint(Path(folder), group_size=64), sys.argv[1]
    for dtype, bound in BOUNDS[device].items():
        error = worst_error(model, "--device", device, "--dtype", dtype)
        print(f"Worst error of a log-probability: {error:.2g}")
        assert error < bound
