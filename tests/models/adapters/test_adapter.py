"""What is read from PEFT's files, and what is refused."""

import json

import huggingface_hub
import numpy as np
import pytest

from nybble import NybbleError
from nybble.models.adapters.adapter import open_adapter
from nybble.models.adapters.source import base_of, resolve_adapter
from nybble.models.checkpoint.methods import rules
from nybble.models.checkpoint.model_files import TOKENIZER_SETTINGS
from nybble.models.config import read_config
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support import torch_saving
from support.adapters import CONFIG, PREFIX, WEIGHTS, load_file, save_file, write_adapter

Q = f"{PREFIX}model.layers.0.self_attn.q_proj"
ONES = np.ones((8, 8), np.float32)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return write_checkpoint(tmp_path_factory.mktemp("base"))


@pytest.fixture
def opened(base, tmp_path):
    """The config is changed after the weights are written, and the weights by a function."""

    def open_changed(change=dict, model=base, only="", **settings):
        folder = write_adapter(tmp_path / "adapter", model, only=only)
        (folder / CONFIG).write_text(json.dumps(json.loads((folder / CONFIG).read_text()) | settings))
        save_file(change(load_file(folder / WEIGHTS)), folder / WEIGHTS)
        return open_adapter(folder, read_config(model))

    return open_changed


def plus(module, b=ONES):
    return lambda tensors: (
        tensors | {f"{PREFIX}{module}.lora_A.weight": ONES, f"{PREFIX}{module}.lora_B.weight": b}
    )


def renamed(old, new):
    return lambda tensors: {name.replace(old, new): values for name, values in tensors.items()}


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"use_dora": True}, "use_dora.*DoRA.*merge_and_unload"),
        ({"modules_to_save": ["lm_head"]}, "modules_to_save.*lm_head"),
        ({"trainable_token_indices": [0]}, "trainable_token_indices"),
        ({"lora_bias": True}, "lora_bias"),
        ({"bias": "all"}, "trained biases"),
        ({"target_parameters": ["experts.down_proj"]}, "routed experts"),
        ({"alora_invocation_tokens": [1]}, "Activated LoRA"),
        ({"layer_replication": [[0, 2]]}, "repeated layer"),
        ({"kasa_config": {"beta": 1}}, "kasa_config.*variant"),
        ({"use_next_years_method": True}, "use_next_years_method"),
        ({"peft_type": "IA3"}, "IA3.*expected LORA"),
        *(({"init_lora_weights": it}, "changed base") for it in ("pissa_niter_4", "olora", "loftq", "corda")),
        ({"r": 129}, "at most 128"),
        ({"rank_pattern": {"q_proj": 256}}, "rank_pattern.q_proj is 256"),
        ({"r": 4}, "gives it rank 4"),
        ({"lora_alpha": "8"}, "lora_alpha"),
        ({"target_modules": ["q_proj", "embed_tokens"]}, "target_modules has embed_tokens"),
        ({"target_modules": "("}, "regular expressions"),
        ({"target_modules": ["c_attn"]}, "adapts none"),
        ({"layers_to_transform": "0"}, "layers_to_transform"),
    ],
)
def test_a_setting_that_is_not_served_is_named(opened, settings, cause):
    with pytest.raises(NybbleError, match=cause):
        opened(**settings)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (plus("lm_head"), "adapts lm_head"),
        (plus("model.layers.0.mlp.experts.0.up_proj"), r"adapts model.layers.0.mlp.experts.0.up_proj"),
        (plus("model.layers.7.self_attn.q_proj"), "has 2 layers.*another base"),
        (plus("model.layers.0.self_attn.q_proj"), r"q_proj has A of shape \[8, 8\].*another base"),
        (
            lambda it: {name: it[name] for name in it if ".1." not in name},
            "layers.1.*no weights.*another base",
        ),
        (lambda it: it | {f"{Q}.lora_magnitude_vector": ONES}, "lora_magnitude_vector"),
        (lambda it: it | {f"{PREFIX}model.embed_tokens.lora_embedding_A": ONES}, "lora_embedding_A"),
        (lambda it: it | {f"{Q}.lora_A.other.weight": ONES}, "two adapters"),
        (lambda it: {name: it[name] for name in it if name != f"{Q}.lora_A.weight"}, "only lora_B"),
        (
            lambda it: it | {f"{Q}.lora_B.weight": it[f"{Q}.lora_B.weight"] * np.nan},
            "lora_B.weight holds nan",
        ),
        (lambda it: {name: it[name] * np.float32(1e20) for name in it}, "diverged"),
        (lambda it: {name: it[name].astype(np.int8) for name in it}, "is I8"),
    ],
)
def test_a_tensor_that_is_not_served_is_named(opened, change, cause):
    with pytest.raises(NybbleError, match=cause):
        opened(change)


