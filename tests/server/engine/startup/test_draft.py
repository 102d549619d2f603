"""A draft model: what is refused, how it is planned, and that it runs beside the model."""

import json

import numpy as np
import pytest
from click.testing import CliRunner

from nybble import NybbleError
from nybble.gpu.spans import Span
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup.draft import with_draft_fetched
from nybble.tools.compile import _sources
from nybble.tools.dev.synthetic.decoder import tokenizer, write_checkpoint, write_json
from nybble.tools.dev.synthetic.vision import write_vision_checkpoint
from nybble.tools.plan import plan
from support import oracle
from support.draft_layers import IDS, run, started

OTHER_SHAPES = {"hidden_size": 192, "num_attention_heads": 2, "head_dim": 96, "num_hidden_layers": 1}
OTHER_SHAPES |= {"model_type": "qwen3_moe", "moe_intermediate_size": 64, "max_position_embeddings": 32}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """Its embedding is padded beyond its 320 tokens."""
    folder = write_checkpoint(tmp_path_factory.mktemp("model"), vocab_size=336, eos_token_id=319)
    write_json(folder / "tokenizer.json", tokenizer(320))
    return folder


def fetched(model, draft, **flags):
    return with_draft_fetched(EngineOptions(folder=str(model), draft_model=draft and str(draft), **flags))


@pytest.mark.parametrize(
    ("backend", "bound"),
    [("numpy", 1e-4), ("cpu", 0.02), pytest.param("emulator", 0.05, marks=pytest.mark.exhaustive)],
)
def test_a_draft_of_other_shapes_and_the_model_both_match_the_oracle(model, tmp_path, backend, bound):
    options = fetched(model, write_checkpoint(tmp_path, **OTHER_SHAPES))
    assert options.speculate == "draft"
    target, draft = started(model, backend, draft_model=options.draft_model)
    span = Span(0, 0, len(IDS), len(IDS))
    for decoder, folder in ((draft.decoder, tmp_path), (target, model)):
        _, found = run(decoder, IDS, decoder.new_states(1, 64), span)
        assert np.abs(found - oracle.logprobs(folder, IDS)).max() < bound
    _, found = run(
        draft.decoder, [*IDS[:-1], 330], draft.decoder.new_states(1, 64), span
    )  # an id that it lacks
    assert np.isfinite(found).all()


def test_its_kv_cache_is_packed_as_the_models_is(model, tmp_path):
    _, draft = started(model, draft_model=str(write_checkpoint(tmp_path, seed=1)), kv_cache="int8")
    assert [format.bits for format in draft.formats] == [8, 8]


def test_tokens_are_compared_and_not_only_counted(model, tmp_path):
    swapped = tokenizer(320)
    vocab = swapped["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    write_json(write_checkpoint(tmp_path) / "tokenizer.json", swapped)
    with pytest.raises(NybbleError, match="another vocabulary: token 97 is 'b' in it, and 'a' in the model"):
        fetched(model, tmp_path)
    with pytest.raises(NybbleError, match=r"another vocabulary: token 297 is '<.endoftext.>' in it"):
        fetched(model, write_checkpoint(tmp_path, vocab_size=300))


def test_a_marker_may_be_missing_from_the_draft(model, tmp_path):
    write_json(write_checkpoint(tmp_path, vocab_size=319) / "tokenizer.json", tokenizer(320))
    assert fetched(model, tmp_path).draft_model == str(tmp_path)


@pytest.mark.parametrize(
    ("settings", "flags", "message"),
    [
        (None, {"speculate": "draft"}, "--speculate draft needs --draft-model"),
        (None, {"draft_tokens": 2}, "--draft-tokens needs --speculate"),
        (None, {"speculate": "ngram", "draft_tokens": 8}, "verifies at most 7"),
        ({}, {"speculate": "mtp"}, "--speculate mtp takes no --draft-model"),
        ({"architectures": ["LlamaForCausalLMEagle3"]}, {}, "--draft-model .*a head for Eagle"),
        ({"num_attention_heads": 1}, {"tp": 2}, "--draft-model .*only 1 query heads"),
    ],
)
def test_what_cannot_draft_is_refused(model, tmp_path, settings, flags, message):
    with pytest.raises(NybbleError, match=message):
        fetched(model, None if settings is None else write_checkpoint(tmp_path, **settings), **flags)


def planned(*words):
    result = CliRunner().invoke(plan, [*map(str, words), "--json", "--device=cpu", "--dtype=float32"])
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def test_the_plan_counts_it_and_the_advice_names_it(model, tmp_path):
    draft, sizes = write_checkpoint(tmp_path, num_hidden_layers=8), ("--kv-tokens=128", "--max-batch-size=1")
    (alone,), (own,) = planned(model, *sizes)["ranks"], planned(draft, *sizes)["ranks"]
    (both,) = planned(model, *sizes, "--draft-model", draft)["ranks"]
    assert (both["draft_bytes"], both["draft_kv_bytes"]) == (own["weights_bytes"], own["kv_bytes"])
    for part in ("weights_bytes", "kv_bytes"):
        assert both[part] == alone[part] + own[part]
    room = sum(alone[f"{part}_bytes"] for part in ("weights", "workspace", "kv")) + own["weights_bytes"] / 2
    short = planned(model, *sizes, "--draft-model", draft, "--gpu-memory-gib", room / 2**30)
    assert not short["fits"] and "in place of --draft-model" in short["remedies"][-1]


def test_a_recurrent_drafts_states_are_planned_with_the_models(tmp_path):
    folder, sizes = write_checkpoint(tmp_path, model_type="qwen3_5"), ("--max-batch-size=3", "--snapshots=2")
    (alone,), (both,) = (planned(folder, *sizes, *more)["ranks"] for more in ((), ("--draft-model", folder)))
    assert both["states_bytes"] == 2 * alone["states_bytes"] > 0
    assert both["snapshots_bytes"] == alone["snapshots_bytes"] > 0


def test_qwens_image_encoder_is_left_out_of_a_draft_and_another_is_refused(tmp_path):
    folder = write_vision_checkpoint(tmp_path / "qwen", "qwen3_5")
    target, draft = started(folder, draft_model=fetched(folder, folder).draft_model)
    assert target.config.vision and not draft.decoder.config.vision
    with pytest.raises(NybbleError, match=r"--draft-model .*its image encoder cannot be left out"):
        fetched(folder, write_vision_checkpoint(tmp_path / "other", "internvl_chat"))


def test_a_draft_layer_is_planned_without_the_embedding_and_the_head(tmp_path):
    folder = write_checkpoint(tmp_path, model_type="qwen3_5", draft_layer=True)
    (rank,) = planned(folder, "--speculate=mtp", "--kv-tokens=128")["ranks"]
    matrices = 128 * (2 * 128 + (2 * 128 + 64 + 64 + 128) + 3 * 256)  # fc, attention and the MLP
    assert rank["draft_bytes"] == 4 * (matrices + 5 * 128 + 2 * 64)
    assert rank["draft_kv_bytes"] == 128 * 4 * (2 * 64 + 128)  # keys, values and the model's hidden states


def test_compile_builds_its_kernels_too(model, tmp_path):
    options = fetched(model, write_checkpoint(tmp_path, group_size=32, **OTHER_SHAPES))
    alone, own = (set(_sources(EngineOptions(folder=str(each)), 90)) for each in (model, tmp_path))
    assert own - alone and set(_sources(options, 90)) >= alone | own
