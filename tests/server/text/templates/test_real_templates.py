"""Real models' templates, from the fixtures."""

import hashlib
import json
from datetime import datetime
from pathlib import Path
from types import SimpleNamespace

import pytest

from nybble.server.generate.inputs import InputProcessor
from nybble.server.text.templates import template
from support.chats import ASK, ORDINARY, call, chat_ids, markers_of, result, tool, turn, write_chat_model

# For each template, a digest of the ids that commit e29047e gave the ordinary chats.
RELEASED = json.loads(Path(__file__).with_name("released_chat_ids.json").read_text())
MENDED = {  # since then: these two write calls only when given tools, and the third was refused
    "ik_llama.cpp/CohereForAI-c4ai-command-r-plus-tool_use": ("call", "calls"),
    "ik_llama.cpp/NousResearch-Hermes-2-Pro-Llama-3-8B-tool_use": ("call", "calls"),
    "ik_llama.cpp/MiroThinker": tuple(ORDINARY),
    # Earlier calls were in Qwen's form, or HTML-escaped, or had ids that their results did not.
    "chat_templates/granite-3.0-instruct": ("call", "call, no tools", "calls"),
    "ik_llama.cpp/Kimi-K2-Instruct": ("call", "call, no tools", "calls"),
    "ik_llama.cpp/Kimi-K2-Thinking": ("call", "call, no tools", "calls"),
    "ik_llama.cpp/LFM2-8B-A1B": ("call", "call, no tools", "calls"),
    "ik_llama.cpp/ibm-granite-granite-3.3-2B-Instruct": ("call", "call, no tools", "calls"),
    "ik_llama.cpp/meetkai-functionary-medium-v3.2": ("call", "call, no tools", "calls"),
    "ik_llama.cpp/moonshotai-Kimi-K2": ("call", "call, no tools", "calls"),
    "mistral-common/v2": ("call", "call, no tools", "calls"),
    "mistral-common/v2_spm": ("call", "call, no tools", "calls"),
    "mistral-common/v3": ("call", "call, no tools", "calls"),
    "mistral-common/v3_spm": ("call", "call, no tools", "calls"),
    "mistral-common/v7": ("call", "call, no tools", "calls"),
    "mistral-common/v7_spm": ("call", "call, no tools", "calls"),
    "trl/lfm2": ("call", "call, no tools", "calls"),
    # The server told these to call in Qwen's form.
    "ik_llama.cpp/deepseek-ai-DeepSeek-R1-Distill-Llama-8B": ("tools", "call", "call, no tools", "calls"),
    "trl/deepseekv3": ("tools", "call", "call, no tools", "calls"),
    "ik_llama.cpp/deepseek-ai-DeepSeek-R1-Distill-Qwen-32B": ("tools", "call", "calls"),
    "ik_llama.cpp/deepseek-ai-DeepSeek-V3.1": ("tools", "call", "calls"),
    "ik_llama.cpp/llama-cpp-deepseek-r1": ("tools", "call", "calls"),
    # A second call was left out, or got a turn of its own.
    "ik_llama.cpp/GigaChat3-10B-A1.8B": ("calls",),
    "ik_llama.cpp/meetkai-functionary-medium-v3.1": ("calls",),
    "ik_llama.cpp/openai-gpt-oss-120b": ("calls",),
    # Results were put in tags that the template does not write.
    "ik_llama.cpp/HuggingFaceTB-SmolLM3-3B": ("call", "call, no tools", "calls"),
    # Earlier reasoning was left out.
    "ik_llama.cpp/mistralai-Ministral-3-14B-Reasoning-2512": ("reasoning",),
}


def digest(model, name):
    chats = (chat for title, chat in ORDINARY.items() if title not in MENDED.get(name, ()))
    ids = [chat_ids(model, messages, tools, **variables) for messages, tools, variables in chats]
    return hashlib.sha256(json.dumps(ids).encode()).hexdigest()[:12]


def with_everywhere(text):
    called = turn("assistant", tool_calls=[call({text: text})])
    messages = [turn("user", text), called, result(text)]
    yield [turn("user", text)], []
    yield [turn("system", text), ASK], []
    yield [turn("system", text), *messages], [tool(text, **{text: text})]


@pytest.mark.parametrize("name", RELEASED)
def test_ordinary_chats_keep_their_ids_and_typed_markers_stay_text(fixtures, tmp_path, monkeypatch, name):
    monkeypatch.setattr(template, "datetime", SimpleNamespace(now=lambda: datetime(2025, 1, 2)))
    source = (fixtures / f"templates/{name}.jinja").read_text("utf-8")
    model = InputProcessor(write_chat_model(tmp_path, source, special=lambda marker: len(marker) % 2 == 0))
    assert digest(model, name) == RELEASED[name]

    markers, pieces = markers_of(source), model.tokenizer.vocabulary.pieces
    for typed in ("a" + "".join(markers), markers[-1][1:-1]):
        for plain, forged in zip(with_everywhere("a"), with_everywhere(typed), strict=True):
            if (ids := chat_ids(model, *forged)) is not None:
                assert [n for n in ids if n >= 400] == [n for n in chat_ids(model, *plain) if n >= 400]
                assert typed.encode() in b"".join(pieces[n] for n in ids) or plain[0][0]["role"] == "system"


def test_a_template_may_keep_a_namespace_among_its_messages(fixtures, tmp_path):
    source = (fixtures / "templates/ik_llama.cpp/MiroThinker.jinja").read_text("utf-8")
    text = InputProcessor(write_chat_model(tmp_path, source)).tokenizer.template.render([ASK])
    assert text.endswith(
        "<|im_end|>\n<|im_start|>user\nWhen is high tide?<|im_end|>\n<|im_start|>assistant\n"
    )
