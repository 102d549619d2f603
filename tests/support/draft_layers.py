"""Runs a draft layer by hand, as start-up has loaded it, and compares it with the oracle."""

from unittest import mock

import numpy as np

from nybble.gpu.device import upload, upload_batch, upload_tables
from nybble.gpu.spans import Span
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import start
from support import oracle
from support.oracle_draft import draft_logprobs
from support.ranks import BACKENDS

IDS, DRAFTS = [(37 * n + 11) % 300 for n in range(12)], [5, 250]


def started(folder, backend="numpy", group=start.ONE_RANK, **options):
    """The model's decoder, and its `Draft`."""
    sizes = {"max_batch_size": 2, "session_len": 64, "step_tokens": 16, "tp": group.size}
    options = EngineOptions(folder=str(folder), **BACKENDS[backend], **sizes | options)
    with mock.patch.object(start, "Runner", wraps=start.Runner) as made:
        runner, _ = start.start_runner(options, group=group)
    return runner.decoder, made.call_args.kwargs["draft"]


def run(decoder, tokens, states, span, **fed):
    """The span's hidden states, and its log-probabilities."""
    device = decoder.device
    tables = upload_tables(device, np.array([tokens]), np.zeros((1, 1)))
    batch = upload_batch(device, [span], device.attention_work, 1)
    hidden = device.read(decoder.forward(batch, tables, states, **fed))
    decoder.logits(batch)
    return hidden, oracle.log_softmax(decoder.read_logits(span.samples).astype(np.float64))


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
    model, draft = started(folder, backend, speculate="mtp", **options)
    found = np.abs(layer_logprobs(model, draft.decoder) - draft_logprobs(folder, IDS, DRAFTS)).max(axis=1)
    return found[: -len(DRAFTS)].max(), found[-len(DRAFTS) :].max()
