import json

import pytest

from nybble import NybbleError
from nybble.models.checkpoint.quantization import check_model_format
from nybble.models.config import for_session, read_config
from nybble.tools.dev.synthetic.formats import FORMATS

LLAMA_2 = {
    "model_type": "llama",
    "hidden_size": 4096,
    "intermediate_size": 11008,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "vocab_size": 32000,
    "max_position_embeddings": 4096,
    "rms_norm_eps": 1e-5,
    "rope_scaling": None,
    "eos_token_id": 2,
    "torch_dtype": "float16",
}
AWQ = {"quant_method": "awq", "bits": 4, "group_size": 64, "version": "gemm", "zero_point": True}
YARN = {"factor": 4.0, "original_max_position_embeddings": 4096}
QWEN_WINDOW = {"model_type": "qwen2", "sliding_window": 512, "use_sliding_window": True}
MIXTRAL = {"model_type": "mixtral", "num_local_experts": 8, "num_experts_per_tok": 2}
CHATGLM = {"model_type": "chatglm", "multi_query_attention": True}


def gptq(**changes):
    return {"quantization_config": FORMATS["gptq"] | changes}


def compressed(name, part=None, **changes):
    """With changes to the whole section, to its scheme, or to a part of that."""
    section = json.loads(json.dumps(FORMATS[name]))
    scheme = section["config_groups"]["group_0"]
    (section if part is None else scheme if part == "scheme" else scheme[part]).update(changes)
    return {"quantization_config": section}


@pytest.fixture
def read(tmp_path):
    def read(files=(), **changes):
        for name, content in {"config.json": LLAMA_2 | changes, **dict(files)}.items():
            (tmp_path / name).write_text(json.dumps(content))
        return read_config(tmp_path)

    return read


def biases(config):
    return {role for block in config.blocks for role, matrix in block.matrices.items() if matrix.biased}


def windows_of(config):
    return tuple(block.window for block in config.attention_blocks)


def test_what_a_config_leaves_out_has_the_default_of_transformers(read):
    config = read()
    attention, mlp = config.layers[0]
    assert config.layers == ((attention, mlp),) * 32
    assert (config.hidden, mlp.channels, config.vocab_size, config.context) == (
        4096,
        range(11008),
        32000,
        4096,
    )
    assert (attention.heads, attention.kv_heads, attention.head_size) == (range(32), range(32), 128)
    assert (attention.rope.kind, attention.rope.base, config.norm_eps) == ("default", 10000, 1e-5)
    assert (config.dtype, config.group_size, config.stop_ids) == ("float16", None, (2,))
    assert not config.tied_embeddings and not biases(config)
    assert read(head_dim=None, num_key_value_heads=None, quantization_config=None) == config


def test_heads_need_not_fill_the_width(read):
    attention, _ = read(head_dim=64, num_key_value_heads=4).layers[0]
    shapes = {role: matrix.cut.shape for role, matrix in attention.matrices.items()}
    assert (shapes["q"], shapes["k"], shapes["o"]) == ((2048, 4096), (256, 4096), (4096, 2048))


def test_biases_follow_the_family(read):
    assert biases(read(attention_bias=True)) == {"q", "k", "v", "o"}
    assert biases(read(mlp_bias=True)) == {"gate", "up", "down"}
    assert biases(read(model_type="qwen2", attention_bias=False)) == {"q", "k", "v"}


def test_both_generations_of_transformers_read_alike(read):
    four = read(torch_dtype="bfloat16", rope_theta=1e6, rope_scaling={"type": "yarn", **YARN})
    parameters = {"rope_type": "yarn", "rope_theta": 1e6, **YARN}
    assert four == read(torch_dtype=None, dtype="bfloat16", rope_parameters=parameters)
    assert (four.layers[0][0].rope.base, four.dtype, four.context) == (1e6, "bfloat16", 16384)
    assert read(rope_parameters={"rope_theta": 5e5}) == read(rope_theta=500000)


def test_scaling_added_by_hand_to_a_new_config_keeps_its_base(read):
    parameters = {"rope_type": "default", "rope_theta": 1e6}
    rope = read(rope_parameters=parameters, rope_scaling={"type": "yarn", **YARN}).layers[0][0].rope
    assert (rope.kind, rope.base) == ("yarn", 1e6)


