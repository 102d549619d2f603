"""What a request demands of the answer: its format, its calls, and the tokens that it must not have."""

from __future__ import annotations

from collections import Counter

from ....gpu.sampling import MAX_BIASES
from ...generate.model import Model
from ...text.grammar.lark import Constraint, json_constraint, regex_constraint
from ...text.tools.formats import LLAMA3, Tool, ToolFormat, ToolUse
from ...text.tools.parser import END_THINK, Thinking
from .errors import ApiError
from .messages import (
    AllowedToolsChoice,
    FunctionTool,
    JsonObjectFormat,
    JsonSchemaFormat,
    NamedTool,
    RegexFormat,
    ResponseFormat,
)
from .requests import ChatRequest, CompletionRequest, GenerationRequest
from .unsupported import unsupported

BANNED = -1e9  # a bias that no logit outweighs


def token_biases(request: GenerationRequest, model: Model) -> dict[int, float]:
    """`logit_bias`, and the bad tokens and words."""
    biases = request.biases()
    model.check_ids(list(biases), "logit_bias")
    model.check_ids(request.bad_token_ids, "bad_token_ids")
    biases |= dict.fromkeys(request.bad_token_ids, BANNED)
    for word in request.bad_words:
        spellings = [ids for text in (word, f" {word}") if len(ids := model.tokenizer.encode(text)) == 1]
        if not word or not spellings:
            raise ApiError(
                f"The bad word {word!r} is not one token, and only single tokens can be banned.",
                param="bad_words",
            )
        biases |= {token: BANNED for (token,) in spellings}
    if len(biases) > MAX_BIASES:
        raise ApiError(
            f"`logit_bias`, `bad_token_ids` and `bad_words` may name {MAX_BIASES} tokens in all.",
            param="bad_words" if request.bad_words else "bad_token_ids",
        )
    return biases


def check_thinking_budget(request: ChatRequest | CompletionRequest, model: Model, thinking: Thinking) -> None:
    """A thought is never cut short, so a budget is taken only if no thought could pass it."""
    budget = request.thinking_token_budget
    most = request.max_tokens if request.max_completion_tokens is None else request.max_completion_tokens
    if budget < 0 or (most is not None and most <= budget):
        return
    raw = isinstance(request, CompletionRequest)  # whose text is not parsed, but may have a thought
    if END_THINK.encode() in model.tokenizer.vocabulary.pieces if raw else thinking != "never":
        raise unsupported("thinking_token_budget", "Use `max_tokens`, or `enable_thinking: false`.")


def answer_constraint(format: ResponseFormat | None) -> Constraint | None:
    match format:
        case JsonObjectFormat(schema):
            return json_constraint(schema or {"type": "object"})
        case JsonSchemaFormat(given):
            return json_constraint(given.schema)
        case RegexFormat(pattern):
            return regex_constraint(pattern)
    return None


def choose_tools(request: ChatRequest, format: ToolFormat) -> tuple[list[FunctionTool], ToolUse | None]:
    """The tools that the prompt lists, which are those that may be called, and how."""
    choice, tools, several = request.tool_choice, request.tools, request.parallel_tool_calls
    for name, count in Counter(tool.function.name for tool in tools).most_common(1):
        if count > 1:
            raise ApiError(f"There are {count} tools named {name!r}.", param="tools")
    if isinstance(choice, NamedTool):
        tools, mode, several = _only([choice], tools), "required", False
    elif isinstance(choice, AllowedToolsChoice):
        tools, mode = _only(choice.allowed_tools.tools, tools), choice.allowed_tools.mode
    else:
        mode = choice
    required = mode == "required"
    if required and not tools:
        raise ApiError("`tool_choice` requires a call, but there are no tools.", param="tool_choice")
    if mode == "none" or not tools:
        return [], None
    if format is LLAMA3 and not required and answer_constraint(request.response_format):
        raise ApiError(
            "This model writes a call as bare JSON, which cannot be told from a formatted answer. "
            "Leave out `response_format`, or set `tool_choice`.",
            param="response_format",
        )
    return tools, ToolUse(format, [_tool(tool, required) for tool in tools], required, several)


def _only(wanted: list[NamedTool], tools: list[FunctionTool]) -> list[FunctionTool]:
    names = {each.function.name for each in wanted}
    if missing := names - {tool.function.name for tool in tools}:
        raise ApiError(
            f"`tool_choice` names {min(missing)[:128]!r}, which is not in `tools`.", param="tool_choice"
        )
    return [tool for tool in tools if tool.function.name in names]


def _tool(tool: FunctionTool, required: bool) -> Tool:
    function = tool.function
    if (required or function.strict) and (function.parameters or {}).get("type", "object") != "object":
        raise ApiError(f"The parameters of {function.name!r} must have the type 'object'.", param="tools")
    return Tool(function.name, function.parameters, bool(function.strict))
