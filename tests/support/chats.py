"""Ordinary conversations, and a tokenizer that suits any chat template."""

import json
import re

import msgspec

from nybble.server.api.openai.messages import FunctionTool, Message
from nybble.server.generate.errors import RequestError
from nybble.server.generate.inputs import InputProcessor
from nybble.tools.dev.synthetic.decoder import CONFIG, tokenizer

BAR = "\uff5c"  # DeepSeek's
_MARKER = re.compile(rf"<[|{BAR}][^<>\s'\"{{}}]+>|<[a-z_]+\|>|</?[a-z_]+>|\[/?[A-Z_]+\]|<<SYS>>")
_ALWAYS = ["<s>", "</s>", "<think>", "</think>", "<|system|>", "<|user|>", "<|assistant|>", "<|tool|>"]
_PLAIN_TAGS = ["<tools>", "</tools>", "<name>", "</name>", "<function>", "</function>", "</parameter>"]


def markers_of(template):
    """All that looks like a token in it, but for some tags that no vocabulary has."""
    return [tag for tag in dict.fromkeys(_ALWAYS + _MARKER.findall(template)) if tag not in _PLAIN_TAGS]


def write_chat_model(folder, template, markers=None, special=lambda marker: True, words=(), **config):
    """It has no weights. The markers take the last ids, and `words` are added tokens that are plain text."""
    markers = [*words, *(markers or markers_of(template))]
    file = tokenizer(400 + len(markers), markers)
    for token in file["added_tokens"]:
        token["special"] = token["content"] not in words and special(token["content"])
    files = {
        "config.json": {**CONFIG, "vocab_size": 400 + len(markers)},
        "tokenizer.json": file,
        "tokenizer_config.json": {"chat_template": template, "bos_token": "<s>", "eos_token": "</s>"}
        | config,
    }
    folder.mkdir(exist_ok=True)
    for name, value in files.items():
        (folder / name).write_text(json.dumps(value))
    return folder


def chat_ids(processor: InputProcessor, messages, tools=(), **variables):
    """None if the template refuses."""
    tools = msgspec.to_builtins(msgspec.convert(tools, list[FunctionTool]))
    try:
        messages = [message.for_template() for message in msgspec.convert(messages, list[Message])]
        return processor.chat_prompt(messages, tools, variables).ids
    except RequestError:
        return None


def turn(role, content="", **more):
    return {"role": role, "content": content, **more}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def call(arguments='{"port": "Cork", "days": [1, 2]}', name="tides", id="a1b2c3d4e"):
    return {"id": id, "type": "function", "function": {"name": name, "arguments": arguments}}


def result(content="06:10", id="a1b2c3d4e"):
    return turn("tool", content, tool_call_id=id)


def tool(description="Tides, if depth > 2 [m]", **port):
    properties = {
        "port": {"type": "string", "description": "A <harbour>", "enum": ["Cork", "s"], **port},
        "days": {"type": "array", "items": {"type": "integer"}, "description": "Which"},
        "user": {"type": "string", "description": "think"},
    }
    parameters = {"type": "object", "properties": properties, "required": ["port", "user"]}
    return {
        "type": "function",
        "function": {"name": "tides", "description": description, "parameters": parameters},
    }


ASK, AGAIN = turn("user", "When is high tide?"), turn("user", " And in Tromsø, 北京?\n")
CODE = "if a[0] < b[i] and x >> 2: print('<div>[ok]</div> <| |>') # <|im_ [INS"
CALL_AS_TEXT = '<tool_call>\n{"name": "tides", "arguments": {"port": "Cork"}}\n</tool_call>'
ORDINARY = {  # name: (messages, tools, variables)
    "one turn": ([ASK], [], {}),
    "system": ([turn("system", "Be brief."), ASK], [], {}),
    "developer": ([turn("developer", "Be brief."), ASK], [], {}),
    "history": ([turn("system", "S /no_think"), ASK, turn("assistant", "At six."), AGAIN], [], {}),
    "code": ([turn("system", CODE), turn("user", CODE), turn("assistant", CODE), turn("user", CODE)], [], {}),
    "names of tokens": ([turn("user", "think"), turn("assistant", "s"), turn("user", "user")], [], {}),
    "one part": ([turn("system", parts("S")), turn("user", parts("Q"))], [], {}),
    "thought": ([ASK, turn("assistant", "<think>\nHm [1].\n</think>\n\nAt six."), AGAIN], [], {}),
    "reasoning": ([ASK, turn("assistant", "At six.", reasoning_content="a < b"), AGAIN], [], {}),
    "no thinking": ([turn("user", CODE)], [], {"enable_thinking": False, "reasoning_effort": "low"}),
    "tools": ([turn("system", "S"), ASK], [tool()], {}),
    "call as text": ([ASK, turn("assistant", CALL_AS_TEXT), AGAIN], [], {}),
    "call": ([ASK, turn("assistant", tool_calls=[call()]), result('["<06:10>"]')], [tool()], {}),
    "call, no tools": ([ASK, turn("assistant", tool_calls=[call()]), result()], [], {}),
    "calls": (
        [
            ASK,
            turn(
                "assistant", "<think>\nHm.\n</think>\n\nSo", tool_calls=[call(), call("{}", id="f5g6h7i8j")]
            ),
            result(),
            result(id="f5g6h7i8j"),
            turn("assistant", "At six."),
            AGAIN,
        ],
        [tool()],
        {},
    ),
}
