from dataclasses import replace

import pytest

from nybble.models.synthetic import write_checkpoint
from nybble.server.engine.messages import EngineOptions
from nybble.server.engine.startup import start_runner
from nybble.tools.gpu_check.batching import LIMITS, check_batching
from support.fake_runner import VOCAB, FakeRunner


@pytest.mark.parametrize(
    ("device", "kv_cache", "layers", "tolerance"),
    [
        ("cpu", "auto", 2, 5e-3),
        ("emulator", "auto", 2, 3e-2),
        # With one layer, a key does not depend on the rounding of earlier attention, which could change a code.
        *((device, kv_cache, 1, 3e-2) for device in ("cpu", "emulator") for kv_cache in ("int8", "int4")),
    ],
)
def test_twenty_staggered_requests_match_their_solo_runs(tmp_path, device, kv_cache, layers, tolerance):
    options = EngineOptions(
        folder=str(write_checkpoint(tmp_path, group_size=64, num_hidden_layers=layers)),
        kv_cache=kv_cache,
        device=device,
        session_len=LIMITS.session_len,
        max_batch_size=LIMITS.slots,
        kv_tokens=512,
        step_tokens=LIMITS.step_tokens,
    )
    runner, ready = start_runner(options)
    result = check_batching(runner, ready.vocab_size)
    assert result.worst_error < tolerance
    assert result.tokens > 100
    assert min(result.prefix_hits, result.preemptions, result.cancellations) >= 4
    assert result.leaked_pages == 0


def test_a_device_that_mistakes_a_cached_page_is_caught():
    class Faulty(FakeRunner):
        def admit(self, slot, tokens, prompt_len, pages, sampling):
            super().admit(slot, tokens, prompt_len, [LIMITS.pages for _ in pages], sampling)

    limits = replace(LIMITS, pages=LIMITS.pages + 1)
    assert check_batching(FakeRunner(limits), VOCAB).worst_error == 0
    assert check_batching(Faulty(limits), VOCAB).worst_error > 1


def test_a_runner_that_is_too_small_is_refused():
    with pytest.raises(ValueError, match="do not fit"):
        check_batching(FakeRunner(replace(LIMITS, slots=2)), VOCAB)
