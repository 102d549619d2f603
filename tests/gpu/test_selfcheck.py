"""Plant a fault in one kernel's source, and see start-up replace that kernel or refuse to serve."""

from dataclasses import replace

import numpy as np
import pytest

from nybble.gpu.attention import AttentionShape
from nybble.gpu.cuda.compiler import SOURCE_FOLDER, Compiler
from nybble.gpu.device import Epilogue, MatmulUse
from nybble.gpu.driver import DeviceError
from nybble.gpu.emulator.backend import EmulatorBackend
from nybble.gpu.emulator.driver import EmulatedDriver
from nybble.gpu.formats.w8a8 import W8A8Weight
from nybble.gpu.routing import Router
from nybble.gpu.selfcheck import kernels, result_cache
from nybble.gpu.selfcheck.attention import Feature, attention_error_ratio
from nybble.gpu.selfcheck.delta_net import SHORT_SPANS, delta_net_error_ratio, long_spans
from nybble.gpu.selfcheck.experts import routing_error_ratio
from nybble.gpu.selfcheck.matmul import matmul_error_ratio
from nybble.gpu.selfcheck.pool import pool_error_ratio
from nybble.gpu.selfcheck.speculation import speculation_error_ratio
from nybble.gpu.spans import Span
from nybble.models.families.settings import DecoderSettings
from nybble.server.engine.ipc.messages import EngineOptions
from nybble.server.engine.startup import start as startup
from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.devices import GPU_BYTES, AsGpu, open_device
from support.scoring import worst_error


@pytest.fixture
def folder(tmp_path, monkeypatch):
    results = tmp_path / "self-checks"
    results.mkdir()
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: results)
    return write_checkpoint(tmp_path / "model", group_size=128, attention_bias=True)


@pytest.fixture
def plant(monkeypatch):
    def plant(file, right, wrong, header=None, **only):
        """With a `header`, the fault is in the copy of it that this file is given."""
        recipe_of = Compiler._recipe
        assert right in (SOURCE_FOLDER / (header or file)).read_text()

        def faulty_recipe(self, source):
            recipe = recipe_of(self, source)
            if source.file != file or not only.items() <= dict(source.defines).items():
                return recipe
            if not header:
                return recipe._replace(text=recipe.text.replace(right, wrong))
            faulty = {header: recipe.headers[header].replace(right, wrong)}
            return recipe._replace(headers=recipe.headers | faulty)

        monkeypatch.setattr(Compiler, "_recipe", faulty_recipe)

    return plant


def start(folder, backend=None, **more):
    options = EngineOptions(folder=str(folder), device="emulator", max_batch_size=2, step_tokens=64, **more)
    return startup.start_runner(options, backend)[0]


def assert_serves_correctly_but_caches_no_result(runner, folder):
    assert worst_error(runner, folder, prompt_lengths=(40,)) < 0.03
    assert not list((folder.parent / "self-checks").iterdir())


@pytest.mark.parametrize(
    ("file", "right", "wrong", "warning"),
    [
        (
            "gemm/gemv.cu",
            "of(scales, bias,",
            "of(scales, nullptr,",
            "GEMV for 4-bit weights",
        ),
        (
            "attention/attention_decode.cu",
            "results = count;",
            "results = count - 1;",
            "the prefill kernel in its place",
        ),
    ],
)
def test_a_wrong_kernel_is_replaced_with_a_warning(folder, plant, caplog, file, right, wrong, warning):
    plant(file, right, wrong)
    runner = start(folder)
    assert warning in caplog.text
    assert_serves_correctly_but_caches_no_result(runner, folder)


def test_the_full_check_finds_a_fault_in_a_larger_tile(folder, plant, caplog):
    tile = {"GROUP_SIZE": 128, "WARP_TILES": 8, "TOKEN_WARPS": 1}
    plant(
        "gemm/gemm.cu", "first_token + j / 2 * 8", "first_token + j / 2 % 4 * 8", "gemm/stream_k.cuh", **tile
    )
    runner = start(folder, AsGpu(memory_bytes=GPU_BYTES))
    assert "GEMM for 4-bit weights in groups of 128 and 64 tokens" in caplog.text
    assert len(caplog.records) == 1
    assert_serves_correctly_but_caches_no_result(runner, folder)


