from dataclasses import replace

import pytest

from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import kv_choice
from nybble.server.engine.startup.start import start_runner
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from nybble.tools.gpu_check.batching import LIMITS, check_batching
from support.fake_runner import VOCAB, FakeRunner


def start(folder, device, kv_cache="auto"):
    options = EngineOptions(
        folder=str(folder),
        device=device,
        dtype="float32" if device == "cpu" else "auto",
        kv_cache=kv_cache,
        session_len=LIMITS.session_len,
        max_batch_size=LIMITS.slots,
        kv_tokens=512,
        step_tokens=LIMITS.step_tokens,
    )
    return start_runner(options)[0]


@pytest.mark.parametrize(("device", "tolerance"), [("cpu", 5e-3), ("emulator", 3e-2)])
def test_twenty_staggered_requests_match_their_solo_runs(tmp_path, device, tolerance):
    result = check_batching(start(write_checkpoint(tmp_path, group_size=64), device), 320)
    assert result.worst_error < tolerance
    assert result.tokens > 100
    assert min(result.prefix_hits, result.preemptions, result.cancellations) >= 4
    assert result.leaked_pages == 0


@pytest.mark.parametrize("kv_cache", ["int8", "int4"])
def test_packed_pages_survive_eviction_and_preemption(tmp_path, monkeypatch, kv_cache):
    """A last bit can change a code. One 16-bit layer keeps that rare, and the devices share a transform."""
    folder, gathered, gather = write_checkpoint(tmp_path, num_hidden_layers=1), [], kv_choice._statistics
    monkeypatch.setattr(
        kv_choice, "_statistics", lambda *given: gathered.append(gather(*given)) or gathered[0]
    )
    numpy, kernels = start(folder, "cpu", kv_cache), start(folder, "emulator", kv_cache)
    # Float16 changes enough codes that the devices can only be held to what the format itself loses.
    loss = check_batching(numpy, 320, start(folder, "cpu")).worst_error
    for batched, solo, tolerance in ((numpy, numpy, 3e-2), (kernels, kernels, 3e-2), (kernels, numpy, loss)):
        result = check_batching(batched, 320, solo)
        assert result.worst_error < tolerance
        assert min(result.prefix_hits, result.preemptions) >= 4


def test_a_device_that_mistakes_a_cached_page_is_caught():
    class Faulty(FakeRunner):
        def admit(self, slot, tokens, prompt_len, pages, *settings):
            self._rope_tables.setdefault(LIMITS.pages, 0)  # so that only the answers can give it away
            super().admit(slot, tokens, prompt_len, [LIMITS.pages for _ in pages], *settings)

    limits = replace(LIMITS, pages=LIMITS.pages + 1)
    assert check_batching(FakeRunner(limits), VOCAB).worst_error == 0
    assert check_batching(Faulty(limits), VOCAB).worst_error > 1


def test_a_runner_that_is_too_small_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        check_batching(FakeRunner(replace(LIMITS, slots=2)), VOCAB)
