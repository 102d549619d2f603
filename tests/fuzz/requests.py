"""A real server on loopback, with a tiny model. It inherits the cap on memory."""

import asyncio
import json

import aiohttp

from nybble.tools.dev.synthetic.decoder import write_checkpoint
from support.served import served

PATIENCE_SECONDS = 60
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer", "minimum": 1}}, "required": ["a"]}
TOOLS = [{"type": "function", "function": {"name": "f", "parameters": SCHEMA, "strict": True}}]
CALL = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": 1}'}}
USER = [{"role": "user", "content": [{"type": "text", "text": "hi"}]}]
CALLED = [
    *USER,
    {"role": "assistant", "tool_calls": [CALL]},
    {"role": "tool", "content": "", "tool_call_id": "1"},
]
SAMPLING = {"temperature": 0.5, "top_k": 3, "top_p": 0.9, "min_p": 0.1, "seed": 1, "n": 1, "min_tokens": 1}
PENALTIES = {"repetition_penalty": 1.1, "presence_penalty": 1, "logit_bias": {"5": 1}, "stop_token_ids": [3]}
STREAM = {"stream": True, "stream_options": {"include_usage": True}, "stop": ["a"]}
CHAT, COMPLETE = "/v1/chat/completions", "/v1/completions"
FUNCTION = {"type": "function", **TOOLS[0]["function"]}
ITEMS = [
    {"role": "developer", "content": [{"type": "input_text", "text": "hi"}]},
    {"type": "reasoning", "summary": [], "encrypted_content": "nybble.YQ=="},
    {"type": "function_call", "call_id": "1", "namespace": "n", "name": "f", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "1", "output": "a"},
]
RESPONSE = {
    "instructions": "a",
    "reasoning": {"effort": "low", "context": "current_turn"},
    "include": ["message.output_text.logprobs"],
    "text": {"format": {"type": "json_schema", "schema": SCHEMA}},
    "metadata": {"a": "b"},
}
THOUGHT = {"type": "thinking", "thinking": "", "signature": "nybble.YQ=="}
DOCUMENT = {"type": "document", "source": {"type": "text", "data": "a"}, "title": "b"}
BLOCKS = [
    *USER,
    {"role": "assistant", "content": [THOUGHT, {"type": "tool_use", "id": "1", "name": "f", "input": {}}]},
    {
        "role": "user",
        "content": [{"type": "tool_result", "tool_use_id": "1", "content": [DOCUMENT], "is_error": True}],
    },
]
MESSAGE = {
    "system": [{"type": "text", "text": "a", "cache_control": {"type": "ephemeral"}}],
    "thinking": {"type": "enabled", "budget_tokens": 1, "display": "omitted"},
    "tools": [{"name": "f", "input_schema": SCHEMA, "input_examples": [{"a": 1}]}],
    "tool_choice": {"type": "tool", "name": "f"},
}
BODIES = [
    (CHAT, {"messages": USER, "logprobs": True, "top_logprobs": 2, **SAMPLING, **STREAM}),
    (
        CHAT,
        {"messages": CALLED, "tools": TOOLS, "tool_choice": {"type": "function", "function": {"name": "f"}}},
    ),
    (CHAT, {"messages": USER, "response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}),
    (COMPLETE, {"prompt": "a", "response_format": {"type": "regex_schema", "regex_schema": r"\d[a-z]{2}"}}),
    (COMPLETE, {"prompt": [[1, 2], "b"], "echo": True, "logprobs": 1, **SAMPLING, **PENALTIES}),
    ("/tokenize", {"messages": CALLED, "chat_template_kwargs": {"x": 1}, "return_token_strs": True}),
    ("/detokenize", {"tokens": [1, 200, 319]}),
    ("/v1/encode", {"input": ["a"], "do_preprocess": True, "add_bos": True}),
    ("/generate", {"input_ids": [1, 2], "return_logprob": True, "session_id": -1, **STREAM}),
    ("/get_ppl", {"input": [1, 2, 3]}),
    ("/v1/responses", {"input": ITEMS, "tools": [{"type": "namespace", "name": "n", "tools": [FUNCTION]}]}),
    ("/v1/responses", {"input": "a", "previous_response_id": None, **RESPONSE, **STREAM}),
    ("/v1/responses/input_tokens", {"input": ITEMS, "tools": [FUNCTION], "tool_choice": FUNCTION}),
    ("/v1/messages", {"messages": BLOCKS, **MESSAGE}),
    ("/v1/messages", {"messages": [*USER, {"role": "assistant", "content": "a"}], **SAMPLING, **STREAM}),
    ("/v1/messages/count_tokens", {"messages": BLOCKS, **MESSAGE}),
]
KINDS = {CHAT: "chat.completions", COMPLETE: "completions"}


def request(folder):
    """Each input goes to the route that it names, or else down a WebSocket. Nothing gives a 5xx."""
    write_checkpoint(folder, num_hidden_layers=1)
    bodies = [(route, body | {"max_tokens": 2}) for route, body in BODIES]
    seeds = [
        *({route: body} for route, body in bodies),
        *({"id": 1, "type": KINDS[route], "body": body} for route, body in bodies[:5:4]),
        {"id": "a", "type": "cancel"},
    ]
    with served(folder, "--device", "cpu", "--max-batch-size", "8") as server, asyncio.Runner() as runner:
        session = runner.run(_session(server.url))

        def check(data):
            return runner.run(asyncio.wait_for(_send(session, data), PATIENCE_SECONDS))

        try:
            yield [json.dumps(seed).encode() for seed in seeds], check
        finally:
            runner.run(session.close())
        assert server.health() == 200 and "Traceback" not in server.log, server.log[-6000:]


async def _session(url):
    return aiohttp.ClientSession(url)


async def _send(session, data):
    for route in dict(BODIES):
        if data.startswith(opening := b'{"%s": ' % route.encode()):
            async with session.post(route, data=data[len(opening) : -1]) as response:
                text = await response.text()
            assert response.status < 500 and '"server_error"' not in text and '"api_error"' not in text, text
            assert response.status == 200 or json.loads(text)["error"]["message"]
            return response.status == 200
    async with session.ws_connect("/v1/ws") as socket:
        await socket.send_bytes(data)
        if b"cancel" in data:  # which may get no answer, so the socket must live to answer another
            await socket.send_str("")
        while (answer := await socket.receive_json())["type"] == "chunk":
            pass
        assert answer["type"] == "done" or answer["body"]["error"]["type"] != "server_error", answer
    return answer["type"] == "done"
