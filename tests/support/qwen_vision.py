"""Qwen3.5 with images, in float64 and from the equations. It shares no code with nybble.

Patches stay in the image's order here, and are brought together only for the merger.
"""

import math

import numpy as np

from . import oracle


def embeddings(folder, pixels):
    """[rows][columns][hidden], of an RGB image whose sides are whole tokens."""
    model = oracle.Model(folder, 1, 0, False)
    settings = model.config["vision_config"]
    patch, heads, fold = settings["patch_size"], settings["num_heads"], settings.get("spatial_merge_size", 2)

    def tensor(name):
        return model.tensors[f"model.visual.{name}"].astype(np.float64)

    def linear(x, name):
        return x @ tensor(f"{name}.weight").T + tensor(f"{name}.bias")

    def norm(x, name):
        x = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + 1e-6)
        return x * tensor(f"{name}.weight") + tensor(f"{name}.bias")

    rows, columns = len(pixels) // patch, pixels.shape[1] // patch
    frames = np.stack([(pixels / 255 - 0.5) / 0.5] * 2).reshape(2, rows, patch, columns, patch, 3)
    x = np.einsum("tryqxc,octyx->rqo", frames, tensor("patch_embed.proj.weight"), optimize=True)
    side = math.isqrt(len(table := tensor("pos_embed.weight")))
    down, across = (hats(count, side) for count in (rows, columns))
    x += np.einsum("ry,qx,yxo->rqo", down, across, table.reshape(side, side, -1), optimize=True)
    x = x.reshape(rows * columns, -1) + tensor("patch_embed.proj.bias")

    size = x.shape[1] // heads
    speeds = 10000 ** -(np.arange(0, size // 2, 2) / (size // 2))
    turn = np.exp(1j * np.array([[*(r * speeds), *(c * speeds)] for r, c in np.ndindex(rows, columns)]))
    for layer in (f"blocks.{n}" for n in range(settings["depth"])):
        qkv = linear(norm(x, f"{layer}.norm1"), f"{layer}.attn.qkv").reshape(len(x), 3, heads, size)
        q, k, v = qkv.transpose(1, 2, 0, 3)
        q, k = ((each[..., : size // 2] + 1j * each[..., size // 2 :]) * turn for each in (q, k))
        weights = np.exp(oracle.log_softmax((q @ k.conj().swapaxes(1, 2)).real / size**0.5))
        x = x + linear((weights @ v).swapaxes(0, 1).reshape(x.shape), f"{layer}.attn.proj")
        up = linear(norm(x, f"{layer}.norm2"), f"{layer}.mlp.linear_fc1")
        up *= (1 + np.tanh((2 / np.pi) ** 0.5 * (up + 0.044715 * up**3))) / 2
        x = x + linear(up, f"{layer}.mlp.linear_fc2")

    x = norm(x, "merger.norm").reshape(rows, columns, -1)
    joined = np.concatenate([x[r::fold, c::fold] for r, c in np.ndindex(fold, fold)], axis=-1)
    up = linear(joined, "merger.linear_fc1")
    return linear(up * np.vectorize(math.erfc)(-up / 2**0.5) / 2, "merger.linear_fc2")


def hats(count, side):
    """[count][side]: the weights of linear interpolation, with the first and the last points in line."""
    return np.maximum(1 - np.abs(np.linspace(0, side - 1, count)[:, None] - np.arange(side)), 0)


def logprobs(folder, ids, images):
    """As the oracle's. `images` has the pixels of each, by the index of its first token."""
    given, places = {}, []
    while len(places) < len(ids):
        now = max(map(max, places), default=-1) + 1
        if len(places) in images:
            grid = embeddings(folder, images[len(places)])
            for row, column in np.ndindex(grid.shape[:2]):
                given[len(places)] = grid[row, column]
                places.append((now, now + row, now + column))
        else:
            places.append((now, now, now))
    return oracle.logprobs(folder, ids, embeddings=given, places=np.array(places))
