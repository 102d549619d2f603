"""The statistics from which a quantized KV cache takes its scales."""

import numpy as np
from safetensors.numpy import load_file, save_file

from nybble.gpu.cpu.device import CpuDevice
from nybble.models.checkpoint.reader import open_weights
from nybble.models.config import read_config
from nybble.models.decoder import Decoder, LoadedModel, capacity_of
from nybble.models.sharding import whole
from nybble.quant.kv.statistics import gather_statistics
from nybble.tools.dev.synthetic.decoder import GEMMA4_WHOLE, write_checkpoint
from support import oracle
from support.ranks import NUMPY, on_ranks


def test_they_are_of_the_heads_after_qk_norm(tmp_path):
    """Less its gain, a normed head has a mean square of 1."""
    folder = write_checkpoint(tmp_path, model_type="qwen3", head_dim=64, num_hidden_layers=1)
    config, tensors = read_config(folder), load_file(folder / "model.safetensors")
    device = CpuDevice(capacity_of(config, 16, 2, 2))
    decoder = Decoder(device, LoadedModel(device, open_weights(folder, config), whole(config)))
    (found,) = gather_statistics(decoder, range(12), [1])
    for name, squares in (("q", found.query_power), ("k", found.key_variance + found.key_mean**2)):
        gain = tensors[f"model.layers.0.self_attn.{name}_norm.weight"].astype(np.float64)
        np.testing.assert_allclose((squares / gain**2).mean(axis=-1), 1, rtol=1e-3)


def test_a_hybrids_are_of_its_attention_layers_with_one_state_over_several_steps(tmp_path, monkeypatch):
    folder, text, openers = write_checkpoint(tmp_path, model_type="qwen3_5"), range(40), [5, 9, 7]
    config = read_config(folder)
    device = CpuDevice(capacity_of(config, 16, 1, 1))
    decoder = Decoder(device, LoadedModel(device, open_weights(folder, config), whole(config)))
    (found,) = gather_statistics(decoder, text, openers)

    seen, project = [], oracle.Model.project
    monkeypatch.setattr(oracle.Model, "project", lambda *given: seen.append(project(*given)) or seen[-1])
    for ids in (text, *([token] for token in openers)):
        oracle.logprobs(folder, ids)
    (_, _, values), *firsts = seen
    np.testing.assert_allclose(found.value_power.ravel(), np.square(values[1:]).mean(axis=0), rtol=1e-3)
    model, norm = oracle.Model(folder, 1, 0, False), "model.layers.1.self_attn.k_norm"
    keys = np.mean([model.norm(k.reshape(-1, 64), norm) for _, k, _ in firsts], axis=0)
    np.testing.assert_allclose(np.sort(found.first_key), np.sort(keys), atol=1e-4)  # RoPE reorders a head


def test_a_shared_caches_queries_are_those_of_all_its_readers(tmp_path):
    """Layer 2 reads layer 0's cache, and layer 3 layer 1's. A normed head's mean square is its gain's."""
    folder = write_checkpoint(tmp_path, model_type="gemma4_text", **GEMMA4_WHOLE)
    config, tensors = read_config(folder), load_file(folder / "model.safetensors")
    for layer, gain in enumerate((1, 2, 7, 4)):
        name = f"model.layers.{layer}.self_attn.q_norm.weight"
        tensors[name] = np.full_like(tensors[name], gain)
    save_file(tensors, folder / "model.safetensors")
    device = CpuDevice(capacity_of(config, 16, 2, 2))
    decoder = Decoder(device, LoadedModel(device, open_weights(folder, config), whole(config)))
    powers = [each.query_power.mean() for each in gather_statistics(decoder, range(20), [1])]
    np.testing.assert_allclose(powers, [(1 + 49) / 2, (4 + 16) / 2], rtol=1e-3)


def test_those_of_a_model_with_other_overrides_are_not_reused(tmp_path):
    """An epsilon so large shrinks the queries and keys to nothing, and then any width would do."""
    folder = write_checkpoint(tmp_path, model_type="qwen3", head_dim=64, num_hidden_layers=1)
    tensors = load_file(folder / "model.safetensors")
    tensors["model.layers.0.self_attn.q_norm.weight"] *= 10
    save_file(tensors, folder / "model.safetensors")
    for overrides, widened in (({"rms_norm_eps": 1e4}, False), (None, True)):
        with on_ranks(folder, 1, kv_cache="int4", hf_overrides=overrides, **NUMPY) as (_, ready):
            assert ("which int4 would ruin" in ready.summary) == widened
