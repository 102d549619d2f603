"""Writes the PTX files beside it. Run it where `triton` is installed; it needs neither a GPU nor torch.

Triton lays out its own fragments, swizzles and pipelines, so these kernels check the emulator's reading of
mma, wgmma, ldmatrix and cp.async against one that is known to work on real cards.
"""

import re
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource


@triton.jit
def matmul(a, b, out, m, n, k, BLOCK: tl.constexpr, STEP: tl.constexpr):
    """out[m][n] = a[m][k] @ b[k][n], with n and k multiples of 16."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    columns = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[None, :]
    total = tl.zeros((BLOCK, BLOCK), tl.float32)
    for start in range(0, k, STEP):
        ks = start + tl.arange(0, STEP)
        left = tl.load(a + rows * k + ks[None, :], (rows < m) & (ks[None, :] < k), 0.0)
        right = tl.load(b + ks[:, None] * n + columns, (ks[:, None] < k) & (columns < n), 0.0)
        total = tl.dot(left, right, total)
    tl.store(out + rows * n + columns, total, (rows < m) & (columns < n))


@triton.jit
def whole_tiles(a, b, out, k, M: tl.constexpr, N: tl.constexpr, STEP: tl.constexpr, K_LAST: tl.constexpr):
    """out[M][N] = a @ b. With K_LAST they lie as a[M][k] and b[N][k], and else as a[k][M] and b[k][N]."""
    rows, columns = tl.arange(0, M)[:, None], tl.arange(0, N)[None, :]
    total = tl.zeros((M, N), tl.float32)
    for start in range(0, k, STEP):
        ks = start + tl.arange(0, STEP)
        left = tl.load(a + (rows * k + ks[None, :] if K_LAST else ks[None, :] * M + rows))
        right = tl.load(b + (columns * k + ks[:, None] if K_LAST else ks[:, None] * N + columns))
        total = tl.dot(left, right, total)
    tl.store(out + rows * N + columns, total)


@triton.jit
def attention(q, k, v, out, m, scale, BLOCK: tl.constexpr, HEAD: tl.constexpr):
    """Causal attention of one head over m tokens, with an online softmax."""
    rows = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)[:, None]
    dims = tl.arange(0, HEAD)[None, :]
    queries = tl.load(q + rows * HEAD + dims, rows < m, 0.0)
    peak = tl.full((BLOCK,), -float("inf"), tl.float32)
    mass = tl.zeros((BLOCK,), tl.float32)
    total = tl.zeros((BLOCK, HEAD), tl.float32)
    for start in range(0, (tl.program_id(0) + 1) * BLOCK, BLOCK):
        seen = start + tl.arange(0, BLOCK)
        keys = tl.load(k + seen[:, None] * HEAD + dims, seen[:, None] < m, 0.0)
        values = tl.load(v + seen[:, None] * HEAD + dims, seen[:, None] < m, 0.0)
        scores = tl.where(seen[None, :] <= rows, tl.dot(queries, tl.trans(keys)) * scale, -float("inf"))
        new_peak = tl.maximum(peak, tl.max(scores, 1))
        weights, decay = tl.exp(scores - new_peak[:, None]), tl.exp(peak - new_peak)
        mass = mass * decay + tl.sum(weights, 1)
        total = tl.dot(weights.to(tl.float16), values, total * decay[:, None])
        peak = new_peak
    tl.store(out + rows * HEAD + dims, (total / mass[:, None]).to(tl.float16), rows < m)


def write(name, kernel, types, constants, warps, arch=80):
    names = kernel.arg_names
    signature = dict(zip(names, [*types, *["constexpr"] * len(constants)], strict=True))
    # Without this promise Triton emits neither cp.async nor vector loads.
    aligned = {(i,): [["tt.divisibility", 16]] for i in range(len(types)) if names[i] not in ("m", "scale")}
    compiled = triton.compile(
        ASTSource(kernel, signature, constants, aligned),
        target=GPUTarget("cuda", arch, 32),
        options={"num_warps": warps, "num_stages": 3},
    )
    code = re.split(r"^\s*\.(?:file|section)\b", compiled.asm["ptx"], flags=re.MULTILINE)[0]
    lines = [" ".join(line.partition("//")[0].split()) for line in code.splitlines()]
    lines = [line for line in lines if line and not line.startswith((".loc ", "$L__tmp", "$L__func"))]
    header = [
        f"// Written by generate.py with Triton {triton.__version__}.",
        f"// threads={32 * warps} shared_bytes={compiled.metadata.shared}",
    ]
    Path(__file__).with_name(f"{name}.ptx").write_text("\n".join([*header, *lines, ""]))


if __name__ == "__main__":
    for half in ("fp16", "bf16"):
        types = [f"*{half}", f"*{half}", "*fp32", "i32", "i32", "i32"]
        write(f"matmul_{half}", matmul, types, {"BLOCK": 64, "STEP": 32}, warps=4)
    write("attention", attention, ["*fp16"] * 4 + ["i32", "fp32"], {"BLOCK": 32, "HEAD": 32}, warps=2)

    # Triton swizzles by the length of a tile's rows, up to 128 bytes, and cuts longer rows into panels.
    for half, m, n, step, k_last in [
        ("fp16", 128, 16, 64, True),
        ("bf16", 64, 32, 32, True),
        ("fp16", 64, 16, 16, True),
        ("bf16", 64, 128, 16, False),
        ("fp16", 64, 16, 32, False),
    ]:
        name = f"wgmma_{half}_{m}x{n}x{step}_{'k_last' if k_last else 'k_first'}"
        constants = {"M": m, "N": n, "STEP": step, "K_LAST": k_last}
        write(name, whole_tiles, [f"*{half}", f"*{half}", "*fp32", "i32"], constants, m // 16, arch=90)
    write(
        "attention_wgmma", attention, ["*fp16"] * 4 + ["i32", "fp32"], {"BLOCK": 64, "HEAD": 32}, 4, arch=90
    )
