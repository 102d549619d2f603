"""A runaway template is stopped, and a template reaches nothing but its variables."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nybble import NybbleError
from nybble.server.text.templates import budget
from nybble.server.text.templates.template import ChatTemplate, ConversationRefused

HELLO = [{"role": "user", "content": "hello"}]
OPENING = "{% set big = 'x' * 500000 %}{% set ns = namespace(v='x') %}"


def render(source, messages=HELLO, **variables):
    return ChatTemplate(source, {}).render(messages, None, variables)


def repeated(statement, times=100):
    return f"{{% for _ in range({times}) %}}{statement}{{% endfor %}}"


EXPRESSIONS = [
    "big * 1000",
    "1000 * big",
    "big.encode() * 1000",
    "[big] * 1000",
    "(0,) * 100000000",
    "9 ** 99999999",
    "[[1]] | tojson(indent=999999999)",
    "range(9999) | list | tojson(separators=(big, ':'))",
]
STATEMENTS = [
    repeated("{{ big }}", 999),
    "{% set all %}" + repeated("{{ big }}", 999) + "{% endset %}",
    "{% macro m() %}" + repeated("x" * 9999, 9999) + "{% endmacro %}{{ m() | length }}",
    "{% set ns.v = 3 %}" + repeated("{% set ns.v = ns.v * ns.v %}"),
]


@pytest.mark.parametrize(
    "source", [*(f"{{% set made = {each} %}}" for each in EXPRESSIONS), *STATEMENTS], ids=lambda s: s[:70]
)
def test_products_powers_and_output_are_bounded_before_they_are_built(source, monkeypatch):
    monkeypatch.setattr(budget, "BASE_SECONDS", 5)  # so that it is not the clock that stops it
    template = ChatTemplate(OPENING + source, {})
    tracemalloc.start()
    try:
        with pytest.raises(ConversationRefused, match=r"^it (builds|makes)"):
            template.render(HELLO)
        assert tracemalloc.get_traced_memory()[1] < 24 << 20
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize(
    "source",
    [
        "{% for a in big %}{% for b in big %}{% endfor %}{% endfor %}",
        "{% for a in big %}{% for b in big if false %}{% endfor %}{% endfor %}",
        "{% for a in [1, 2] recursive %}{{ loop([1, 2]) if loop.depth < 60 }}{% endfor %}",
        "{% macro m(n) %}{% if n %}{{ m(n - 1) }}{{ m(n - 1) }}{% endif %}{% endmacro %}{{ m(60) }}",
        "{% for a in [big] recursive %}{{ loop(big) if loop.depth < 3 }}{% endfor %}",
        "{% set y = 'x' * 99 + 'yx' %}{% for a in big if y in big %}{% endfor %}",
    ],
    ids=range(6),
)
def test_work_with_nothing_to_show_runs_out_of_time(source, monkeypatch):
    monkeypatch.setattr(budget, "BASE_SECONDS", 0.01)
    with pytest.raises(ConversationRefused, match=r"takes over 0\.01 s of CPU time"):
        render(OPENING + source)


@pytest.mark.parametrize(
    "source",
    [
        "{% include 'config.json' %}",
        "{% extends 'config.json' %}",
        "{% import 'config.json' as c %}",
        "{{ raise_exception.__globals__.json }}",
        "{{ (strftime_now | attr('__globals__')).json }}",
        "{{ '{0.__class__.__mro__}'.format(messages) }}",
        "{{ ('{0.__class__.__mro__}' | attr('format'))(messages) }}",
        "{{ ([1] | select).gi_frame.f_globals }}",
        "{{ self._TemplateReference__context.environment }}",
        "{{ messages[0].update(role='system') }}",
        "{% set first = messages[0] %}{% set first.role = 'system' %}",
        "{{ '\\ud800' }}",
    ],
)
def test_what_is_out_of_reach(source):
    with pytest.raises(ConversationRefused):
        render(source)
    assert HELLO == [{"role": "user", "content": "hello"}]


@pytest.mark.parametrize(
    "source",
    [
        "{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}",
        "{% for a in b %}" * 30 + "{% endfor %}" * 30,
        "{% break %}",
        "{% " + "a" * 9999 + " %}",
        "{{ " + "9" * 5000 + " }}",
        "{{ [1] | no_such_filter }}",
        "x" * 300_000,
    ],
    ids=range(7),
)
def test_what_cannot_be_compiled_is_refused_at_load(source):
    with pytest.raises(NybbleError, match="the chat template") as refusal:
        ChatTemplate(source, {})
    assert len(str(refusal.value)) < 1100


def test_a_clients_variable_cannot_make_an_honest_template_run_away():
    source = "{{ '-' * rule }}{{ messages | tojson(indent=indent) }}"
    assert render(source, rule=2, indent=None).startswith("--[{")
    for variables in ({"rule": 10**12, "indent": 1}, {"rule": 1, "indent": 10**12}):
        with pytest.raises(ConversationRefused, match="builds a text"):
            render(source, **variables)


def test_a_clients_nesting_is_not_multiplied_by_an_honest_templates_indent():
    nested = [0] * 20_000
    for _ in range(100):
        nested = [nested]
    with pytest.raises(ConversationRefused, match="builds a text"):
        render("{{ schema | tojson(indent=4) | length }}", schema=nested)


def test_a_refusal_is_short_and_can_be_sent():
    with pytest.raises(ConversationRefused) as refusal:
        render("{{ raise_exception('\\ud800' * 99999) }}")
    assert len(str(refusal.value).encode()) == 1000


def test_a_long_conversation_may_be_gathered_in_one_string():
    messages = [{"role": "user", "content": f"{n:4000}"} for n in range(400)]
    source = "{% set ns = namespace(v='') %}{% for m in messages %}{% set ns.v = ns.v + m.content %}"
    assert render(source + "{% endfor %}{{ ns.v }}", messages) == "".join(m["content"] for m in messages)


@pytest.mark.parametrize(
    "source",
    [
        "{{ 1 ~ none ~ [2] ~ x ~ 'a' ~ 2.5 ~ {'b': (1,)} }}{{ '<' + ('>' | safe) }}{{ '<' | e }}",
        "{% for k, v in messages[0] | items %}{{ k }}={{ v.strip('h').split('l')[-1] }}{% endfor %}",
        "{% for m in (messages * 3)[::-1] if m.role in ['user'] %}{{ loop.revindex }}{% else %}-{% endfor %}",
        "{% for m in messages * 2 %}{{ loop.cycle('a', 'b') }}{{ '{}:{:>4}'.format(m.role, 1) }}{% endfor %}",
        "{{ messages | selectattr('role', 'equalto', 'user') | map(attribute='content') | join(', ') }}",
        "{% macro m(a) %}{{ a }}{{ varargs }}{{ kwargs }}{% endmacro %}{{ m(1, 2, b=3) | upper }}",
        "{% macro m() %}<{{ caller() }}>{% endmacro %}{% call m() %}a{% endcall %}",
        "{% filter trim | indent(2, true) %} a\nb {% endfilter %}{% set s | upper %}c{% endset %}{{ s }}",
        "{% for n in [[1, [2]], 3] recursive %}{{ loop(n) if n is iterable else n }}{% endfor %}",
        "{{ '%s %03d%%' % ('a', 7) }}{{ 7 % 2 }}{{ 2 ** 10 }}{{ 1 < 2 < 3 }}{{ 2.55 | round(1) }}",
        "{% set a, b = 1, 2 %}{% set comma = joiner() %}{{ comma() }}{{ a }}{{ comma() }}{{ b is even }}",
        "{{ [3, 1, 3] | unique | sort | reverse | list }}{{ {'b': 1, 'a': 2} | dictsort }}{{ x | d('e') }}",
    ],
    ids=range(12),
)
def test_the_limits_change_nothing_that_stays_within_them(source):
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True).from_string(source)
    assert render(source) == plain.render(messages=HELLO)
