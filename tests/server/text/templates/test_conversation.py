"""Tools and earlier calls reach the prompt, through templates that can write them and those that cannot."""

import re

import pytest

from nybble.server.text.templates.conversation import ChatFormat
from nybble.server.text.templates.template import ChatTemplate
from nybble.server.text.tokenizer.control_tokens import ControlTokens
from nybble.server.text.tokenizer.vocabulary import Vocabulary
from nybble.server.text.tools import conventions
from support.call_templates import TEMPLATES

PLAIN = "{% for m in messages %}[{{ m.role }}{{ m.metadata }}]{{ m.content }}{% endfor %}"
ABLE = (
    "{{ tools | tojson }}{% for m in messages %}[{{ m.role }}{{ m.tool_call_id }}]{{ m.content }}"
    "{% for c in m.tool_calls %}({{ c.id }} {{ c.function.name }} {{ c.function.arguments | tojson }})"
    "{% endfor %}{% endfor %}"
)
TOOLS = [{"type": "function", "function": {"name": "f", "description": "<北'"}}]
LISTED = '{"name": "f", "description": "<北\'"}'
ASK = [{"role": "user", "content": "Q"}]
CALLS = [{"id": id, "type": "function", "function": {"name": "f", "arguments": {"x": id}}} for id in "éb"]
ROUND = [
    *ASK,
    {"role": "assistant", "content": "So", "tool_calls": CALLS},
    *({"role": "tool", "content": f"R{id}", "tool_call_id": id} for id in "éb"),
]


def chat(source, *pieces):
    vocabulary = Vocabulary([piece.encode() for piece in pieces], frozenset(range(len(pieces))), 0, False)
    return ChatFormat(ChatTemplate(source, {}), vocabulary, ControlTokens(pieces if all(pieces) else ()))


@pytest.mark.parametrize(
    ("mention", "piece", "wanted"),
    [
        ("<tool_call> <|start_header_id|>", "", "QWEN"),
        ("<|start_header_id|>", "", "LLAMA3"),
        ("[TOOL_CALLS]", "", "MISTRAL"),
        ("[TOOL_CALLS] [ARGS]", "", "MISTRAL_ARGS"),
        ("", "<|action_start|>", "INTERNLM"),
        ("", "<|observation|>", "GLM4"),
        ("[TOOL_CALLS] [CALL_ID] [ARGS]", "", "MISTRAL_ID"),
        ("", "<|tool_call_start|>", "LFM2"),
        ("", "", "QWEN"),
    ],
)
def test_markers_tell_the_format_of_a_template_that_writes_no_call(mention, piece, wanted):
    assert chat(f"{{# {mention} #}}{PLAIN}", piece).tool_format == conventions.with_variants(
        getattr(conventions, wanted)
    )


def test_a_template_that_knows_tools_is_left_to_it():
    assert chat(ABLE).render(ROUND, TOOLS, {}) == (
        f'[{{"type": "function", "function": {LISTED}}}]'
        '[user]Q[assistant]So(é f {"x": "é"})(b f {"x": "b"})[toolé]Ré[toolb]Rb'
    )


def test_mistral_gets_ids_of_nine_characters_that_still_pair_up():
    refusal = "{{ raise_exception('no') if c.id | length != 9 }}("
    called, answered = chat(ABLE.replace("(", refusal)).render(ROUND, [], {}).split("[tool", 1)
    ids = re.findall(r"\((\w{9}) ", called, re.ASCII)
    assert len(set(ids)) == 2 and re.findall(r"(\w{9})\]", answered) == ids


def test_llama_gets_one_call_in_a_turn():
    refusal = "{{ raise_exception('no') if loop.length > 1 }}("
    assert chat(ABLE.replace("(", refusal)).render(ROUND, [], {}).count("[assistant]") == 2


def test_harmony_gets_each_result_after_its_call_and_reasoning_by_its_own_name():
    calls = [CALLS[0], CALLS[1] | {"function": {"name": "g", "arguments": {}}}]
    messages = [*ASK, ROUND[1] | {"tool_calls": calls, "reasoning_content": "Hm"}, *ROUND[2:]]
    assert chat(TEMPLATES["channels"]).render(messages, [], {}).split("<|start|>")[2:-1] == [
        "assistant<|channel|>analysis<|message|>Hm\n\nSo<|end|>",
        'assistant to=functions.f<|channel|>commentary json<|message|>{"x": "é"}<|call|>',
        "f<|message|>Ré<|end|>",
        "assistant to=functions.g<|channel|>commentary json<|message|>{}<|call|>",
        "g<|message|>Rb<|end|>",
    ]