@pytest.mark.parametrize(
    ("file", "right", "wrong", "named"),
    [
        ("gemm/formats/repack_int4.cu", "output % 8 / 2 * 4 + output % 2 * 16", "output % 8 * 4", "GEMM"),
        ("attention/attention_prefill.cu", "key + KEYS > all_see", "false", "attention_prefill"),
        ("attention/attention_prefill.cu", "heads, partials,", "heads, partials + 4 * blockIdx.y,", "split"),
        ("attention/kv_append.cu", "{gains, epsilon,", "{gains, 0,", "QK norm"),
        ("attention/kv_append.cu", "rope, row.position,", "rope, row.position / 2 * 2,", "attention_prefill"),
        (
            "attention/kv_append.cu",
            "    append(kv,",
            "    append(kv, projected, heads, row_heads, {}, rope, 7, !blockIdx.x);append(kv,",
            "attention_prefill",
        ),
        ("common/reorder.cu", "(order)[pair]", "(order)[pair / 2]", "reorder"),
        ("common/join.cu", "pair.y, up.y", "pair.y, up.x", "join"),
        ("common/add_norm.cu", "if (bias)", "if (!bias)", "add_norm"),
        ("common/gather.cu", "channel = token - first,", "channel = (token - first) / 2 * 2,", "gather"),
        ("common/gather.cu", "scales[channel] : factor", "scales[channel] : 1", "gather"),
        ("sampling/sample_score.cu", "+ logit * 0", "+ 0.001f", "sampling"),
        ("sampling/sample_draw.cu", "key_of(distance) <= so_far.cutoff &&", "", "sampling"),
    ],
)
def test_a_wrong_kernel_with_no_replacement_stops_the_server(folder, plant, file, right, wrong, named):
    plant(file, right, wrong)
    with pytest.raises(DeviceError, match=f"{named}.* differs from NumPy .* will not start"):
        start(folder)


@pytest.mark.parametrize(
    ("file", "right", "wrong"),
    [
        ("common/sandwich_norm.cu", "x.add(update, scale)", "x.add(update)"),
        ("common/softcap.cu", "(2 / cap)", "(1 / cap)"),
    ],
)
def test_a_wrong_sandwich_norm_or_softcap_stops_a_model_that_uses_them(folder, plant, file, right, wrong):
    plant(file, right, wrong)
    with pytest.raises(DeviceError, match=r"sandwich_norm or softcap differs from NumPy .* will not start"):
        start(write_checkpoint(folder.with_name("gemma"), model_type="gemma3_text", group_size=128))


def test_another_model_neither_builds_nor_checks_them(folder, plant):
    plant("common/sandwich_norm.cu", "x.add(update, scale)", "does not compile")
    plant("common/softcap.cu", "(2 / cap)", "does not compile")
    start(folder)


def hybrid_beside(folder):
    return write_checkpoint(folder.with_name("hybrid"), model_type="qwen3_5", group_size=128)


def test_a_wrong_recurrent_delta_net_stops_the_server(folder, plant):
    plant(
        "delta_net/delta_recurrent.cu", "done == item.kept", "done == item.tokens"
    )  # drafts reach the state
    with pytest.raises(DeviceError, match=r"recurrent delta net differs from NumPy .* will not start"):
        start(hybrid_beside(folder))


def test_a_wrong_chunked_delta_net_gives_way_to_the_recurrent(folder, plant, caplog):
    plant("delta_net/delta_finish.cu", "chunk.first == 0 &&", "chunk.first == 1 &&")  # no history is kept
    runner = start(hybrid := hybrid_beside(folder))
    assert "chunked delta net differs" in caplog.text and "the recurrent kernel in its place" in caplog.text
    assert_serves_correctly_but_caches_no_result(runner, hybrid)


@pytest.mark.exhaustive
@pytest.mark.builds
@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("recurrent", "done == item.snapshot_tokens", "done == 3 && item.snapshot_tokens"),
        ("recurrent", "gates_of(span, first + lane_id()", "gates_of(span, lane_id()"),
        ("prepare", "((i == j) - sum)", "((i == j) - 0.9f * sum)"),
        ("scan", "stop == item.snapshot_tokens", "false"),
        ("scan", "stage.rows[tokens - 1]", "stage.rows[max(tokens - 2, 0)]"),
    ],
)
def test_the_delta_nets_cases_see_small_faults(plant, kernel, right, wrong):
    plant(f"delta_net/delta_{kernel}.cu", right, wrong)
    device = open_device("bfloat16-forward", delta_key_heads=1, delta_value_heads=2)
    assert delta_net_error_ratio(device, SHORT_SPANS if kernel == "recurrent" else long_spans(64, False)) > 1


def test_a_gemv_that_reads_the_wrong_expert_is_replaced(folder, plant, caplog):
    plant("gemm/gemv.cu", "rows.expert * all_strips", "0", GROUP_SIZE=128)
    sizes = {"group_size": 128, "num_hidden_layers": 1}
    mixture = write_checkpoint(folder.with_name("mixture"), model_type="mixtral", **sizes)
    runner = start(mixture)
    assert "for experts, differs" in caplog.text
    assert worst_error(runner, mixture, prompt_lengths=(3,)) < 0.03


