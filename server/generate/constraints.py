"""What a request demands of the answer: the tools that it may call, and the tokens that it must not have."""

from __future__ import annotations

from array import array
from collections import Counter

from ...gpu.sampling import MAX_BIASES
from ..engine.ipc.messages import ThinkingBudget, TokenRules
from ..text.tokenizer.tokenizer import Tokenizer
from ..text.tools.formats import Tool, ToolFormat, ToolUse
from .errors import RequestError
from .inputs import InputProcessor
from .request import Conversation, GenerationRequest, Json

BANNED = -1e9  # a bias that no logit outweighs


def token_limits(
    request: GenerationRequest, processor: InputProcessor
) -> tuple[dict[int, float], TokenRules]:
    """A single token is banned by a bias, which the device applies alone. The rest needs masks."""
    sampling, allowed = request.sampling, request.sampling.allowed_token_ids or []
    processor.check_ids(list(request.logit_bias), "logit_bias")
    processor.check_ids(sampling.bad_token_ids, "bad_token_ids")
    processor.check_ids(allowed, "allowed_token_ids")
    if not all(sampling.bad_words):
        raise RequestError("A bad word cannot be empty.", param="bad_words")
    texts = (text for word in sampling.bad_words for text in _spellings(word))
    spellings = dict.fromkeys(tuple(processor.tokenizer.encode(text)) for text in texts)
    banned = {*sampling.bad_token_ids, *(ids[0] for ids in spellings if len(ids) == 1)}
    biases = {**request.logit_bias, **dict.fromkeys(banned, BANNED)}
    if len(biases) > MAX_BIASES:
        reason = f"`logit_bias`, `bad_token_ids` and `bad_words` may name {MAX_BIASES} tokens in all."
        raise RequestError(reason, param="bad_words" if sampling.bad_words else "bad_token_ids")
    if allowed and banned.issuperset(allowed):
        raise RequestError("Every one of `allowed_token_ids` is banned.", param="allowed_token_ids")
    words = tuple(ids for ids in spellings if len(ids) > 1 and banned.isdisjoint(ids))
    return biases, TokenRules(array("i", allowed).tobytes(), words)


def _spellings(word: str) -> tuple[str, ...]:
    """At the start of a text, and after a space."""
    bare = word.lstrip(" ") or word
    return bare, f" {bare}"


def thinking_budget(tokens: int, opening: str, end: str, tokenizer: Tokenizer) -> ThinkingBudget:
    """`opening` is empty if the prompt has it. Neither marker counts against the budget."""
    end_ids = tuple(tokenizer.encode(end))
    return ThinkingBudget(tokens + len(tokenizer.encode(opening)), opening.encode(), end.encode(), end_ids)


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
    if format.keys and not format.opening and not required and request.constraint:
        raise RequestError(
            "This model writes a call as bare JSON, which cannot be told from a formatted answer. "
            f"Leave out `{request.param('constraint')}`, or set `tool_choice`.",
            param=request.param("constraint"),
        )
    callable_tools = [_tool(tool["function"], required) for tool in tools]
    enforced = bool(required or request.constraint or any(tool.strict for tool in callable_tools))
    several = conversation.parallel_tool_calls
    return tools, ToolUse(format, callable_tools, required, several, enforced, request.streams_calls)


def _tool(function: Json, required: bool) -> Tool:
    tool = Tool(function["name"], function.get("parameters"), bool(function.get("strict")))
    if (required or tool.strict) and (tool.parameters or {}).get("type", "object") != "object":
        raise RequestError(f"The parameters of {tool.name!r} must have the type 'object'.", param="tools")
    return tool
