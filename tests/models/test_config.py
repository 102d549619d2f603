import json

import pytest

from nybble import NybbleError
from nybble.models.config import read_config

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


@pytest.fixture
def read(tmp_path):
    def read(files=(), **changes):
        for name, content in {"config.json": LLAMA_2 | changes, **dict(files)}.items():
            (tmp_path / name).write_text(json.dumps(content))
        return read_config(tmp_path)

    return read


def test_what_a_config_leaves_out_has_the_default_of_transformers(read):
    config = read()
    assert (config.layers, config.hidden, config.intermediate, config.vocab_size) == (32, 4096, 11008, 32000)
    assert (config.heads, config.kv_heads, config.head_size, config.context) == (32, 32, 128, 4096)
    assert (config.rope.kind, config.rope.base, config.norm_eps) == ("default", 10000, 1e-5)
    assert (config.dtype, config.group_size, config.stop_ids) == ("float16", None, (2,))
    assert not config.tied_embeddings and not config.biases
    assert read(head_dim=None, num_key_value_heads=None, quantization_config=None) == config


def test_heads_need_not_fill_the_width(read):
    shapes = read(head_dim=64, num_key_value_heads=4).linear_shapes
    assert (shapes["q"], shapes["k"], shapes["o"]) == ((2048, 4096), (256, 4096), (4096, 2048))


def test_biases_follow_the_family(read):
    assert read(attention_bias=True).biases == {"q", "k", "v", "o"}
    assert read(mlp_bias=True).biases == {"gate", "up", "down"}
    assert read(model_type="qwen2", attention_bias=False).biases == {"q", "k", "v"}


def test_both_generations_of_transformers_read_alike(read):
    four = read(torch_dtype="bfloat16", rope_theta=1e6, rope_scaling={"type": "yarn", **YARN})
    parameters = {"rope_type": "yarn", "rope_theta": 1e6, **YARN}
    assert four == read(torch_dtype=None, dtype="bfloat16", rope_parameters=parameters)
    assert (four.rope.base, four.dtype, four.context) == (1e6, "bfloat16", 16384)
    assert read(rope_parameters={"rope_theta": 5e5}) == read(rope_theta=500000)


def test_scaling_added_by_hand_to_a_new_config_keeps_its_base(read):
    parameters = {"rope_type": "default", "rope_theta": 1e6}
    rope = read(rope_parameters=parameters, rope_scaling={"type": "yarn", **YARN}).rope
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
    assert read(**changes).windows == (None,) * 32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model_type": "gpt2"}, 'model_type is "gpt2", expected llama or mistral or'),
        ({"hidden_size": None}, "hidden_size is null"),
        ({"vocab_size": "many"}, 'vocab_size is "many", expected a whole number'),
        ({"num_hidden_layers": 0}, "num_hidden_layers is 0"),
        ({"num_hidden_layers": True}, "num_hidden_layers is true"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps is NaN"),
        ({"tie_word_embeddings": "no"}, 'tie_word_embeddings is "no", expected true or false'),
        ({"hidden_act": "gelu"}, 'hidden_act is "gelu", expected silu'),
        ({"torch_dtype": "int8"}, 'torch_dtype is "int8"'),
        ({"head_dim": 72}, "head size is 72 .*expected 64 or "),
        ({"num_attention_heads": 8}, "head size is 512 .*4096.*8"),
        ({"num_key_value_heads": 5}, "num_key_value_heads is 5, .* 32"),
        ({"intermediate_size": 1001}, "intermediate_size is 1001, expected a multiple of 8"),
        ({"eos_token_id": "</s>"}, 'eos_token_id is "</s>"'),
        ({"partial_rotary_factor": 0.5}, "partial_rotary_factor is 0.5"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "rope_parameters.partial_rotary_factor"),
        ({"rope_theta": 0}, "rope_theta is 0"),
        ({"rope_scaling": {"type": "longrope"}}, 'rope_scaling.type is "longrope", expected .*yarn'),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling.rope_type is missing"),
        ({"rope_scaling": {"type": "linear"}}, "rope_scaling.factor is missing"),
        ({"rope_scaling": "yarn"}, 'rope_scaling is "yarn", expected an object'),
        ({"sliding_window": 512}, "sliding_window is 512, expected null"),
        (QWEN_WINDOW | {"layer_types": ["sliding_attention"]}, "layer_types .* each of 32 layers"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers is 1000000000, expected at most 1024"),
        ({"layer_types": ["linear_attention"]}, "layer_types is .*linear_attention"),
        ({"quantization_config": AWQ | {"quant_method": "fp8"}}, '"fp8", expected awq or gptq'),
        ({"quantization_config": {"bits": 4, "group_size": 64}}, "quant_method is missing"),
        ({"quantization_config": AWQ | {"version": "GEMV"}}, 'version is "GEMV", expected gemm'),
        ({"quantization_config": AWQ | {"format": "marlin"}}, 'format is "marlin"'),
        ({"quantization_config": AWQ | {"backend": "llm-awq"}}, 'backend is "llm-awq"'),
        ({"quantization_config": AWQ | {"bits": 8}}, "bits is 8, expected 4"),
        ({"quantization_config": AWQ | {"group_size": 16}}, "group_size is 16, expected a multiple of 32"),
        ({"quantization_config": AWQ | {"zero_point": False}}, "zero_point is false"),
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
