"""How to answer, under LMDeploy's names and with its defaults."""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, asdict, dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import Any, Self

from ... import NybbleError
from ..generate.defaults import int_if_whole
from ..text.templates.choice import TemplateChoice, from_keys, read_keys, read_template_file

SAMPLING = ("temperature", "top_p", "top_k", "min_p")
SWITCHES = ("do_sample", "ignore_eos", "skip_special_tokens", "include_stop_str_in_output")
UNSUPPORTED = ("logits_processors", "output_logits", "output_last_hidden_state")


@dataclass(slots=True)
class GenerationConfig:
    n: int = 1
    max_new_tokens: int = 512
    _: KW_ONLY
    do_sample: bool = False  # greedy unless this is set, whatever the next four say
    temperature: float = 0.8
    top_p: float = 1.0
    top_k: int = 50
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    random_seed: int | None = None
    ignore_eos: bool = False
    min_new_tokens: int | None = None
    stop_words: Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    bad_words: Sequence[str] | None = None
    bad_token_ids: Sequence[int] | None = None
    skip_special_tokens: bool = True
    spaces_between_special_tokens: bool = True  # means nothing here
    logprobs: int | None = None
    response_format: Mapping[str, Any] | None = None
    include_stop_str_in_output: bool = False
    logits_processors: object = None
    output_logits: str | None = None
    output_last_hidden_state: str | None = None

    def check(self) -> None:
        """What the checks of the neutral request do not cover."""
        if name := next((name for name in UNSUPPORTED if getattr(self, name)), None):
            raise NybbleError(f"GenerationConfig.{name} is not supported")
        if self.n not in (1, None):
            raise NybbleError("`n` must be 1 here. Send the prompt once for each answer.")
        if not isinstance(self.max_new_tokens, int) or self.max_new_tokens < 1:
            raise NybbleError(f"max_new_tokens is {self.max_new_tokens!r}, expected a whole number above 0")
        if name := next((name for name in SWITCHES if getattr(self, name) not in (True, False, None)), None):
            raise NybbleError(f"{name} is {getattr(self, name)!r}, expected True or False")
        usual = GenerationConfig()
        ignored = [name for name in SAMPLING if getattr(self, name) != getattr(usual, name)]
        if ignored and not self.do_sample and self.top_k != 1 and self.temperature:
            warnings.warn(f"decoding is greedy: {', '.join(ignored)} need do_sample=True", stacklevel=2)

    def sampling_fields(self) -> dict[str, Any]:
        """Those that are set, under the names of `SamplingParams`, but for the lists of words and ids."""
        fields = {name: getattr(self, name) for name in SAMPLING} if self.do_sample else {"temperature": 0}
        fields |= {name: bool(value) for name in SWITCHES if (value := getattr(self, name)) is not None}
        fields |= {"repetition_penalty": self.repetition_penalty, "min_tokens": self.min_new_tokens}
        fields |= {"seed": self.random_seed}
        return {name: int_if_whole(value) for name, value in fields.items() if value is not None}


@dataclass(slots=True)
class VisionConfig:
    """Neither means anything here: the encoder takes a tile at a time, and threads may share a pipeline."""

    max_batch_size: int = 1
    thread_safe: bool = False


@dataclass(slots=True)
class ChatTemplateConfig:
    """`model_name` is a built-in template, and the other fields change it or describe a new one."""

    model_name: str | None = None
    _: KW_ONLY
    model_path: str | None = None  # means nothing here
    system: str | None = None
    meta_instruction: str | None = None
    eosys: str | None = None
    user: str | None = None
    eoh: str | None = None
    assistant: str | None = None
    eoa: str | None = None
    separator: str | None = None
    tool: str | None = None
    eotool: str | None = None
    capability: str | None = None
    stop_words: Sequence[str] | None = None

    @classmethod
    def from_json(cls, file_or_string: str | PathLike[str]) -> Self:
        given = fspath(file_or_string)
        if given.lstrip().startswith("{"):
            return cls(**read_keys(given, "the chat template"))
        return cls(**read_keys(read_template_file(given), given))

    def to_json(self, file_path: str | PathLike[str] | None = None) -> str:
        text = json.dumps(asdict(self), ensure_ascii=False, indent=2)
        if file_path:
            Path(file_path).write_text(text + "\n", encoding="utf-8")
        return text

    def choice(self) -> TemplateChoice:
        return from_keys(asdict(self), "ChatTemplateConfig")
