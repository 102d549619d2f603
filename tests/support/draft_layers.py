"""Runs a draft layer by hand, as start-up has loaded it, and compares it with the oracle."""

import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from unittest import mock

import numpy as np

from nybble.gpu.device import upload, upload_batch, upload_tables
from nybble.gpu.spans import Span
from nybble.server.engine.distributed.process_group import ProcessGroup
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import start
from support import oracle
from support.oracle_draft import draft_logprobs
from support.ranks import BACKENDS

IDS, DRAFTS = [(37 * n + 11) % 300 for n in range(12)], [5, 250]


def started(folder, backend="numpy", **options):
    """The model's decoder, and its `Draft`."""
    return on_threads(folder, backend, lambda *both: both, **options)[0]


def on_threads(folder, backend, work, tp=1, **options):
    """What `work` makes of those two on each rank."""
    sizes = {"max_batch_size": 2, "session_len": 64, "step_tokens": 16, "tp": tp}
    options = EngineOptions(folder=str(folder), **BACKENDS[backend], **sizes | options)
    barrier, values = threading.Barrier(tp, timeout=200), [None] * tp

    def all_gather(rank, own):
        values[rank] = own.value
        barrier.wait()
        gathered = list(values)
        barrier.wait()
        return gathered

    def run_rank(rank):
        runner, _ = start.start_runner(options, group=ProcessGroup(rank, tp, partial(all_gather, rank)))
        (call,) = (call for call in made.call_args_list if call.args[0] is runner.decoder)
        return work(runner.decoder, call.kwargs["draft"])

    with mock.patch.object(start, "Runner", wraps=start.Runner) as made, ThreadPoolExecutor(tp) as threads:
        return list(threads.map(run_rank, range(tp)))


def run(decoder, tokens, states, span, **fed):
    """The span's hidden states, and its log-probabilities."""
    device = decoder.device
    tables = upload_tables(device, np.array([tokens]), np.zeros((1, 1)))
    batch = upload_batch(device, [span], device.attention_work, 1)
    hidden = device.read(decoder.forward(batch, tables, states, **fed))
    decoder.logits(batch)
    logits = decoder.read_logits(span.samples)
    return hidden, oracle.log_softmax(logits.astype(np.float64)) if decoder.is_sampler else logits


def layer_logprobs(model, layer):
    """As `draft_logprobs` gives them for IDS and DRAFTS."""
    span = Span(0, 0, len(IDS) - 1, len(IDS) - 1)
    hidden, _ = run(model, IDS, model.new_states(1, 64), span)
    states, rows = layer.new_states(1, 64), []
    for own in [False] + [True] * len(DRAFTS):
        fed = upload(layer.device, hidden)
        hidden, logprobs = run(layer, IDS[1:] + DRAFTS, states, span, hidden=fed, own=own)
        span, hidden = Span(0, span.stop, span.stop + 1, 1), hidden[-1:]
        rows.append(logprobs)
    return np.vstack(rows)


def errors(folder, backend="numpy", **options):
    """The worst of the first pass, and of the later ones."""
    ranks = on_threads(
        folder, backend, lambda model, draft: layer_logprobs(model, draft.decoder), speculate="mtp", **options
    )
    found = np.abs(ranks[0] - draft_logprobs(folder, IDS, DRAFTS)).max(axis=1)
    return found[: -len(DRAFTS)].max(), found[-len(DRAFTS) :].max()
