"""Attention over heads of 512 and over the latent, in the emulator."""

from dataclasses import replace
from functools import partial

import numpy as np
import pytest

from nybble.gpu.attention import AttentionOptions, AttentionShape
from nybble.gpu.cuda.device import KernelDevice
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.tools.bench import workloads
from support.devices import CAPACITY, EMULATED, open_device
from support.wide_attention import Heads, Latent

LAYERS = {"heads": partial(Heads, heads=6, kv_heads=2), "latent": partial(Latent, heads=20)}
SHAPES = {"heads": AttentionShape(8, 1, 512), "latent": AttentionShape(20, 1, 576, latent=512)}
USUAL = {(16, "float16-forward"), (4, "bfloat16-reverse")}
CI = {(8, "float16-reverse"), (16, "bfloat16-reverse"), (4, "float16-forward")}
BUILDS = [
    pytest.param(*case, marks=() if case in USUAL else pytest.mark.exhaustive) for case in sorted(USUAL | CI)
]
FIRST = EMULATED[0]
every_layer = pytest.mark.parametrize("layer", LAYERS)


@every_layer
@pytest.mark.parametrize(("bits", "kind"), BUILDS)
def test_prefills_beside_decodes_whole_and_split(layer, bits, kind):
    """The prefill crosses a page, in several items. The long decode goes round the ring."""
    own = LAYERS[layer](kind, bits)
    own.check([(53, 77), (200, 201), (0, 1)], wave=1, prefill_wave=1)
    own.check([(125, 130), (200, 201), (0, 2)])


@every_layer
@pytest.mark.parametrize("kind", [FIRST, "bfloat16-reverse"])
def test_drafts_across_the_end_of_a_page(layer, kind):
    """The latent's first item sees nothing of the last page, so one of its splits is empty."""
    LAYERS[layer](kind, 16 if kind == FIRST else 4).check([(124, 129), (0, 3)], drafts=True)


@pytest.mark.parametrize(("heads", "pages"), [(2, 11), (9, 3), (128, 2)])
def test_the_merge_with_more_splits_than_queries_and_with_fewer(heads, pages):
    Latent(FIRST, 16, heads, adjacent=False).check([(64 * pages - 1, 64 * pages)])


@pytest.mark.parametrize(("parts", "norms", "pairs"), [(0, 1, 64), (1, 3, 256), (2, 2, 8), (2, 0, 256)])
def test_rows_with_no_keys_or_no_values_and_each_norm(parts, norms, pairs):
    Heads(FIRST, 16, 4, 2, parts=parts, norms=norms, pairs=pairs).check([(20, 23), (7, 8)])


@every_layer
def test_unscaled_scores_raise_the_base_again_and_again(layer):
    LAYERS[layer](FIRST, 16, scale=1.0).check([(150, 151), (90, 93)], wave=1)


@every_layer
@pytest.mark.parametrize(("bits", "kind"), sorted(USUAL))
def test_a_row_has_the_same_bits_in_any_step(layer, bits, kind):
    own = LAYERS[layer](kind, bits, scale=0.3, batch_invariant=True)
    own.invent(0, 58)
    rows = own.random(12, own.width)
    together = own.step([(58, 70)], rows)
    apart = [own.step([(58 + a, 58 + b)], rows[a:b]) for a, b in ((0, 1), (1, 8), (8, 12))]
    assert np.isfinite(together.astype(np.float32)).all() and together.tobytes() == np.vstack(apart).tobytes()


@every_layer
@pytest.mark.parametrize("bits", [16, pytest.param(8, marks=pytest.mark.exhaustive), 4])
def test_decode_reads_the_cache_once_without_bank_conflicts(layer, bits):
    """Counted in sectors. Every warp reads a packed token's ranges and its own part of a centre, from L2."""
    device, length = open_device(FIRST, sms=1, attention=(SHAPES[layer],)), 1024
    work = workloads.attention(device, bits, 1, length - 1, length, copies=lambda _: 1)
    work.launches[0]()
    device.driver.record().wait()
    lines = device.driver.counters.by_line("wide_attention")
    token_bytes = {"heads": 2, "latent": 1}[layer] * (64 * bits + 4 * (bits < 16)) + 128 * (layer == "latent")
    fetched = sum(32 * counts.sectors_read for line, counts in lines.items() if "cp.async" in line)
    assert 1 <= fetched / (length * token_bytes) <= (1 if bits == 16 else 1.25)
    # Position 0 has a centre of its own.
    assert sum(counts.bank_conflicts for counts in lines.values()) <= 64 * (bits < 16 and layer == "heads")


@pytest.mark.parametrize(("layer", "name"), [("heads", "heads of 512"), ("latent", "latent attention")])
@pytest.mark.parametrize("arch", [70, 75])
def test_an_older_card_is_refused_by_name(layer, name, arch):
    with pytest.raises(DeviceError, match=f"{name} needs 99 KiB of shared memory.*--device cpu"):
        KernelDevice(EmulatedDriver(arch=arch), np.float16, replace(CAPACITY, attention=(SHAPES[layer],)))


def test_what_the_kernels_lack_is_refused():
    with pytest.raises(DeviceError, match="no sliding window"):
        open_device(FIRST, attention=(AttentionShape(2, 1, 512, window=64),))
    with pytest.raises(DeviceError, match="only latents of 512 and 64"):
        open_device(FIRST, attention=(AttentionShape(2, 1, 320, latent=256),))
    with pytest.raises(DeviceError, match="no gates"):
        Heads(FIRST, 16, 2, 1, parts=4).check([(0, 1)])
    own = Heads(FIRST, 16, 2, 1)
    attend = own.attend
    own.attend = lambda *given: attend(*given[:-1], AttentionOptions(position_beta=0.1))
    with pytest.raises(DeviceError, match="scale by position"):
        own.check([(0, 1)])
