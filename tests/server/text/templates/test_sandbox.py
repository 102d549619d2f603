"""A template can use neither much time nor much memory, and reaches nothing but its variables."""

import tracemalloc

import pytest
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nybble import NybbleError
from nybble.server.text.templates import allowance
from nybble.server.text.templates.template import ChatTemplate, ConversationRefused

HELLO = [{"role": "user", "content": "hello"}]
OPENING = "{% set big = 'x' * 500000 %}{% set ns = namespace(v='x', w=[]) %}"


def render(source, messages=HELLO, **variables):
    return ChatTemplate(source, {}).render(messages, None, variables)


def repeated(statement, times=100):
    return f"{{% for _ in range({times}) %}}{statement}{{% endfor %}}"


EXPRESSIONS = [
    "big * 1000",
    "1000 * big",
    "[big] * 1000",
    "(0,) * 100000000",
    "9 ** 99999999",
    "big | replace('x', big)",
    "big.replace('', big)",
    "(big | safe).replace('x', big)",
    "'x' | center(999999999)",
    "'x' | center(width=999999999)",
    "'x'.ljust(999999999)",
    "'x'.zfill(999999999)",
    "('\n' * 9999) | indent(99999, blank=true)",
    "('a\n' * 9999) | indent(big)",
    "range(9999) | join(big)",
    "range(9999) | reverse | join(big)",
    "big.join(range(9999) | map('string'))",
    "range(9999) | map('center', 99999) | list",
    "'%999999999s' % 1",
    "'%*s' % (999999999, 1)",
    "'%((a))999999999s' % {'(a)': 1}",
    "('%(a)s' * 999) % {'a': big}",
    "'%.999999999f' | format(1)",
    "'%999999999d' is odd",
    "'%999999999d' is divisibleby 1",
    "'{:999999999}'.format(1)",
    "'{0:{1}}'.format(1, 999999999)",
    "('{0}' * 999).format(big)",
    "('{0.v}' * 999).format(namespace(v=big))",
    "('{a}' * 999).format_map({'a': big})",
    "[[1]] | tojson(indent=999999999)",
    "range(9999) | list | tojson(separators=(big, ':'))",
    "1 | round(99999999, 'ceil')",
    "([[0]] * 20000) | sum(start=[])",
    "('f' * 999999) | int(base=16)",
    "big.strip('y' * 500000 + 'x')",
    "big.rfind('xy' + 'x' * 200000)",
    "strftime_now('%999999Y' * 99999)",
    "[namespace(v=big)] * 999",
    "([ns] * 3 + [namespace(v=big)]) | join(attribute='v')",
    " ~ ".join(["big"] * 200),
    "[" + "big, " * 200 + "]",
    "dict(" + "".join(f"a{n}=big, " for n in range(200)) + ")",
]
STATEMENTS = [
    repeated("{{ big }}", 999),
    "{% set all %}" + repeated("{{ big }}", 999) + "{% endset %}",
    "{% set all %}" + repeated("{{ big + 'y' }}", 999) + "{% endset %}",
    "{% set one = [big] %}{% set all %}" + repeated("{{ one }}", 999) + "{% endset %}",
    "{% macro m() %}" + repeated("x" * 9999, 9999) + "{% endmacro %}{{ m() | length }}",
    repeated("{% set ns.v = ns.v + ns.v %}"),
    repeated("{% set ns.v = ns.v ~ ns.v %}"),
    repeated("{% set ns.v = [ns.v, ns.v] %}"),
    repeated("{% set ns.v = {1: ns.v, 2: ns.v} %}"),
    repeated("{% set ns.v = ns.v | tojson %}"),
    "{% set ns.v = 3 %}" + repeated("{% set ns.v = ns.v * ns.v %}"),
    repeated("{% set ns.w = namespace(last=ns.w, text=big[1:]) %}", 999),
    "{% macro m(text) %}{{ m(text[1:]) }}{% endmacro %}{{ m(big) }}",
    "{% set marked = big | safe %}{% set all %}" + repeated("{{ marked }}", 999) + "{% endset %}",
    "{% macro m() %}{{ m(*big) }}{{ varargs[0] }}{% endmacro %}{{ m() }}",
    "{% macro m() %}{{ m(varargs, varargs) }}{% endmacro %}{{ m(big) }}",
]


@pytest.mark.parametrize(
    "source", [*(f"{{% set made = {each} %}}" for each in EXPRESSIONS), *STATEMENTS], ids=lambda s: s[:70]
)
def test_nothing_huge_is_built_even_if_it_is_never_printed(source, monkeypatch):
    monkeypatch.setattr(allowance, "BASE_SECONDS", 5)  # so that it is not the clock that stops it
    template = ChatTemplate(OPENING + source, {})
    tracemalloc.start()
    try:
        with pytest.raises(ConversationRefused, match=r"^it (builds|holds|makes|formats|puts)"):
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
        "{{ big | select('in', big ~ 'y') | reject('ne', 'y') | list }}",
        "{% set y = 'x' * 99 + 'yx' %}" + "{{ y in big }}" * 200,
    ],
    ids=range(6),
)
def test_work_with_nothing_to_show_runs_out_of_time(source, monkeypatch):
    monkeypatch.setattr(allowance, "BASE_SECONDS", 0.01)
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
        "{{ 'x'.encode().center(999999999) }}",
        "{{ (1).to_bytes(999999999) }}",
        "{{ dict.fromkeys('abc', 1) }}",
        "{{ lipsum(999999) }}",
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
        "{% autoescape true %}{% endautoescape %}",
        "{{ " + "9" * 5000 + " }}",
        "{{ [1] | batch(999999999, 0) | list }}",
        "x" * 300_000,
    ],
    ids=range(8),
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
