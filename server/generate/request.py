"""The neutral request. Every API translates into it, and so does `pipeline`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec
from msgspec import Meta

from ...gpu.sampling import MAX_BIASES, MAX_TOP_LOGPROBS
from ..limits import MAX_ALLOWED_TOKENS, MAX_BAD_WORD_CHARACTERS, MAX_SAMPLES, MAX_STOP_CHARACTERS, MAX_STOPS
from ..text.grammar.lark import Constraint

GREEDY_BELOW = 1e-3  # dividing logits by less could overflow, and would only ever choose between ties
RANDOM_SEED = -1  # as in vLLM and llama.cpp

Json = dict[str, Any]

# A translator checks its client's values against these bounds, with `msgspec.convert`.
Count = Annotated[int, Meta(ge=0)]
Probability = Annotated[float, Meta(ge=0, le=1)]
Penalty = Annotated[float, Meta(ge=-2, le=2)]
TopCount = Annotated[int, Meta(ge=0, le=MAX_TOP_LOGPROBS)]
Stop = Annotated[str, Meta(max_length=MAX_STOP_CHARACTERS)]
Stops = Annotated[list[Stop], Meta(max_length=MAX_STOPS)]
BadWord = Annotated[str, Meta(max_length=MAX_BAD_WORD_CHARACTERS)]


class SamplingParams(msgspec.Struct, kw_only=True):
    n: Annotated[int, Meta(ge=1, le=MAX_SAMPLES)] = 1  # choices for each prompt
    do_sample: bool = True
    temperature: Annotated[float, Meta(ge=0, le=100)] = 1.0
    top_k: Annotated[int, Meta(ge=-1)] = 0
    top_p: Probability = 1.0
    min_p: Probability = 0.0
    repetition_penalty: Annotated[float, Meta(ge=0.01, le=100)] = 1.0
    presence_penalty: Penalty = 0.0
    frequency_penalty: Penalty = 0.0
    seed: int = RANDOM_SEED
    min_tokens: Count = 0
    ignore_eos: bool = False
    stop_token_ids: Annotated[list[int], Meta(max_length=MAX_STOPS)] = []
    bad_token_ids: Annotated[list[int], Meta(max_length=MAX_BIASES)] = []
    bad_words: Annotated[list[BadWord], Meta(max_length=MAX_BIASES)] = []
    allowed_token_ids: Annotated[list[int], Meta(min_length=1, max_length=MAX_ALLOWED_TOKENS)] | None = None
    skip_special_tokens: bool = True
    include_stop_str_in_output: bool = False
    thinking_token_budget: Annotated[int, Meta(ge=-1)] = -1  # none

    @property
    def greedy(self) -> bool:
        return not self.do_sample or self.temperature < GREEDY_BELOW


@dataclass(frozen=True, slots=True)
class ImageInput:
    source: object  # a URL, or from `pipeline` also a path, a file's bytes or a PIL image
    max_tiles: int | None = None


@dataclass(slots=True)
class Conversation:
    """Messages and tools are as chat templates read them, but a content may be a list of texts and images."""

    messages: list[Json]
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] = "auto"
    allowed_tools: set[str] | None = None  # by name; None allows all
    parallel_tool_calls: bool = True
    template_kwargs: Json = field(default_factory=dict)
    enable_thinking: bool | None = None  # by default, as the effort says, or else the template
    reasoning_effort: str | float | None = None  # "none" stops a model reasoning, even if it has no switch
    add_generation_prompt: bool = True
    continue_final_message: bool = False  # the answer is the rest of it, so no turn is opened

    @property
    def variables(self) -> Json:
        """For the template. One that it does not read is one that the model was not trained with."""
        effort, thinks = self.reasoning_effort, self.enable_thinking
        if thinks is None and effort is not None:
            thinks = effort != "none"
        named = {"reasoning_effort": effort, "enable_thinking": thinks, "thinking": thinks}  # DeepSeek's
        opens_turn = self.add_generation_prompt and not self.continue_final_message
        opens = {} if opens_turn else {"add_generation_prompt": False}
        return (
            {name: value for name, value in named.items() if value is not None} | self.template_kwargs | opens
        )

    def require_call(self, name: str) -> None:
        """Exactly one, of this tool."""
        self.tool_choice, self.allowed_tools, self.parallel_tool_calls = "required", {name}, False

    def images(self) -> list[ImageInput]:
        lists = (message["content"] for message in self.messages if isinstance(message["content"], list))
        return [part for parts in lists for part in parts if isinstance(part, ImageInput)]


@dataclass(slots=True, kw_only=True)
class GenerationRequest:
    # The input: texts or token ids to continue, or a conversation to answer
    inputs: Sequence[str | list[int]] | Conversation
    add_special_tokens: bool = True  # BOS before a text; ids are taken exactly as they are
    truncate_to: int | None = None  # tokens of each prompt; -1 is as many as leave room for the answer
    truncation_side: Literal["left", "right"] = "left"  # the end that is cut off

    model: str = ""  # an adapter's name, or any of the base model's
    embed: bool = False  # each text gets an embedding in place of an answer

    # How the answer is drawn, and where it ends
    sampling: SamplingParams = field(default_factory=SamplingParams)
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    constraint: Constraint | None = None  # a JSON schema, a regular expression or a grammar
    stops: Sequence[str] = ()
    max_tokens: int | None = None  # None is to the end of the session
    clamp_max_tokens: bool = False  # a limit that does not fit the session is cut to fit, and not refused

    # What the stream reports
    logprobs: int | None = None  # how many alternatives to each token
    score_prompt: bool = False  # the log-probabilities of the prompt's own tokens come first
    prompt_logprobs: int = 0  # alternatives to those. Every token has the larger of the two numbers.
    echo: bool = False  # the prompt's text comes first
    reasoning: Literal["separate", "hidden", "inline"] = "separate"  # "inline" leaves it in the text
    streams_calls: bool = (
        False  # arguments come as they are made, so a call that breaks off is left unfinished
    )
    omit_stop_token: bool = False  # from the tokens; it is never in the text

    priority: int = 0  # among one caller's requests, the lowest goes first
    cache_salt: bytes = b""  # the prefix cache is shared only by requests of one caller and one salt
    field_names: Mapping[str, str] = field(default_factory=dict)  # the client's, where they differ

    @property
    def conversation(self) -> Conversation | None:
        return self.inputs if isinstance(self.inputs, Conversation) else None

    def param(self, name: str) -> str:
        """What an error calls this field."""
        return self.field_names.get(name, name)