def test_fused_experts_that_are_wrong_give_way_to_the_unfused(folder, plant, caplog):
    plant("moe/moe_down.cu", "rank < top_k", "rank < top_k - 1")
    sizes = {"group_size": 128, "num_hidden_layers": 1}
    mixture = write_checkpoint(folder.with_name("mixture"), model_type="mixtral", **sizes)
    runner = start(mixture)
    assert "Using the unfused kernels in its place" in caplog.text
    assert worst_error(runner, mixture, prompt_lengths=(1,)) < 0.03


def test_a_wrong_gate_on_attention_or_on_the_shared_expert_is_seen(plant):
    plant(
        "attention/attention_prefill.cu", "sigmoid(logits.y)", "sigmoid(logits.x)", "attention/kv_cache.cuh"
    )
    plant("moe/moe_combine.cu", "logits_width + experts]", "logits_width]")
    for on in (False, True):
        device = open_device("float16-forward", experts=4, top_k=2, gated_attention=on, shared_expert=on)
        assert (attention_error_ratio(device, [Span(0, 0, 12, 0)], device.attention_work, 16) > 1) == on
        assert (routing_error_ratio(device, 3) > 1) == on


@pytest.mark.exhaustive
@pytest.mark.builds
def test_each_feature_of_attention_has_a_case_that_sees_its_fault_alone(plant):
    """One build has all the faults."""
    decode = "attention/attention_decode.cu"
    appends_queries = "append_span(item, kv, projected, heads * (row_heads > heads),"
    plant(decode, "fmaf(sinks[head],", "fmaf(sinks[0],", "attention/attention.cuh")
    plant(decode, "position / span), 1) : factor", "position), 1) : 1", "attention/head.cuh")
    plant(decode, "is_value && rows == 2", "is_value", "attention/head.cuh")
    plant(
        decode,
        "row_heads - kv.kv_heads)",
        "row_heads - kv.kv_heads) * (row_heads > 6)",
        "attention/kv_cache.cuh",
    )
    plant(decode, "if (row_heads > heads) append_span(item, kv, projected, heads,", appends_queries)
    device, spans = open_device("float16-forward"), [Span(0, 200, 201, 0), Span(1, 70, 71, 0)]
    for feature in (Feature.NONE, *Feature):
        error = attention_error_ratio(device, spans, device.attention_work, 16, features=feature)
        assert (error > 1) == bool(feature), feature


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("prepare", "LATENT ? role == QUERY :", "LATENT ? 1 :"),  # no norm
        ("prepare", "part, adjacent, turns", "part, true, turns"),
        ("prepare", "words[prepared_word(i / 4", "words[(i / 4"),
        ("merge", "fmaf(sum, kept,", "fmaf(sum, 1,"),
    ],
)
def test_the_latents_case_sees_small_faults(plant, kernel, right, wrong):
    def error():
        device = open_device("float16-forward", attention=(AttentionShape(3, 1, 576, latent=512),))
        return attention_error_ratio(device, [Span(0, 130, 131, 0)], device.attention_work, 16)

    assert error() <= 1
    plant(f"attention/wide_{kernel}.cu", right, wrong)
    assert error() > 1


def test_a_model_has_a_case_for_its_features_of_attention(folder, monkeypatch):
    seen, real = set(), kernels.attention_error_ratio
    monkeypatch.setattr(
        kernels,
        "attention_error_ratio",
        lambda *given, **named: seen.update(given[7:]) or real(*given, **named),
    )
    usual = DecoderSettings.full_attention
    monkeypatch.setattr(
        DecoderSettings,
        "full_attention",
        lambda *given, **named: replace(usual(*given, **named), score_scale=0.1, position_beta=0.1),
    )
    start(folder)
    assert seen == {Feature.SCALE | Feature.SCALE_BY_POSITION}


@pytest.mark.exhaustive
def test_fused_experts_that_drop_the_shared_one_give_way_to_the_unfused(folder, plant, caplog):
    plant("moe/moe_down.cu", "if (shared_out)", "if (false)")
    sizes = {"group_size": 128, "num_hidden_layers": 1, "full_attention_interval": 1}
    mixture = write_checkpoint(folder.with_name("mixture"), model_type="qwen3_5_moe", **sizes)
    runner = start(mixture)
    assert "Using the unfused kernels in its place" in caplog.text
    assert worst_error(runner, mixture, prompt_lengths=(1,)) < 0.03


