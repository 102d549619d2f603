"""llama.cpp, through llama-cpp-python: makes a Q4_0 file with its own quantizer, and times it.

    llama.py convert FOLDER FILE          from a 16-bit checkpoint of Llama's architecture
    llama.py time FILE THREADS CONTEXT STEPS BATCH...

As in llama-bench, the time is that of `llama_decode` alone, with no sampling.
"""

from __future__ import annotations

import ctypes
import json
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import gguf
import llama_cpp as llama
import numpy as np


def convert(folder: Path, file: Path) -> None:
    config = json.loads((folder / "config.json").read_bytes())
    heads, layers = config["num_attention_heads"], config["num_hidden_layers"]
    kv_heads = config.get("num_key_value_heads", heads)
    with tempfile.TemporaryDirectory(dir=file.parent) as scratch:
        dense, packed = Path(scratch, "16.gguf"), Path(scratch, "4.gguf")
        writer = gguf.GGUFWriter(dense, "llama", use_temp_file=True)
        writer.add_tokenizer_model("none")
        writer.add_vocab_size(config["vocab_size"])
        writer.add_context_length(config["max_position_embeddings"])
        writer.add_embedding_length(config["hidden_size"])
        writer.add_feed_forward_length(config["intermediate_size"])
        writer.add_block_count(layers)
        writer.add_head_count(heads)
        writer.add_head_count_kv(kv_heads)
        writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
        writer.add_rope_freq_base(config.get("rope_parameters", config).get("rope_theta", 10000))
        names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, layers)
        for path in folder.glob("*.safetensors"):
            with gguf.utility.SafetensorsLocal(path) as tensors:
                for name, tensor in tensors.items():
                    values = gguf.dequantize(tensor.mmap_bytes(), gguf.GGMLQuantizationType[tensor.dtype])
                    values = values.reshape(tensor.shape).astype("f2" if len(tensor.shape) > 1 else "f4")
                    if count := {"q_proj": heads, "k_proj": kv_heads}.get(name.split(".")[-2]):
                        # Its RoPE rotates interleaved pairs, and transformers' the two halves of a head.
                        values = (
                            values.reshape(count, 2, -1, values.shape[1]).swapaxes(1, 2).reshape(values.shape)
                        )
                    writer.add_tensor(names.get_name(name, [".weight"]), values)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        settings = llama.llama_model_quantize_default_params()
        settings.ftype = llama.LLAMA_FTYPE_MOSTLY_Q4_0
        if llama.llama_model_quantize(bytes(dense), bytes(packed), ctypes.byref(settings)):
            sys.exit("llama.cpp could not quantize the model")
        packed.replace(file)


def measure(file: Path, threads: int, context: int, steps: int, batches: Sequence[int]) -> dict[str, Any]:
    """Tokens a second: for each figure, the better of flash attention on and off."""
    model = llama.llama_model_load_from_file(bytes(file), llama.llama_model_default_params())
    if not model:
        sys.exit(f"llama.cpp cannot load {file}")
    runs = {n: [_run(model, threads, n, context, steps, flash) for flash in (0, 1)] for n in batches}
    features = llama.llama_print_system_info().decode().partition(":")[2].split("|")
    return {
        "version": llama.__version__,
        "features": [each.split()[0] for each in features if "= 1" in each],
        "prefill": {batch: max(run[0] for run in own) for batch, own in runs.items()},
        "decode": {batch: max(run[1] for run in own) for batch, own in runs.items()},
    }


def _run(model: Any, threads: int, batch: int, context: int, steps: int, flash: int) -> tuple[float, float]:
    settings = llama.llama_context_default_params()
    settings.n_threads = settings.n_threads_batch = threads
    settings.n_seq_max, settings.n_ctx, settings.flash_attn_type = batch, batch * (context + steps), flash
    settings.n_batch = max(context, batch)
    state, step = llama.llama_init_from_model(model, settings), llama.llama_batch_init(settings.n_batch, 0, 1)
    rng, vocab = np.random.default_rng(0), llama.llama_vocab_n_tokens(llama.llama_model_get_vocab(model))

    def seconds(rows: Sequence[tuple[int, int]]) -> float:
        step.n_tokens = len(rows)
        for row, (sequence, position) in enumerate(rows):
            step.token[row], step.pos[row] = int(rng.integers(vocab)), position
            step.n_seq_id[row], step.seq_id[row][0], step.logits[row] = 1, sequence, position >= context - 1
        start = time.perf_counter()
        failed = llama.llama_decode(state, step)
        llama.llama_synchronize(state)
        took = time.perf_counter() - start
        if failed or not np.isfinite(llama.llama_get_logits_ith(state, -1)[0]):
            sys.exit("llama.cpp failed a step")
        return took

    def prefill(sequence: int) -> float:
        return seconds([(sequence, position) for position in range(context)])

    prefill(0)  # a warm-up
    memory = llama.llama_get_memory(state)
    llama.llama_memory_clear(memory, True)
    prefilling = prefill(0)
    for sequence in range(1, batch):  # each gets a copy of its own
        llama.llama_memory_seq_cp(memory, 0, sequence, -1, -1)
    decoding = median(seconds([(own, context + index) for own in range(batch)]) for index in range(steps))
    llama.llama_batch_free(step)
    llama.llama_free(state)
    return context / prefilling, batch / decoding


if __name__ == "__main__":
    llama.llama_backend_init()
    if sys.argv[1] == "convert":
        convert(Path(sys.argv[2]), Path(sys.argv[3]))
    else:
        threads, context, steps, *batches = map(int, sys.argv[3:])
        print(json.dumps(measure(Path(sys.argv[2]), threads, context, steps, batches)))
