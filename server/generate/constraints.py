"""What a request demands of the answer: the tools that it may call, and the tokens that it must not have."""

from __future__ import annotations

from collections import Counter

from ...gpu.sampling import MAX_BIASES
from ..text.tools.formats import LLAMA3, Tool, ToolFormat, ToolUse
from .errors import RequestError
from .inputs import InputProcessor
from .request import Conversation, GenerationRequest, Json

BANNED = -1e9  # a bias that no logit outweighs


def token_biases(request: GenerationRequest, processor: InputProcessor) -> dict[int, float]:
    """`logit_bias`, with the bad tokens and words."""
    sampling = request.sampling
    processor.check_ids(list(request.logit_bias), "logit_bias")
    processor.check_ids(sampling.bad_token_ids, "bad_token_ids")
    biases = {**request.logit_bias, **dict.fromkeys(sampling.bad_token_ids, BANNED)}
    for word in sampling.bad_words:
        spellings = [ids for text in (word, f" {word}") if len(ids := processor.tokenizer.encode(text)) == 1]
        if not word or not spellings:
            reason = f"The bad word {word!r} is not one token, and only single tokens can be banned."
            raise RequestError(reason, param="bad_words")
        biases |= {token: BANNED for (token,) in spellings}
    if len(biases) > MAX_BIASES:
        reason = f"`logit_bias`, `bad_token_ids` and `bad_words` may name {MAX_BIASES} tokens in all."
        raise RequestError(reason, param="bad_words" if sampling.bad_words else "bad_token_ids")
    return biases


def choose_tools(
    request: GenerationRequest, conversation: Conversation, format: ToolFormat
) -> tuple[list[Json], ToolUse | None]:
    """The tools that the prompt lists, which are those that may be called, and how."""
    tools, required = conversation.tools, conversation.tool_choice == "required"
    names = Counter(tool["function"]["name"] for tool in tools)
    for name, count in names.most_common(1):
        if count > 1:
            raise RequestError(f"There are {count} tools named {name!r}.", param="tools")
    if (allowed := conversation.allowed_tools) is not None:
        if missing := allowed - names.keys():
            reason = f"`tool_choice` names {min(missing)[:128]!r}, which is not in `tools`."
            raise RequestError(reason, param="tool_choice")
        tools = [tool for tool in tools if tool["function"]["name"] in allowed]
    if required and not tools:
        raise RequestError("`tool_choice` requires a call, but there are no tools.", param="tool_choice")
    if conversation.tool_choice == "none" or not tools:
        return [], None
    if format is LLAMA3 and not required and request.constraint:
        raise RequestError(
            "This model writes a call as bare JSON, which cannot be told from a formatted answer. "
            f"Leave out `{request.param('constraint')}`, or set `tool_choice`.",
            param=request.param("constraint"),
        )
    callable_tools = [_tool(tool["function"], required) for tool in tools]
    return tools, ToolUse(format, callable_tools, required, conversation.parallel_tool_calls)


def _tool(function: Json, required: bool) -> Tool:
    tool = Tool(function["name"], function.get("parameters"), bool(function.get("strict")))
    if (required or tool.strict) and (tool.parameters or {}).get("type", "object") != "object":
        raise RequestError(f"The parameters of {tool.name!r} must have the type 'object'.", param="tools")
    return tool
