import re

import pytest

from nybble import NybbleError
from nybble.server.text.templates.template import ChatTemplate, ConversationRefused

HELLO = [{"role": "user", "content": "hello"}]


def render(source, messages=HELLO):
    return ChatTemplate(source, {"bos_token": "<s>"}).render(messages)


@pytest.mark.parametrize(
    ("source", "wanted"),
    [
        ("{{ bos_token }}{{ pad_token }}{{ messages[0].content }}", "<s>hello"),
        ("  {% if add_generation_prompt %}\nx\n  {% endif %}\ny\n", "x\ny"),
        ("{% for n in [1, 2, 3] %}{% if n == 3 %}{% break %}{% endif %}{{ n }}{% endfor %}", "12"),
        ("a{% generation %}{{ messages | length }}{% endgeneration %}b", "a1b"),
        ("{{ tools is none }} {{ documents is none }}", "True True"),
        ("""{{ {"z": "<北'", "a": 1} | tojson }}""", """{"z": "<北'", "a": 1}"""),
        ("{{ {'z': 1, 'a': 2} | tojson(indent=1, sort_keys=true) }}", '{\n "a": 2,\n "z": 1\n}'),
        ("{{ ['é', 1] | tojson(ensure_ascii=true, separators=(',', ':')) }}", '["\\u00e9",1]'),
    ],
)
def test_what_templates_rely_on(source, wanted):
    assert render(source) == wanted


def test_a_finished_chat_has_no_prompt_to_speak():
    template = ChatTemplate("{{ messages[0].content }}{% if add_generation_prompt %}>{% endif %}", {})
    assert (template.render(HELLO), template.render(HELLO, add_generation_prompt=False)) == (
        "hello>",
        "hello",
    )


def test_the_date():
    assert re.fullmatch(r"\d\d [A-Z][a-z]{2} \d{4}", render("{{ strftime_now('%d %b %Y') }}"))


def test_a_message_is_text_and_not_a_template():
    content = "{{ 6 * 7 }} <b>&"
    assert render("{{ messages[0].content }}", [{"role": "user", "content": content}]) == content


@pytest.mark.parametrize(
    ("source", "wanted"),
    [("{{ messages[0].role }}", "system"), ('{{ messages[0].role == "developer" }}', "True")],
)
def test_developer_becomes_system_unless_the_template_knows_it(source, wanted):
    assert render(source, [{"role": "developer", "content": ""}]) == wanted


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("{{ raise_exception('Roles must alternate') }}", "^Roles must alternate$"),
        ("{{ messages[0].content + 1 }}", "concatenate"),
        ("{{ messages.append(1) }}", "unsafe"),
        ("{{ messages.__class__.__name__ }}", "unsafe"),
    ],
)
def test_refusals_carry_their_reason(source, message):
    with pytest.raises(ConversationRefused, match=message):
        render(source)


def test_a_broken_template_is_found_at_load():
    with pytest.raises(NybbleError, match="line 2"):
        ChatTemplate("fine\n{% if %}", {})