@pytest.mark.parametrize(
    ("old", "new", "wanted"),
    [
        ("arguments | tojson", "arguments", 'So(é f {"x": "é"})'),
        ("arguments | tojson", "arguments + ''", 'So(é f {"x": "é"})'),
        (
            "c in m.tool_calls",
            "c in m.tool_calls if m.content is none",
            '[assistant]So[assistant]None(é f {"x',
        ),
        ("(", "{{ raise_exception('no') if m.content }}(", "[assistant](é f"),
        ("{{ c.function.name }}", "", "[toolfunctions.f:1]Rb"),
        ("{{ m.tool_call_id }}", "{{ m.name + '' if m.role == 'tool' }}", "[toolf]Ré"),
    ],
    ids=["printed", "text", "null content", "no text", "the id names the tool", "named results"],
)
def test_earlier_calls_take_the_shape_that_the_template_wants(old, new, wanted):
    assert wanted in chat(ABLE.replace(old, new)).render(ROUND, TOOLS, {})


def test_earlier_reasoning_may_be_a_part_of_the_content():
    parts = "{% for p in m.content %}{{ '[T]' + p.thinking + '[/T]' if p.thinking else p.text }}{% endfor %}"
    source = PLAIN.replace(
        "{{ m.content }}",
        f"{{% if m.content is string %}}{{{{ m.content }}}}{{% else %}}{parts}{{% endif %}}",
    )
    answer = {"role": "assistant", "content": "So", "reasoning_content": "Hm"}
    assert chat(source).render([*ASK, answer], [], {}) == "[user]Q[assistant][T]Hm[/T]So"


def test_phi_finds_its_tools_as_text_in_the_system_message():
    source = PLAIN.replace("{% endfor", "{{ '<|tool|>' + m.tools + '<|/tool|>' if m.tools }}{% endfor")
    assert chat(source).render(ASK, TOOLS, {}) == f"[system]<|tool|>[{LISTED}]<|/tool|>[user]Q"


def test_a_template_that_knows_no_tools_gets_them_as_text():
    system, rest = (
        chat(PLAIN).render([{"role": "system", "content": "S"}, *ROUND], TOOLS, {}).split("[user]Q")
    )
    assert system.startswith("[system]S\n\n") and LISTED in system and "<tool_call>" in system
    assert rest == (
        '[assistant]So\n<tool_call>\n{"name": "f", "arguments": {"x": "é"}}\n</tool_call>\n'
        '<tool_call>\n{"name": "f", "arguments": {"x": "b"}}\n</tool_call>'
        "[user]<tool_response>\nRé\n</tool_response>\n<tool_response>\nRb\n</tool_response>"
    )
    assert chat(PLAIN).render(ASK, TOOLS, {}).startswith("[system]You can call")
    assert chat(PLAIN).render(ASK, [], {}) == "[user]Q"


def test_a_template_with_no_system_role_gets_them_from_the_user():
    refusal = "{% if messages[0].role != 'user' %}{{ raise_exception('no') }}{% endif %}"
    prompt = chat(refusal + PLAIN).render(ASK, TOOLS, {})
    assert prompt.startswith("[user]You can call") and prompt.endswith("\n\nQ")


def test_internlm_has_roles_of_its_own():
    prompt = chat(PLAIN, "<|action_start|>").render(ROUND, TOOLS, {})
    assert prompt.startswith(
        f"[system name=<|plugin|>][{LISTED}][user]Q[assistant]So\n"
        '<|action_start|><|plugin|>\n{"name": "f", "parameters": {"x": "é"}}<|action_end|>'
    )
    assert prompt.endswith("[environment name=<|plugin|>]Ré[environment name=<|plugin|>]Rb")


def test_glm_finds_tools_in_a_message_and_names_in_headings():
    source = "{% for tool in messages[0].tools %}## {{ tool.function.name }}{% endfor %}" + PLAIN
    assert chat(source, "<|observation|>").render(ROUND, TOOLS, {}) == (
        '## f[system][user]Q[assistant]So[assistantf]{"x": "é"}[assistantf]{"x": "b"}'
        "[observation]Ré[observation]Rb"
    )


@pytest.mark.parametrize(
    ("pieces", "prompt", "wanted"),
    [
        ([], "Q<think>\n", "begun"),
        (["</think>"], "Q<think>\n\n</think>\n\n", "never"),
        (["</think>"], "What is <think>?[assistant]", "maybe"),
        ([], "Q", "never"),
    ],
)
def test_the_prompt_sets_the_state_of_reasoning(pieces, prompt, wanted):
    assert chat(PLAIN, *pieces).thinking(prompt) == wanted


def test_a_template_named_tool_use_takes_the_conversations_with_tools(load):
    named = [
        {"name": "tool_use", "template": "\nT {{ tools[0] }} \n"},
        {"name": "default", "template": "D\n  "},
    ]
    template = load(chat_template=named).template
    assert (template.render(ASK), template.render(ASK, [1])) == ("D\n  ", "\nT 1 ")
