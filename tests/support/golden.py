"""The checkpoints under `golden/` of NYBBLE_FIXTURES, and the comparison with their answers."""

import json

import numpy as np

from nybble.gpu.sampling import Sampling
from nybble.server.engine.ipc.messages import Generate
from nybble.server.engine.loop import StepLoop
from nybble.server.generate.inputs import InputProcessor
from nybble.server.generate.request import ImageInput
from support.draining import drain

CASES = [
    "chatglm",
    "deepseek_v3",
    "gemma3",
    "gemma4",
    "gemma4_moe",
    "gemma4_shared_kv",
    "glm",
    "glm4_moe_lite",
    "glm4_moe",
    "gpt_oss",
    "internlm",
    "internlm2",
    "llama3_rope_tied_bf16",
    "llama_awq_g64",
    "llama_ct_w4a16",
    "llama_ct_w8a8",
    "llama_gptq_asym",
    "llama_gqa_odd_vocab_sharded",
    "llama_mha",
    "mistral3",
    "mistral_sliding_window",
    "phi3_longrope",
    "phi3_longrope_short",
    "qwen2",
    "qwen2_awq_g128_odd_groups",
    "qwen2_gptq_sym",
    "qwen2_yarn",
    "qwen3",
    "qwen3_5",
    "qwen3_5_modelopt_mixed",
    "qwen3_5_moe",
    "qwen3_5_moe_ct_w4a16",
    "qwen3_ct_fp8_dynamic",
    "qwen3_ct_nvfp4",
    "qwen3_fp8_block",
    "qwen3_modelopt_nvfp4",
    "qwen3_moe",
    "smollm3",
]
# In nats. The worst errors are 0.00003 on NumPy, and on the CPU's kernels 0.0034, or 0.14 with 4-bit weights.
BOUNDS = {"numpy": 1e-4, "cpu": 0.007, "emulator": 0.05}
BFLOAT16_BOUND, INT8_INPUT_BOUND, W8A8_BOUND = 0.15, 0.3, 0.5


def bound(case, backend, summary):
    if "w8a8" in case:  # a tiny difference can change an activation's code, and every later token sees that
        return W8A8_BOUND
    if backend == "cpu" and "4-bit" in summary:
        return INT8_INPUT_BOUND
    if "glm4_moe_lite" in case and "bfloat16" in summary:  # in which transformers itself is out by 0.168
        return 0.2
    return BFLOAT16_BOUND if "bfloat16" in summary else BOUNDS[backend]


def compare(fixtures, case, backend, runner, ready, adapter=None):
    prompts = json.loads((fixtures / case / "expected.json").read_text("utf-8"))["prompts"]
    allowed = bound(case, backend, ready.summary)

    loop, scored = StepLoop(runner), [[] for _ in prompts]
    for id, prompt in enumerate(prompts):
        ids = prompt["prompt_ids"] + prompt["greedy_ids"]
        loop.add(Generate(id, ids, 0, Sampling(top_logprobs=1), score_prompt=True, adapter=adapter))
    while loop.busy:
        for output in loop.step():
            scored[output.id] += output.prompt_tokens

    for prompt, tokens in zip(prompts, scored, strict=True):
        wanted = prompt["prompt_logprobs"][1:] + [top[0] for top in prompt["top_logprobs"]]
        np.testing.assert_allclose([token.logprob for token in tokens], wanted, atol=allowed, rtol=0)
        for token in tokens[len(prompt["prompt_ids"]) - 1 :]:  # the greedy token is the best, or ties with it
            assert token.top[0][1] - token.logprob <= allowed

    if "w8a8" in case and backend == "numpy":
        # No code has changed yet at the first positions, and unquantized activations are 0.01 or more off.
        # For the other back ends, see test_mixtures.py::test_w8a8_quantizes_the_input_of_every_projection.
        for prompt, tokens in zip(prompts, scored, strict=True):
            first = [token.logprob for token in tokens[:2]]
            np.testing.assert_allclose(first, prompt["prompt_logprobs"][1:3], atol=1e-4, rtol=0)


async def compare_images(fixtures, case, backend, runner, ready):
    """From each file and its message, so that the resizing and the template count too."""
    folder, allowed = fixtures / case, bound(case, backend, ready.summary)
    processor = InputProcessor(folder)
    for expected in json.loads((folder / "expected.json").read_text("utf-8"))["pictures"]:
        image, (message,) = ImageInput(folder / expected["file"]), expected["messages"]
        message["content"] = [part.get("text", image) for part in message["content"]]
        prompt = processor.chat_prompt([message], [], {}, await processor.open_images([image], b"", b""))
        assert prompt.ids == expected["prompt_ids"]
        async with prompt.tiles() as tiles:
            request = Generate(0, prompt.ids + expected["greedy_ids"], 0, score_prompt=True, tiles=tiles)
        got = [
            token.logprob for output in drain(StepLoop(runner), request)[0] for token in output.prompt_tokens
        ]
        wanted = expected["prompt_logprobs"][1:] + [top[0] for top in expected["top_logprobs"]]
        np.testing.assert_allclose(got, wanted, atol=allowed, rtol=0)
