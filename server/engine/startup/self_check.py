"""The self-check: the kernels against NumPy, and then replays of the graphs against eager steps."""

from __future__ import annotations

import logging
from collections.abc import Callable
from contextlib import nullcontext
from itertools import product

from ....gpu.backend import Backend
from ....gpu.device import KernelNeeds, MatmulUse
from ....gpu.driver import DeviceError
from ....gpu.sampling import Sampling
from ....gpu.selfcheck.attention import Feature
from ....gpu.selfcheck.kernels import ModelUses
from ....gpu.selfcheck.result_cache import SelfCheckResult
from ....gpu.spans import IN_SLOT, PAGE_TOKENS, Span
from ....models.blocks.attention import Attention, AttentionConfig
from ....models.decoder import Decoder
from ....models.matmul_uses import matmul_uses
from ....models.weights import ModelWeights
from ..distributed.process_group import ProcessGroup
from ..graphs import buckets
from ..request import SlottedAdapter
from ..runner import Runner

log = logging.getLogger(__name__)


def _kinds_of_attention(decoder: Decoder) -> list[tuple[int, Feature]]:
    blocks = (block for block in decoder.blocks if isinstance(block, Attention))
    latents = [
        (index, Feature.NONE) for index, shape in enumerate(decoder.capacity.attention) if shape.latent
    ]
    return [*dict.fromkeys((block.options.shape, _features(block.config)) for block in blocks), *latents]


def _features(config: AttentionConfig) -> Feature:
    used = {
        Feature.SCALE: config.score_scale is not None,
        Feature.SCALE_BY_POSITION: config.position_beta != 0,
        Feature.SINKS: config.sinks,
        Feature.VALUE_NORM: config.value_norm,
        Feature.K_IS_V: config.k_is_v,
        Feature.SHARED_KV: config.shares_kv,
    }
    return Feature(sum(feature.value for feature, on in used.items() if on))


class SelfCheck:
    """A clean pass of both halves is cached, and a later start then skips both."""

    def __init__(self, backend: Backend, group: ProcessGroup) -> None:
        self._backend, self._group = backend, group
        self._result: SelfCheckResult | None = None  # if the check is due
        self._clean = False

    def check_kernels(
        self, decoder: Decoder, weights: ModelWeights, needs: KernelNeeds, more: Callable[[], list[MatmulUse]]
    ) -> None:
        """`more` lists the vision encoder's matmuls."""
        if decoder.device.is_reference:
            return
        uses, attention = [*matmul_uses(decoder, weights), *more()], _kinds_of_attention(decoder)
        result = SelfCheckResult(decoder.device, f"kernels with {needs.kv_bits, attention}", uses)
        if not self._group.all(result.passed_before()):
            source = weights.embedding(decoder.loaded.shard)
            model = ModelUses(needs, uses, decoder.loaded.embedding, source, attention)
            self._result, self._clean = result, self._backend.self_check(model)

    def check_kernels_alone(self, decoder: Decoder, weights: ModelWeights, needs: KernelNeeds) -> None:
        """For a draft, whose graphs are the model's runner's."""
        self.check_kernels(decoder, weights, needs, list)
        if self._result and self._clean:
            self._result.record_pass()

    def capture_graphs(self, runner: Runner) -> None:
        """A graph pads its step, so all ranks have graphs or none has."""
        device = runner.decoder.device
        if device.is_reference:
            return
        if fault := self._capture(runner):
            runner.drop_graphs()
            message = "WARNING: on %s, %s. Serving without graphs, which is slower."
            log.warning(message, device.description, fault)
        elif self._result and self._clean:
            self._result.record_pass()

    def _capture(self, runner: Runner) -> str | None:
        eager, fault = self._trial(runner), None
        try:
            runner.capture_graphs()
        except DeviceError as error:
            fault = f"graphs cannot be captured ({error}); a lower --kv-tokens leaves them more memory"
        if fault := next(filter(None, self._group.share(fault)), None):
            return fault
        agree = self._group.all(self._trial(runner) == eager)
        return None if agree else "a graph replay disagrees with the eager step; please report this"

    def _trial(self, runner: Runner) -> list[bytes]:
        if not self._result:
            return []
        thorough = self._backend.profile.thorough
        # On a GPU, this is the first time that collectives run in a graph, so it gets their deadline.
        with self._group.link_trial() if thorough else nullcontext():
            return _trial_steps(runner, thorough)


def _trial_steps(runner: Runner, thorough: bool) -> list[bytes]:
    """Every kind of graph. Each step overwrites the last one's buffers, so stale results cannot pass.

    The sizes are those of buckets, since padding could change the kernels and so the last bits.
    """
    limits = runner.limits
    trials = [(2, 1, Sampling(temperature=0)), (1, 1, Sampling(top_k=5, top_p=0.9))]
    if thorough:
        rows = max(n for n in buckets(limits.step_tokens) if n <= min(limits.session_len, PAGE_TOKENS))
        samples = max(n for n in buckets(limits.step_samples) if n <= min(rows, 16))
        trials.append((rows, samples, Sampling()))

    results = []
    adapters = [None, SlottedAdapter(0, 0)] if limits.adapters else [None]
    for index, ((rows, samples, sampling), adapter) in enumerate(product(trials, adapters)):
        prompt = [(index + 7 * row) % runner.decoder.config.vocab_size for row in range(rows)]
        runner.admit(0, prompt, rows, (), sampling, adapter=adapter)
        got = runner.submit([Span(0, 0, rows, samples, new_pages=(0,))]).result()
        results.append(got["token"].tobytes() + got["logprob"].tobytes())
    if limits.drafts and min(limits.session_len, limits.step_samples) > 2:
        runner.admit(0, [1], 1, (), Sampling())
        got = runner.submit([Span(0, 0, 2, 2, new_pages=(0,), drafts=(2,))]).result()
        results.append(got["token"].tobytes() + got["logprob"].tobytes())
    if limits.drafter and min(limits.session_len - 2, limits.step_samples) > 2:
        length = 1 + limits.drafter.is_layer  # of a prompt, after which the drafter's pass has two rows
        runner.admit(0, [1] * length, length, (), Sampling())
        runner.submit([Span(0, 0, length, 1, new_pages=(0,))]).result()
        spans = [Span(0, length, length + 2, 2, drafts=(IN_SLOT,))]
        runner.run_drafter([[Span(0, 0, 2, 1)]], spans)
        results.append(runner.submit(spans).result()["logprob"].tobytes())
    return results
