"""Text parts and earlier calls, through templates that can write them and those that cannot."""

import pytest

from nybble.server.generate.inputs import InputProcessor
from support.chats import ASK, call, chat_ids, parts, result, tool, turn, write_chat_model

PLAIN = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}"
JOINS = "m.content if m.content is string else m.content | map(attribute='text') | join('+')"
CALLS = PLAIN.replace("{% endfor", "{% for c in m.tool_calls %}({{ ARGUMENTS }}){% endfor %}{% endfor")


@pytest.fixture
def prompt(tmp_path):
    def prompt(template, messages, tools=()):
        model = InputProcessor(write_chat_model(tmp_path, template, ["<s>", "</s>"]))
        return b"".join(
            model.tokenizer.vocabulary.pieces[n] for n in chat_ids(model, messages, tools)
        ).decode()

    return prompt


@pytest.mark.parametrize(
    ("content", "wanted"),
    [
        (JOINS, "[system]a+b[user]c+d"),
        ("m.content", "[system]a\nb[user]c\nd"),
        ("m.content + ''", "[system]a\nb[user]c\nd"),
        ("m.content if m.content is string else ''", "[system]a\nb[user]c\nd"),
        ("m.content if m.content is string else m.content[0].text", "[system]a\nb[user]c\nd"),
        ("m.content if m.content is string else m.content | tojson", "[system]a\nb[user]c\nd"),
        (f"m.content if m.role == 'system' else ({JOINS})", "[system]a\nb[user]c+d"),
    ],
)
def test_the_template_joins_parts_if_it_can_and_otherwise_a_newline_does(prompt, content, wanted):
    messages = [turn("system", parts("a", "b")), turn("user", parts("c", "", "d"))]
    assert prompt(PLAIN.replace("m.content", content), messages) == wanted


def test_parts_beside_tools_that_the_server_writes(prompt):
    messages = [
        turn("system", parts("a", "b")),
        ASK,
        turn("assistant", parts("c", "d"), tool_calls=[call("{}")]),
    ]
    text = prompt(PLAIN.replace("m.content", JOINS), [*messages, result(parts("e", "f"))], [tool()])
    assert text.startswith("[system]a\nb\n\nYou can call") and "[assistant]c\nd\n<tool_call>" in text
    assert text.endswith("[user]<tool_response>\ne\nf\n</tool_response>")


@pytest.mark.parametrize(
    ("arguments", "given", "wanted"),
    [
        ("c.function.arguments", '{"port": "Co', '{"port": "Co'),
        ("c.function.arguments | tojson", "[1]", '"[1]"'),
        ("c.function.arguments | tojson", "null", "{}"),
        ("c.function.arguments | items | list", "{oops", "[('arguments', '{oops')]"),
        ("c.function.arguments", "[" * 5000, "[" * 5000),
    ],
    ids=["cut short", "a list", "null", "a template that needs an object", "deep"],
)
def test_broken_arguments_stay_in_the_history(prompt, arguments, given, wanted):
    template = CALLS.replace("ARGUMENTS", f"c.function.name ~ ' ' ~ {arguments}")
    text = prompt(template, [ASK, turn("assistant", tool_calls=[call(given)]), result()])
    assert text.endswith(f"[assistant](tides {wanted})[tool]06:10")


def test_a_template_that_writes_calls_only_when_given_tools(prompt):
    tool_use = "{{ tools[0].function.name }}" + CALLS.replace("ARGUMENTS", "c.function.name")
    messages = [ASK, turn("assistant", tool_calls=[call()]), result()]
    template = f"{{% if tools %}}{tool_use}{{% else %}}{PLAIN}{{% endif %}}"
    assert prompt(template, messages, [tool()]).endswith("[assistant](tides)[tool]06:10")
    assert prompt(template, messages).endswith("</tool_call>[user]<tool_response>\n06:10\n</tool_response>")


@pytest.mark.parametrize(
    ("role", "wanted"),
    [
        ("'user' if m.role == 'tool' else m.role", "[user]06:10"),
        ("m.role", "[user]<tool_response>\n06:10\n</tool_response>"),
        ("m.role | title", "[User]<tool_response>\n06:10\n</tool_response>"),
        ("'user' if m.role == 'user' else 'bot'", "[user]<tool_response>\n06:10\n</tool_response>"),
    ],
    ids=["known", "any role", "any role, in capitals", "any role is the model's"],
)
def test_a_template_that_writes_no_calls_may_still_know_results(prompt, role, wanted):
    messages = [ASK, turn("assistant", tool_calls=[call()]), result()]
    assert prompt(PLAIN.replace("m.role", role), messages).endswith(f"</tool_call>{wanted}")


@pytest.mark.parametrize("field", ["reasoning_content", "reasoning", "thinking"])
def test_each_name_of_earlier_reasoning(prompt, field):
    assert prompt("{{ messages[0].reasoning_content }}", [turn("assistant", **{field: "Hm"})]) == "Hm"
