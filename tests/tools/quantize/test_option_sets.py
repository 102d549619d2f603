"""Whatever the options, the server loads the output unaided, and it is as near the source as reported."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.start import start_runner
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.tools.quantize.job import quantize
from support import oracle
from support.scoring import worst_error

METHODS = [("smooth", None), *((method, group) for method in ("awq", "rtn") for group in (32, 64, 128))]
IN_CI = [("awq", 32, 8), ("smooth", None, 1)]
CASES = [(*method, batch_size) for method in METHODS for batch_size in (1, 8)]


@pytest.mark.parametrize(
    ("method", "group_size", "batch_size"),
    [pytest.param(*case, marks=() if case in IN_CI else pytest.mark.exhaustive) for case in CASES],
)
def test_the_output_serves_and_its_divergence_is_true(
    model, options, text, tmp_path, method, group_size, batch_size
):
    chosen = {"method": method, "group_size": group_size, "eval_text": text}
    report = quantize(model, tmp_path, replace(options, batch_size=batch_size, eval_samples=1), **chosen)
    runner, _ = start_runner(EngineOptions(folder=str(tmp_path), device="cpu", dtype="float32"))
    ids = Tokenizer(tmp_path, vocab_size=320, stop_ids=()).encode(text.read_text())[: options.calib_seqlen]
    theirs, ours = (oracle.logprobs(folder, ids)[:-1] for folder in (model, tmp_path))
    assert report.accuracy.kl == pytest.approx((np.exp(theirs) * (theirs - ours)).sum(-1).mean(), rel=0.1)
    # In W8A8, an activation on an edge may round the other way than in float64, so the engine and the oracle
    # can differ by a part of what rounding does in all.
    allowed = np.abs(theirs - ours).max() if method == "smooth" else 1e-3
    assert worst_error(runner, tmp_path, prompt_lengths=[20]) < allowed