@pytest.mark.parametrize(
    ("settings", "wanted"),
    [
        (
            {"target_modules": "all-linear", "init_lora_weights": "eva", "eva_config": {"rho": 2}},
            "0q 0v 1q 1v",
        ),
        ({"target_modules": r".*\.1\..*_proj"}, "1q 1v"),
        ({"target_modules": ["v_proj", "proj", "c_attn"]}, "0v 1v"),
        ({"target_modules": ["q_proj", "v_proj"], "layers_to_transform": 0}, "0q 0v"),
        ({"exclude_modules": ["0.self_attn.q_proj"]}, "0v 1q 1v"),
    ],
)
def test_the_config_says_which_modules_count(opened, settings, wanted):
    names = [name.split(".") for name in opened(only="[qv]_proj", **settings).updates]
    assert " ".join(sorted(parts[2] + parts[4][0] for parts in names)) == wanted


def test_the_first_pattern_that_matches_gives_a_modules_rank_and_alpha(base, tmp_path):
    patterns = {
        "rank_pattern": {r"1\.mlp\.up_proj": 128, "up_proj": 4, "proj": 2},
        "alpha_pattern": {".*1.*": 3},
    }
    folder = write_adapter(tmp_path, base, r=9, only="mlp.[ud]", use_rslora=True, **patterns)
    updates = open_adapter(folder, read_config(base)).updates
    found = [(len(update.a), update.scale) for _, update in sorted(updates.items())]
    assert found == [(9, 6), (4, 9), (9, 1), (128, pytest.approx(3 / 128**0.5))]


def test_a_pattern_that_backtracks_is_stopped(opened, monkeypatch):
    monkeypatch.setattr(rules, "MAX_MATCH_SECONDS", 0.02)
    with pytest.raises(NybbleError, match="regular expression takes over"):
        opened(target_modules=".*" * 20 + "!")


@pytest.mark.parametrize("body", ["model.language_model.", "language_model.model.", "model.", ""])
def test_the_decoder_may_lie_under_any_wrapper_beside_a_tower_that_is_not_run(opened, tmp_path, body):
    gemma = write_checkpoint(tmp_path / "gemma", model_type="gemma3")
    moved, tower = (
        renamed("language_model.model.", body),
        plus("model.vision_tower.layers.0.self_attn.q_proj"),
    )
    adapter = opened(lambda it: tower(moved(it)), gemma, "q_proj", target_modules=["q_proj"])
    assert sorted(adapter.updates) == [f"language_model.model.layers.{n}.self_attn.q_proj" for n in (0, 1)]


def test_a_hub_adapter_is_checked_before_its_weights_are_fetched(base, tmp_path, monkeypatch):
    folder, asked = write_adapter(tmp_path / "abc", base, base_model_name_or_path="owner/base"), []

    def snapshot(name, revision, allow_patterns, **_):
        asked.append((name, revision, *allow_patterns))
        return folder

    monkeypatch.setattr(huggingface_hub, "snapshot_download", snapshot)
    assert resolve_adapter("owner/pirate@v2") == folder == resolve_adapter(str(folder / CONFIG))
    assert asked == [("owner/pirate", "v2", CONFIG, *TOKENIZER_SETTINGS), ("owner/pirate", "abc", WEIGHTS)]
    assert base_of(folder) == "owner/base"
    write_adapter(folder, base, use_dora=True)
    with pytest.raises(NybbleError, match="DoRA"):
        resolve_adapter("owner/pirate")
    assert len(asked) == 3
    with pytest.raises(NybbleError, match=f"has no {CONFIG}"):
        resolve_adapter(str(base))


def test_pytorchs_own_file_is_read_with_an_adapters_name_in_its_keys(base, tmp_path):
    wanted = open_adapter(folder := write_adapter(tmp_path, base), read_config(base)).updates
    tensors = renamed(".weight", ".default.weight")(load_file(folder / WEIGHTS))
    with torch_saving.torch_names():
        saved = torch_saving.saved({name: torch_saving.tensor(values) for name, values in tensors.items()})
    (folder / WEIGHTS).unlink()
    with pytest.raises(NybbleError, match="no weights for its adapter"):
        open_adapter(folder, read_config(base))
    (folder / "adapter_model.bin").write_bytes(saved)
    np.testing.assert_equal(open_adapter(folder, read_config(base)).updates, wanted)