def test_wrong_routing_weights_and_wrong_activation_quantization_are_seen(plant):
    plant("moe/moe_route.cu", "normalise && lane_id() < top_k", "normalise", "moe/top_k.cuh")
    plant("gemm/formats/quantize_w8a8.cu", "__float2int_rn", "__float2int_rz")
    device = open_device("float16-forward", experts=4, top_k=2, quantized_inputs=64)
    weight = W8A8Weight("w", np.eye(64, dtype=np.int8), np.ones(64, np.float32))
    use = MatmulUse(device.load_matrix([weight]), [weight], (Epilogue.FLOAT,), 1, normed=True)
    assert routing_error_ratio(device, 3) > 1 and matmul_error_ratio(device, use, 1, Epilogue.FLOAT) > 1


def test_a_wrong_choice_of_groups_is_seen(plant):
    plant("moe/moe_route.cu", "best + second", "best", "moe/top_k.cuh")
    for groups in (1, 4):
        router = Router(sigmoid=True, groups=groups, shared=True)
        device = open_device("float16-forward", experts=17, top_k=3, router=router)
        assert (routing_error_ratio(device, 9) > 1) == (groups > 1)


def test_pooling_passes_at_more_columns_than_threads_and_a_lost_tile_is_seen(plant):
    assert pool_error_ratio(open_device("float16-forward", hidden=2056)) <= 1
    plant("common/pool.cu", "first == start ?", "true ?")
    assert pool_error_ratio(open_device("float16-forward")) > 1


@pytest.mark.parametrize(
    ("kernel", "right", "wrong"),
    [
        ("accept", "++wrong", "wrong = 1"),
        ("rewind", "prefill_items[i].start -=", "prefill_items[i].start +="),
        ("hidden_states", "chunk += THREADS", "chunk += 2 * THREADS"),
    ],
)
def test_a_fault_between_the_passes_of_speculation_is_seen(plant, kernel, right, wrong):
    assert speculation_error_ratio(open_device("float16-forward")) == 0
    plant(f"speculation/{kernel}.cu", right, wrong)
    assert speculation_error_ratio(open_device("float16-forward")) > 1


def test_graphs_that_disagree_are_dropped(folder, caplog):
    class LosesGraphs(EmulatedDriver):
        def capture(self, enqueue):
            return super().capture(lambda: None)

    runner = start(folder, EmulatorBackend(LosesGraphs()))
    assert "Serving without graphs" in caplog.text
    assert_serves_correctly_but_caches_no_result(runner, folder)


def test_a_pass_is_remembered_for_one_card_and_one_set_of_cubins(folder, plant, monkeypatch):
    start(folder)
    checks = []
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda *_, **__: checks.append(1))
    start(folder)
    assert len(checks) == 0
    start(folder, EmulatorBackend(EmulatedDriver(sms=5)))
    assert len(checks) == 1
    plant("common/gather.cu", "THREADS = 256", "THREADS = 128")
    start(folder)
    assert len(checks) == 2


def test_a_pass_without_a_window_does_not_stand_for_a_model_with_one(tmp_path, monkeypatch):
    checked = []
    monkeypatch.setattr(result_cache, "cache_folder", lambda _: tmp_path)
    monkeypatch.setattr(EmulatorBackend, "self_check", lambda _, model: not checked.append(model.needs))
    for window in (None, None, 16):
        sizes = {"num_hidden_layers": 1, "group_size": 128, "sliding_window": window}
        start(write_checkpoint(tmp_path / "model", model_type="mistral", **sizes))
    assert [needs.capacity.attention[0].window for needs in checked] == [None, 16]


def test_a_kernel_that_faults_is_named(folder, plant):
    plant("gemm/gemv.cu", "if (i < count) fetch(", "fetch(", "gemm/gemv.cuh")
    with pytest.raises(DeviceError, match=r"(?s)GEMV for .* at 1 x 128 x 256, failed .* will not start"):
        start(folder)


def test_graphs_that_do_not_fit_are_done_without(folder, caplog):
    class Full(EmulatedDriver):
        def capture(self, enqueue):
            raise DeviceError("out of memory")

    runner = start(folder, EmulatorBackend(Full()))
    assert "(out of memory); a lower --kv-tokens" in caplog.text
    assert_serves_correctly_but_caches_no_result(runner, folder)


def test_the_kernels_of_a_packed_cache_are_checked_when_it_is_asked_for(folder, plant):
    plant("attention/attention_prefill.cu", "stage(page), page, length", "stage(page), 1, length", KV_BITS=4)
    start(folder, kv_cache="int8")
    with pytest.raises(DeviceError, match=r"attention_prefill on 4-bit pages differs"):
        start(folder, kv_cache="int4")
