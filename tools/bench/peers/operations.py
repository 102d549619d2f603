"""torch's counterparts of single kernels. Each checks some of its result against float32."""

from __future__ import annotations

from functools import partial

import torch
from harness import Bench, check, serve
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right
from torch.nn.functional import scaled_dot_product_attention

CHECKED_ROWS = 4
FUSED = [SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION]


def dense(bench: Bench, tokens: int, outputs: int, inputs: int) -> float:
    """cuBLAS, on a GPU."""
    x, weights = bench.random(tokens, inputs), bench.random(outputs, inputs) / inputs**0.5
    launches = [partial(torch.mm, x, copy.T) for (copy,) in bench.cold_copies(weights)]
    seconds, got = bench.seconds_each(launches)
    check(got[-CHECKED_ROWS:], x[-CHECKED_ROWS:].float() @ weights.float().T, 0.005)
    return float(seconds)


def int4(bench: Bench, tokens: int, outputs: int, inputs: int, group: int) -> float:
    """It takes only bfloat16 on a GPU. A weight is (code - 8) * scale + offset."""
    x = bench.random(tokens, inputs, dtype=torch.bfloat16)
    codes = torch.randint(16, (outputs, inputs), dtype=torch.int32, device=bench.device)
    ranges = bench.random(inputs // group, outputs, 2, dtype=torch.bfloat16) / inputs**0.5
    if bench.on_gpu:
        pairs = (codes[:, ::2] << 4 | codes[:, 1::2]).to(torch.uint8)
        inner_tiles = next(count for count in (8, 4, 2) if inputs % (16 * count) == 0)
        packed, multiply = torch._convert_weight_to_int4pack(pairs, inner_tiles), torch._weight_int4pack_mm
    else:
        packed = torch._convert_weight_to_int4pack_for_cpu(codes, 1)
        multiply = torch._weight_int4pack_mm_for_cpu
    launches = [partial(multiply, x, copy, group, own) for copy, own in bench.cold_copies(packed, ranges)]
    seconds, got = bench.seconds_each(launches)

    scales, offsets = ranges.float().permute(2, 1, 0)[..., None]
    weights = ((codes.view(outputs, -1, group) - 8) * scales + offsets).view(outputs, inputs)
    check(got[-CHECKED_ROWS:], x[-CHECKED_ROWS:].float() @ weights.T, 0.02)
    return float(seconds)


def int8(bench: Bench, tokens: int, outputs: int, inputs: int) -> float:
    """cuBLAS on a GPU, which takes no fewer than 17 tokens. Only the integer sums: no rounding or scaling."""
    x, weights = (
        torch.randint(-128, 128, (rows, inputs), dtype=torch.int8, device=bench.device)
        for rows in (max(tokens, 32), outputs)
    )
    launches = [partial(torch._int_mm, x, copy.T) for (copy,) in bench.cold_copies(weights)]
    seconds, got = bench.seconds_each(launches)
    check(got[-CHECKED_ROWS:], x[-CHECKED_ROWS:].float() @ weights.float().T, 1e-4)
    return float(seconds)


def attention(
    bench: Bench, requests: int, start: int, stop: int, heads: int, kv_heads: int, head_size: int
) -> float:
    """Positions [start, stop) of each request, over a cache that is contiguous and already written."""
    queries = bench.random(requests, heads, stop - start, head_size)
    keys, values = (bench.random(requests, kv_heads, stop, head_size) for _ in range(2))
    mask = causal_lower_right(stop - start, stop) if stop - start > 1 else None
    attend = partial(scaled_dot_product_attention, queries, attn_mask=mask, enable_gqa=heads > kv_heads)
    with sdpa_kernel(FUSED):
        seconds, got = bench.seconds_each(
            [partial(attend, *cache) for cache in bench.cold_copies(keys, values)]
        )

    first = queries[-1, :, :CHECKED_ROWS].float()  # the rows from which the mask hides most
    keys, values = (each[-1].float().repeat_interleave(heads // kv_heads, dim=0) for each in (keys, values))
    seen = torch.ones(first.shape[1], stop, dtype=torch.bool, device=bench.device).tril(start)
    scores = (first @ keys.mT / head_size**0.5).masked_fill(~seen, -torch.inf)
    check(got[-1, :, :CHECKED_ROWS], scores.softmax(dim=-1) @ values, 0.005)
    return float(seconds)


if __name__ == "__main__":
    serve({"dense": dense, "int4": int4, "int8": int8, "attention": attention})
