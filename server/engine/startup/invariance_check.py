"""Checks at each start that --batch-invariant holds for this model, on this device and its libraries."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import accumulate, pairwise

from .... import NybbleError
from ....gpu.sampling import Sampling
from ....gpu.spans import Span, pages_for
from ..distributed.process_group import ProcessGroup
from ..request import SlottedAdapter
from ..runner import Runner

# The sizes of steps. On a GPU each takes another GEMM tile, and together they pass what one launch takes.
THOROUGH_CHUNKS, QUICK_CHUNKS = (1, 7, 24, 64, 100, 400, 1), (1, 8, 1)


def check_invariance(runner: Runner, group: ProcessGroup, thorough: bool) -> None:
    """A prompt in one step, and then in chunks. Its last logits depend on all of its rows."""
    if not runner.decoder.capacity.batch_invariant:
        return
    limits = runner.limits
    ends = list(accumulate(THOROUGH_CHUNKS if thorough else QUICK_CHUNKS))
    length = min(ends[-1], limits.step_tokens, limits.session_len)
    adapters = [None, SlottedAdapter(0, 0)] if limits.adapters else [None]
    whole, chunked = (
        [_last_logits(runner, length, stops, adapter) for adapter in adapters]
        for stops in ([length], [*(end for end in ends if end < length), length])
    )
    if not group.all(whole == chunked):
        raise NybbleError(
            f"--batch-invariant does not hold on {runner.decoder.device.description}: a prompt of {length} "
            "tokens gave other bits in pieces than whole. Leave the flag out, and please report this"
        )


def _last_logits(runner: Runner, length: int, ends: Iterable[int], adapter: SlottedAdapter | None) -> bytes:
    """A step samples all that it can, so that the head's size differs too."""
    prompt = [7 * position % runner.decoder.config.vocab_size for position in range(length)]
    runner.admit(0, prompt, length, (), Sampling(temperature=0), adapter=adapter)
    for start, stop in pairwise([0, *ends]):
        samples = min(stop - start, runner.limits.step_samples)
        new_pages = tuple(range(pages_for(start), pages_for(stop)))
        runner.submit([Span(0, start, stop, samples, new_pages)]).result()
    return runner.read_logits(samples)[-1:].tobytes()