def test_stop_ids_unite_both_files(read):
    assert read({"generation_config.json": {"eos_token_id": [9, 7, -1, 32000]}}).stop_ids == (2, 7, 9)
    assert read({"generation_config.json": {}}, eos_token_id=None).stop_ids == ()


def test_awq_is_detected_in_either_place(read):
    assert read(quantization_config=AWQ).group_size == 64
    old = {"zero_point": True, "q_group_size": 32, "w_bit": 4, "version": "GEMM"}
    assert read({"quant_config.json": old}).group_size == 32


@pytest.mark.parametrize(
    "changes",
    [
        {"sliding_window": None},
        {"sliding_window": 4096},
        QWEN_WINDOW | {"use_sliding_window": False, "max_window_layers": 0},
        QWEN_WINDOW | {"max_window_layers": 32},
        QWEN_WINDOW | {"sliding_window": None},
        QWEN_WINDOW | {"layer_types": ["full_attention"] * 32},
    ],
)
def test_a_window_that_never_applies_is_accepted(read, changes):
    assert windows_of(read(**changes)) == (None,) * 32


@pytest.mark.parametrize(
    ("changes", "windows"),
    [
        ({"model_type": "mistral", "sliding_window": 512}, (512, 512, 512)),
        ({"model_type": "mistral", "max_position_embeddings": 8192}, (4096, 4096, 4096)),
        ({"model_type": "mistral", "max_position_embeddings": 8192, "sliding_window": None}, (None,) * 3),
        (QWEN_WINDOW | {"max_window_layers": 2}, (None, None, 512)),
        (QWEN_WINDOW | {"layer_types": ["sliding_attention", *["full_attention"] * 2]}, (512, None, None)),
    ],
)
def test_each_layer_has_its_window(read, changes, windows):
    assert windows_of(read(num_hidden_layers=3, **changes)) == windows


def test_smollm3_leaves_rope_out_of_some_layers(read):
    def pairs(**changes):
        config = read(model_type="smollm3", num_hidden_layers=5, **changes)
        return [block.rope.pairs for block in config.attention_blocks]

    assert pairs() == [64, 64, 64, 0, 64]
    assert pairs(no_rope_layer_interval=2) == [64, 0, 64, 0, 64]
    assert pairs(no_rope_layers=[0, 1, 1, 1, 0]) == [0, 64, 64, 64, 0]
    with pytest.raises(NybbleError, match=r"no_rope_layers is \[1, 0\], expected .* each of 5 layers"):
        pairs(no_rope_layers=[1, 0])
    windowed = read(model_type="smollm3", num_hidden_layers=4, use_sliding_window=True, sliding_window=512)
    assert windows_of(windowed) == (None, None, None, 512)


def test_experts(read):
    (moe,) = {block for _, block in read(**MIXTRAL).layers}
    assert (moe.count, moe.top_k, moe.router.normalise) == (8, 2, True)
    qwen = {
        "model_type": "qwen3_moe",
        "num_experts": 16,
        "num_experts_per_tok": 4,
        "moe_intermediate_size": 768,
    }
    config = read(**qwen, num_hidden_layers=4, decoder_sparse_step=2, mlp_only_layers=[3])
    first, moe, *others = (block for _, block in config.layers)
    assert (moe.count, moe.top_k, moe.router.normalise, len(moe.expert.channels)) == (16, 4, False, 768)
    assert [len(mlp.channels) for mlp in (first, *others)] == [11008] * 3


def test_only_dynamic_rope_lets_a_session_outgrow_the_trained_length(read):
    plain, dynamic = read(), read(rope_scaling={"type": "dynamic", "factor": 2})
    assert for_session(plain, 8192) is plain
    assert for_session(dynamic, None) is for_session(dynamic, 4096) is dynamic
    assert for_session(dynamic, 8192).context == 8192
    assert (dynamic.short_prompt, for_session(dynamic, 8192).short_prompt) == (0, 4096)


