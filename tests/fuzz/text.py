"""Targets that read tokenizers, templates and what a model writes."""

import base64
import io
import json
import random
import zlib
from contextlib import suppress

import sentencepiece
from jinja2.ext import loopcontrols
from jinja2.sandbox import ImmutableSandboxedEnvironment

from nybble.server.text.templates.builtin import TEMPLATES
from nybble.server.text.templates.lmdeploy import BUILT_IN
from nybble.server.text.templates.template import ChatTemplate, ConversationRefused
from nybble.server.text.tokenizer.files import convert
from nybble.server.text.tokenizer.settings import read_settings
from nybble.server.text.tokenizer.tokenizer import Tokenizer
from nybble.server.text.tools import conventions
from nybble.server.text.tools.formats import Tool, ToolFormat, ToolUse
from nybble.server.text.tools.parser import MessageParser
from nybble.tools.dev.synthetic.decoder import CHAT_TEMPLATE, write_checkpoint

SAMPLE, ROWS = "the rain in Spain, 北京 😀\n  a1<eoa>", 400
ADDED = {
    "300": {"content": "<eoa>", "special": True, "lstrip": False},
    "1": {"content": "<s>", "special": True},
}


def sentencepiece_model(folder):
    yield [_trained()], _reader(folder, "tokenizer.model")


def tiktoken_model(folder):
    (folder / "config.json").write_text('{"model_type": "llama"}')
    tokens = [*(bytes([byte]) for byte in range(256)), b"in", b"ain", b" r", b" rain"]
    lines = (b"%s %d\n" % (base64.b64encode(token), rank) for rank, token in enumerate(tokens))
    yield [b"".join(lines)], _reader(folder, "tokenizer.model")


def tokenizer_settings(folder):
    (folder / "tokenizer.model").write_bytes(_trained())
    named = [{"name": name, "template": CHAT_TEMPLATE} for name in ("default", "tool_use")]
    seeds = [
        {
            "added_tokens_decoder": ADDED,
            "bos_token": "<s>",
            "eos_token": {"content": "<eoa>"},
            "legacy": False,
        },
        {"add_bos_token": True, "bos_token": "<eoa>", "chat_template": named, "added_tokens_decoder": ADDED},
    ]
    yield [json.dumps(seed).encode() for seed in seeds], _reader(folder, "tokenizer_config.json")


def tokenizer_json(folder):
    """The parser is a library's. The checks around it are ours."""
    (folder / "tokenizer.model").write_bytes(_trained())
    tiny = write_checkpoint(folder / "tiny", vocab_size=270, num_hidden_layers=1) / "tokenizer.json"
    seeds = [json.loads(tiny.read_bytes()), convert(folder / "tokenizer.model", read_settings(folder))]
    yield [json.dumps(seed).encode() for seed in seeds], _reader(folder, "tokenizer.json")


def template(_):
    """What renders within the limits, renders as it does in Jinja's own sandbox."""
    messages = [{"role": role, "content": f" {role} <é>\nsays"} for role in ("system", "user", "assistant")]
    plain = ImmutableSandboxedEnvironment(trim_blocks=True, lstrip_blocks=True, extensions=[loopcontrols])
    plain.optimized = False
    seeds = [  # with no widths to mutate, since the sandbox does not bound padding
        CHAT_TEMPLATE,
        TEMPLATES["mistral"].source,
        BUILT_IN["vicuna"].jinja(),
        "{% set a = 'ab' * 3 %}{% set b = [a, 2 ** 4] * 2 %}{{ a | trim | upper }}"
        "{{ b | join(', ') ~ a.strip('a').split('b')[1:] }}{{ '%s' % a ~ '{}'.format(a) }}",
        "{% macro m(n) %}{{ m(n - 1) if n else varargs }}{% endmacro %}{% for i in range(3) if i is odd %}"
        "{{ m(2) }}{{ messages | map(attribute='role') | select('ne', 'user') | unique | list }}"
        "{% break %}{% endfor %}{% set c %}{{ 2.5 | int }}{% endset %}"
        "{{ {c: (1, 2)} | dictsort }}",
    ]

    def check(data):
        source = data.decode(errors="ignore")
        try:
            ours = ChatTemplate(source, {}).render(messages)
        except ConversationRefused:
            return False
        own = ("tojson", "random", "lipsum", "endgeneration", "raise_exception", "strftime_now", "namespace")
        if not any(word in source for word in own) and " at 0x" not in ours.lower():
            given = {"tools": None, "documents": None, "add_generation_prompt": True}
            assert ours == plain.from_string(source).render(messages=messages, **given)
        return True

    yield [seed.encode() for seed in seeds], check


def message(_):
    """The cuts change nothing, a call is one that was offered, and with no call no text is lost."""
    formats = [
        conventions.with_variants(each) for each in vars(conventions).values() if isinstance(each, ToolFormat)
    ]
    tools = [Tool("get", {"properties": {"s": {"type": "string"}, "n": {"type": "array"}}}), Tool("get_all")]
    calls = [("get", {"s": 'Köln }"\\', "n": [[1e-2, 10]]}), ("get_all", {})]
    tagged = "<function=get>\n<parameter=s>\n3\n</parameter>\n<parameter=n>\n[[1]]\n</parameter>\n</function>"
    seeds = [
        *(each.write(calls) for each in formats),
        f"<think>\nhm\n</think>\n\nSo.<tool_call>\n{tagged}\n</tool_call> end",
        '<tool_call>{"name": "get", "arguments": "{\\"s\\": \\"\\\\u00e9\\"}"}</tool_call>',
    ]

    def parse(pieces, format):
        parser = MessageParser("maybe", ToolUse(format, tools))
        for piece in pieces:
            parser.feed(piece)
        parser.feed("", last=True)
        return parser.take()

    def check(data):
        text, rng = data.decode(errors="replace"), random.Random(zlib.crc32(data))
        cuts = sorted(rng.choices(range(len(text) + 1), k=20))
        for format in formats:
            _, content, calls = whole = parse([text], format)
            assert parse([text[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)], format) == whole
            assert calls or "<think>" in text or content == text
            with suppress(RecursionError):
                for name, arguments in calls:
                    assert name in ("get", "get_all") and isinstance(
                        json.loads(arguments, parse_int=str), dict
                    )

    yield [seed.encode() for seed in seeds], check


def _reader(folder, name):
    def check(data):
        """A tokenizer that loads takes any text, and adds only ids that the model has."""
        (folder / name).write_bytes(data)
        tokenizer = Tokenizer(folder, vocab_size=ROWS, stop_ids=())
        opening = tokenizer.missing_prefix(tokenizer.encode(SAMPLE))
        assert all(0 <= token < ROWS for token in (*opening, *tokenizer.stop_ids))

    return check


def _trained():
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter([SAMPLE] * 3),
        model_writer=(model := io.BytesIO()),
        **{"model_type": "bpe", "normalization_rule_name": "identity", "remove_extra_whitespaces": False},
        **{"vocab_size": 290, "byte_fallback": True, "user_defined_symbols": ["a1"], "minloglevel": 2},
        num_threads=1,
    )
    return model.getvalue()
