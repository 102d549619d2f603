"""Fields that change an answer at OpenAI, vLLM, SGLang, LMDeploy or llama.cpp, and that nothing here honours.

Each is refused, unless its value is neutral or the rest of the request leaves it nothing to change. A field
that only tunes another, as `mirostat_tau` tunes `mirostat`, needs no entry.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

from msgspec import Struct

from ...generate.errors import unsupported
from .requests import ChatFields, ChatRequest, GenerationFields, TokenizeRequest


class Rule(NamedTuple):
    neutral: tuple[object, ...]
    remedy: str
    matters: Callable[[Struct, Any], bool]


def _generates(request: Struct, value: Any) -> bool:
    return isinstance(request, GenerationFields)


def _if_positive(request: Struct, value: Any) -> bool:
    return _generates(request, value) and not (isinstance(value, int | float) and value <= 0)


def _unless_negative(request: Struct, value: Any) -> bool:
    return _generates(request, value) and not (isinstance(value, int | float) and value < 0)


def _penalizes(request: Struct, value: Any) -> bool:
    return isinstance(request, GenerationFields) and bool(
        request.repetition_penalty != 1 or request.presence_penalty or request.frequency_penalty
    )


def _samples_or_penalizes(request: Struct, value: Any) -> bool:
    return _penalizes(request, value) or not getattr(request, "greedy", True)


def _has_logprobs(request: Struct, value: Any) -> bool:
    asked = getattr(request, "logprobs", None)
    return asked is not None and asked is not False


def has_images(request: Struct, value: Any) -> bool:
    if not isinstance(request, ChatRequest | TokenizeRequest):
        return isinstance(request, ChatFields)  # another API's, which may have some in a stored item
    return any(message.has_images for message in request.messages or ())


def _differs_from_n(request: Struct, value: Any) -> bool:
    return isinstance(request, GenerationFields) and value != request.n


def _rules(names: str, *neutral: object, remedy: str = "", matters: Any = _generates) -> dict[str, Rule]:
    return dict.fromkeys(names.split(), Rule(neutral, remedy, matters))


_everywhere = partial(_rules, matters=lambda request, value: True)  # on the routes that only tokenize, too

_CHAT = "Use /v1/chat/completions."
_FILTERS = "Use `temperature`, `top_k`, `top_p`, `min_p` and the penalties."
_FORMAT = "Use `response_format`, or `structured_outputs.grammar`."

_PROMPT = {
    **_everywhere("do_preprocess parse_special", True),
    **_everywhere("add_special_tokens with_pieces", False),
    **_everywhere("add_generation_prompt", True, remedy=_CHAT),
    **_everywhere("continue_final_message", False, remedy=_CHAT),
    **_everywhere("chat_template task generation_prompt", ""),
    **_everywhere("documents", []),
    **_everywhere("input_ids input_embeds prompt_embeds session_params", {}),
    **_everywhere("truncate_prompt_tokens"),
    **_rules("suffix", ""),
    **_everywhere("functions", [], remedy="Use `tools`."),
    **_everywhere("function_call", "none", "auto", remedy="Use `tool_choice`."),
    **_everywhere("tools", [], remedy=_CHAT),
    **_everywhere("tool_choice", "none", "auto", remedy=_CHAT),
    **_everywhere("chat_template_kwargs", {}, remedy=_CHAT),
    **_everywhere("system", "", [], remedy=_CHAT),
    **_rules("image_data audio_data video_data", [], remedy="Send a chat with `image_url` parts."),
    **_rules(
        "mm_processor_kwargs media_io_kwargs images_config max_dynamic_patch",
        {},
        remedy="Give each `image_url` a `max_dynamic_patch` or a `detail`.",
        matters=has_images,
    ),
    **_rules("min_dynamic_patch", 1, matters=has_images),
}
_MODEL = {
    **_everywhere("lora", "", [], remedy="Give one adapter's name as `model`."),
    **_rules("audio moderation web_search_options"),
    **_rules("modalities", ["text"]),
    **_rules("vllm_xargs custom_params kv_transfer_params doc_split_options sampling_params", {}),
}
_SAMPLING = {
    **_rules("typical_p tfs_z", 1, remedy=_FILTERS),
    **_rules("mirostat dynatemp_range xtc_probability dry_multiplier", 0, remedy=_FILTERS),
    **_rules("top_n_sigma", remedy=_FILTERS, matters=_if_positive),
    **_rules("adaptive_target", remedy=_FILTERS, matters=_unless_negative),
    **_rules("min_keep", 0, 1),
    **_rules("samplers", remedy="Their order is fixed.", matters=_samples_or_penalizes),
    **_rules("repeat_last_n", -1, remedy="A penalty sees the whole text.", matters=_penalizes),
    **_rules("use_beam_search watermark watermarking", False),
    **_rules("logits_processors custom_logit_processor", "", []),
    **_rules("best_of n_cmpl", 1, remedy="Use `n`.", matters=_differs_from_n),
    **_rules("grammar ebnf structural_tag", "", remedy=_FORMAT),
}
_ENDING = {
    **_rules("request_output_len", remedy="Use `max_tokens`."),
    **_rules("stop_regex", "", [], remedy="Use `stop`."),
    **_rules("repetition_ngram_size n_indent t_max_predict_ms", matters=_if_positive),
    **_rules("repetition_detection", {}),
}
_REPLY = {
    **_rules("echo", False, remedy="Use /v1/completions."),
    **_rules("prompt_logprobs", remedy="Use /v1/completions or /v1/chat/completions."),
    **_rules("logprob_start_len", -1, remedy="Use /v1/completions, with `echo` and `logprobs`."),
    **_rules("logprobs top_logprobs_num", False, remedy="Use /v1/completions."),
    **_rules("top_logprobs n_probs return_logprob", False, remedy="Use `logprobs`."),
    **_rules("logprob_token_ids token_ids_logprob preserved_tokens response_fields", []),
    **_rules("return_tokens_as_token_ids post_sampling_probs", False, matters=_has_logprobs),
    **_rules("return_hidden_states return_routed_experts return_sampling_mask return_entropy", False),
    **_rules(
        "return_prompt_token_ids return_prompt_text return_token_offsets", False, remedy="Use /tokenize."
    ),
    **_rules("parse_tool_calls", True),
}
UNSUPPORTED = _PROMPT | _MODEL | _SAMPLING | _ENDING | _REPLY


def check_unsupported(name: str, value: Any, request: Struct, sent_as: str) -> None:
    """For a field that the request's type lacks."""
    rule = UNSUPPORTED.get(name)
    if rule and value not in rule.neutral and rule.matters(request, value):
        raise unsupported(sent_as, rule.remedy)