@pytest.mark.parametrize(
    ("format", "right", "wrong", "found"),
    [
        (None, "hf", "awq", "not quantized"),
        ("awq", "AWQ", "hf", "AWQ 4-bit in groups of 64"),
        ("gptq-act-order", "gptq", "awq", "GPTQ 4-bit in groups of 64 with act-order"),
        ("w4a16-per-channel", "compressed-tensors", "w8a8", "compressed-tensors 4-bit per channel"),
        ("smooth-quant", "w8a8", "fp8", "SmoothQuant W8A8"),
    ],
)
def test_a_claimed_format_is_held_to_the_files(read, format, right, wrong, found):
    quantization = read(quantization_config=FORMATS.get(format)).quantization
    check_model_format(None, quantization)
    check_model_format(right, quantization)
    with pytest.raises(NybbleError, match=f"--model-format is {wrong}, but the weights are {found}: leave"):
        check_model_format(wrong, quantization)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2", which is not supported.*docs/models.md lists'),
        ({"model_type": "qwen3_6_moe"}, "not supported. The nearest supported name is qwen3_5_moe,"),
        ({"model_type": None}, "model_type is null, expected the model's family"),
        ({"hidden_size": None}, "hidden_size is null"),
        ({"vocab_size": "many"}, 'vocab_size is "many", expected a whole number'),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"tie_word_embeddings": "no"}, 'tie_word_embeddings is "no", expected true or false'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu", expected silu'),
        ({"torch_dtype": "int8"}, 'torch_dtype is "int8"'),
        ({"head_dim": 72}, "head size is 72 .*expected 64 or "),
        ({"num_attention_heads": 4, "num_key_value_heads": 4}, "head size is 1024 .*4096.*4"),
        ({"num_key_value_heads": 5}, "num_key_value_heads is 5, .* 32"),
        ({"intermediate_size": 1001}, "intermediate_size is 1001, expected a multiple of 8"),
        ({"eos_token_id": "</s>"}, 'eos_token_id is "</s>"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"rope_scaling": {"type": "ntk"}}, 'rope_scaling.type is "ntk", expected .*yarn'),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": "yarn"}, 'rope_scaling is "yarn", expected an object'),
        ({"sliding_window": 512}, "sliding_window is 512, expected null"),
        (QWEN_WINDOW | {"layer_types": ["sliding_attention"]}, "layer_types .* each of 32 layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, expected at most 1024"),
        ({"layer_types": ["linear_attention"]}, "layer_types is .*linear_attention"),
        ({"quantization_config": AWQ | {"quant_method": "hqq"}}, '"hqq", expected awq or gptq'),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "quant_method is missing"),
        ({"quantization_config": AWQ | {"version": "GEMV"}}, 'version is "GEMV", expected gemm'),
        ({"quantization_config": AWQ | {"format": "marlin"}}, 'format is "marlin"'),
        ({"quantization_config": AWQ | {"backend": "llm-awq"}}, 'backend is "llm-awq"'),
        ({"quantization_config": AWQ | {"bits": 8}}, "bits is 8, expected 4"),
        ({"quantization_config": AWQ | {"group_size": 16}}, "group_size is 16, expected a multiple of 32"),
        ({"quantization_config": AWQ | {"zero_point": False}}, "zero_point is false"),
        (MIXTRAL | {"num_experts_per_tok": 9}, "num_experts_per_tok is 9, expected at most 8"),
        (MIXTRAL | {"norm_topk_prob": False}, "norm_topk_prob is false, expected true"),
        (MIXTRAL | gptq(desc_act=True), "experts are served only without act-order"),
        (MIXTRAL | {"mlp_only_layers": "all"}, 'mlp_only_layers is "all"'),
        ({"model_type": "chatglm"}, "multi_query_attention is missing, expected true"),
        (CHATGLM | {"rmsnorm": False}, "rmsnorm is false, expected true"),
        (CHATGLM | {"post_layer_norm": False}, "post_layer_norm is false"),
        (CHATGLM | {"apply_residual_connection_post_layernorm": True}, "layernorm is true, expected false"),
        (CHATGLM | {"quantization_bit": 4}, "quantization_bit is 4"),
        (CHATGLM | {"pre_seq_len": 128}, "pre_seq_len is 128"),
        (CHATGLM, "num_layers is missing"),
        ({"model_type": "glm", "partial_rotary_factor": 0.3}, "partial_rotary_factor is 0.3, .*whole pairs"),
        ({"model_type": "internlm", "rotary": {"type": "xpos"}}, "rotary.type .*origin or dynamic"),
        (gptq(bits=2), "bits is 2, expected 4 or 8"),
        (gptq(checkpoint_format="marlin"), '"marlin", expected gptq or gptq_v2'),
        (gptq(is_marlin_format=True), "is_marlin_format is true"),
        (gptq(dynamic={"+:.*down.*": {"bits": 3}}), r"dynamic.*down.*bits is 3, expected 4 or 8"),
        (gptq(dynamic={"-:(": {}}), "dynamic is .*regular expressions"),
        (gptq(dynamic={"-:(.*)*x": {}}), "dynamic is .*no repeat within a repeat"),
        ({"quantization_config": {"quant_method": "smooth_quant", "quant_dtype": "float8_e4m3fn"}}, "int8"),
        (compressed("w8a8", format="marlin-24"), "expected pack-quantized or int-quantized"),
        (compressed("w8a8", format="float-quantized"), 'type is "int", expected float'),
        (compressed("w8a8", ignore="lm_head"), "ignore is .*a list of names"),
        ({"quantization_config": {"quant_method": "fp8", "fmt": "e5m2"}}, 'fmt is "e5m2"'),
        (
            {"quantization_config": {"quant_method": "fp8", "weight_block_size": [128]}},
            "weight_block_size is",
        ),
        ({"quantization_config": {"quant_algo": "NVFP4", "group_size": 32}}, "group_size is 32, expected 16"),
        ({"quantization_config": {"quant_algo": "MIXED_PRECISION"}}, "quantized_layers is missing"),
        ({"files": {"hf_quant_config.json": {"quantization": {"quant_algo": "NVFP4_AWQ"}}}}, '"NVFP4_AWQ"'),
        (
            {
                "quantization_config": {
                    "quant_algo": "MIXED_PRECISION",
                    "quantized_layers": {"lm_head": {"quant_algo": "IQ1_S"}},
                }
            },
            'lm_head.quant_algo is "IQ1_S"',
        ),
        (
            {
                "quantization_config": {
                    "quant_method": "auto-round",
                    "bits": 4,
                    "extra_config": {"lm_head": {"bits": 2}},
                }
            },
            "lm_head.bits is 2, expected 4 or 8",
        ),
        (compressed("w8a8", transform_config={"config_groups": {}}), "transform_config is"),
        (compressed("w8a8", sparsity_config={"format": "sparse-24-bitmask"}), "sparsity_config.format"),
        (compressed("w8a8", config_groups={}), "config_groups is {}, expected one scheme"),
        (compressed("w8a8", "scheme", input_activations=None), "input_activations is null"),
        (compressed("w8a8", "scheme", output_activations={}), "output_activations is"),
        (compressed("w8a8", "input_activations", dynamic=False), "input_activations.dynamic is false"),
        (compressed("w8a8", "input_activations", symmetric=False), "input_activations.symmetric is false"),
        (compressed("w8a8", "weights", strategy="block"), "expected channel or tensor"),
        (compressed("w4a16", "weights", num_bits=3), "group_0.weights.num_bits is 3, expected 4 or 8"),
        (compressed("w4a16", "weights", type="float"), 'type is "float", expected int'),
        (compressed("w4a16", "scheme", input_activations={"num_bits": 8}), "input_activations is"),
        ({"files": {"quantize_config.json": {"bits": 3}}}, "bits is 3, expected 4"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(read, changes, message):
    with pytest.raises(NybbleError, match=rf"config\.json: .*{message}"):
        read(**changes)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_edited_on_windows_reads_like_a_clean_one(read, tmp_path, encoding):
    clean = read(quantization_config=AWQ)
    edited = LLAMA_2 | {"model_type": "LLaMA", "vocab_size": 32000.0, "eos_token_id": 2.0}
    edited["quantization_config"] = AWQ | {"quant_method": "AWQ", "version": "GEMM"}
    (tmp_path / "config.json").write_text(json.dumps(edited, indent=2), encoding, newline="\r\n")
    assert read_config(tmp_path) == clean


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("config.json", '{"model_type": "llama",', "not valid JSON.*line 1"),
        ("config.json", "[]", "expected an object"),
        ("config.json", "version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ("adapter_config.json", "{}", "adapter"),
        ("README.md", "", r"cannot read .*config\.json"),
    ],
)
def test_a_folder_with_no_usable_config_says_why(tmp_path, name, text, message):
    (tmp_path / name).write_text(text)
    with pytest.raises(NybbleError, match=message):
        read_config(tmp_path)
