"""Small chat templates, one for each way to write a call. Most have markers that no real model has."""

import json
from functools import cache

from nybble.server.text.templates.conversation import ChatFormat
from nybble.server.text.templates.template import ChatTemplate
from nybble.server.text.tokenizer.control_tokens import ControlTokens
from nybble.server.text.tokenizer.vocabulary import Vocabulary
from nybble.server.text.tools.formats import Tool, ToolUse
from nybble.server.text.tools.parser import MessageParser


def template(call, between="", around=("", ""), macros="", thought="<hm>{{ m.reasoning_content }}</hm>"):
    """In `call`, c is the call and f its function."""
    return (
        f"{macros}{{{{ tools | tojson }}}}{{% for m in messages %}}<|turn|>{{{{ m.role }}}}:"
        f"{{% if m.reasoning_content %}}{thought}{{% endif %}}{{{{ m.content }}}}"
        f"{{% if m.tool_calls %}}{around[0]}{{% for c in m.tool_calls %}}{{% set f = c.function %}}{call}"
        f"{{{{ {between!r} if not loop.last }}}}{{% endfor %}}{around[1]}{{% endif %}}<|over|>{{% endfor %}}"
        "{% if add_generation_prompt %}<|turn|>assistant:{% endif %}"
    )


def each(argument, between=""):
    joint = f"{{{{ {between!r} if not loop.last }}}}"
    return "{% for k, v in f.arguments.items() %}" + argument + joint + "{% endfor %}"


NAME, JSON, BARE = "{{ f.name }}", "{{ f.arguments | tojson }}", "{{ v if v is string else v | tojson }}"
_LITERAL = (
    "{% macro w(v) %}{% if v is string %}<|q|>{{ v }}<|q|>{% elif v is mapping %}{{ '{' }}"
    "{% for k in v %}{{ k }}:{{ w(v[k]) }}{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is iterable %}[{% for x in v %}{{ w(x) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
_XML = (
    "{% macro w(v) %}{% if v is mapping %}{% for k in v %}<{{ k }}>{{ w(v[k]) }}</{{ k }}>{% endfor %}"
    "{% elif v is string %}{{ v }}{% elif v is iterable %}{% for x in v %}<li>{{ w(x) }}</li>{% endfor %}"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}"
)
CHANNELS = (
    "{% for m in messages %}{% if m.role == 'tool' %}"
    "<|start|>{{ last.name }}<|message|>{{ m.content }}<|end|>"
    "{% elif m.role != 'assistant' %}<|start|>{{ m.role }}<|message|>{{ m.content }}<|end|>{% else %}"
    "{{ raise_exception('not both') if m.thinking and m.content and m.tool_calls }}"
    "{% if m.thinking %}<|start|>assistant<|channel|>analysis<|message|>{{ m.thinking }}<|end|>{% endif %}"
    "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}{% set last.name = f.name %}"
    f"<|start|>assistant to=functions.{NAME}<|channel|>commentary json<|message|>{JSON}<|call|>"
    "{% else %}<|start|>assistant<|channel|>final<|message|>{{ m.content }}<|return|>{% endif %}{% endif %}"
    "{% endfor %}{{ '<|start|>assistant' if add_generation_prompt }}"
)
TEMPLATES = {
    "object": template(f'<go>\n{{"do": "{NAME}", "with": {JSON}, "ref": "{{{{ c.id }}}}"}}\n</go>', "\n"),
    "list": template("{{ f | tojson(indent=2, sort_keys=true) }}", ",", ("Acts:\n```\n[", "]```")),
    "name as key": template(f'{{"{NAME}": {JSON}}}', ", ", ("<|acts|>[", "]<|done|>")),
    "head": template(
        f"<|act|>fn.{NAME}#{{{{ loop.index0 }}}}<|in|>{JSON}<|out|>", "", ("<|acts|>", "<|done|>")
    ),
    "text only": template(f"[RUN]{NAME}[ID]{{{{ c.id }}}}[IN]{{{{ '' + f.arguments }}}}"),
    "tags": template(f"<go>\n<fn={NAME}>\n" + each("<in={{ k }}>\n{{ v }}\n</in>\n") + "</fn>\n</go>", "\n"),
    "key and value": template(f"<go>{NAME}" + each(f"<k>{{{{ k }}}}</k><v>{BARE}</v>") + "</go>"),
    "typed tags": template(
        f'\n<fn name="{NAME}">'
        + each(f'<in name="{{{{ k }}}}" text="{{{{ v is string }}}}">{BARE}</in>')
        + "</fn>",
        around=("<acts>", "\n</acts>"),
    ),
    "nested tags": template(f"<|act|><{NAME}>{{{{ w(f.arguments) }}}}</{NAME}><|out|>", macros=_XML),
    "python": template(
        f"{NAME}(" + each("{{ k }}={{ ([v] | string)[1:-1] }}", ", ") + ")", ", ", ("<|py|>[", "]<|done|>")
    ),
    "bare python": template(f"{NAME}(" + each("{{ k }}={{ v | tojson }}", ", ") + ")", ", ", ("[", "]")),
    "literals": template(f"<|act>do:{NAME}{{{{ w(f.arguments) }}}}<act|>", macros=_LITERAL),
    "channels": "{% set last = namespace(name='') %}{{ tools | tojson }}" + CHANNELS,
}
PROPERTIES = {
    "port": {"type": "string"},
    "days": {"type": "integer"},
    "metric": {"type": "boolean"},
    "tags": {"type": "array", "items": {"type": "string"}},
    "at": {"type": "object", "properties": {"depth": {"type": "number"}, "zone": {"type": "string"}}},
}
TOOLS = [Tool("tides", {"type": "object", "properties": PROPERTIES, "required": ["port"]}), Tool("tides_now")]


@cache
def chat(source, *special):
    pieces = [piece.encode() for piece in special]
    vocabulary = Vocabulary(pieces, frozenset(range(len(pieces))), 0, False)
    return ChatFormat(
        ChatTemplate(source, {"bos_token": "<s>", "eos_token": "</s>"}), vocabulary, ControlTokens(special)
    )


def learnt(kind):
    return chat(TEMPLATES[kind], "<|call|>", "<|return|>")


def said(kind, *calls):
    """What the template itself writes for these calls, as a model's answer would have it."""
    listed = [
        {
            "id": f"abcdefgh{n}",
            "function": {"name": name, "arguments": json.dumps(a) if kind == "text only" else a},
        }
        for n, (name, a) in enumerate(calls)
    ]
    text = learnt(kind)._template.render(
        [{"role": "assistant", "content": "", "tool_calls": listed}], add_generation_prompt=False
    )
    return text.partition("assistant")[2].removeprefix(":").removesuffix("<|over|>").removesuffix("<|call|>")


def read(pieces, format, tools=TOOLS, thinking="never", **use):
    """The reasoning, content and calls, joined as a client joins them. `format` is a `ChatFormat`."""
    parser = MessageParser(thinking, ToolUse(format.tool_format, tools, **use), format.message_format)
    reasoning, content, calls = "", "", []
    for index, piece in enumerate([*pieces, ""]):
        parser.feed(piece, last=index == len(pieces))
        more_reasoning, more_content, deltas = parser.take()
        reasoning, content = reasoning + more_reasoning, content + more_content
        for name, arguments in deltas:
            calls.append((name, arguments) if name else (calls[-1][0], calls.pop()[1] + arguments))
    return reasoning, content, calls


def decoded(calls):
    return [(name, json.loads(arguments)) for name, arguments in calls]
