"""A checkpoint's tokenizer, with the chat template that the user chose."""

from __future__ import annotations

import json
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path

from .... import NybbleError
from ....models.checkpoint.json_file import JsonSettings
from ....models.config import ModelConfig
from ..templates.builtin import INTERNVL
from ..templates.choice import TemplateChoice
from ..templates.template import ChatTemplate, as_parts
from .settings import read_template_files
from .tokenizer import Tokenizer

_DEFAULT_SYSTEM = "{% if messages[0].role != 'system' %}{% set messages = [TURN] + messages %}{% endif +%}"


def with_named_template(folder: Path, config: ModelConfig, choice: TemplateChoice) -> TemplateChoice:
    """InternVL names its format in config.json. Its tokenizer still has that of the language model."""
    chosen = choice.source or "default" in read_template_files(folder)
    if chosen or config.vision is None or config.vision.family != "internvl_chat":
        return choice
    if "template" not in (settings := JsonSettings.read(folder / "config.json")):
        return choice
    try:
        markers = INTERNVL[settings.choice("template", tuple(INTERNVL))]
    except NybbleError as error:
        raise NybbleError(f"{error}; --chat-template takes any other format") from None
    if isinstance(own := settings.values.get("system_message"), str):
        markers = replace(markers, meta_instruction=own)
    stop_words = (*choice.stop_words, *markers.stop_words)
    return replace(choice, source=markers.jinja(), needs_prefix=True, stop_words=stop_words)


def open_tokenizer(folder: Path, config: ModelConfig, choice: TemplateChoice) -> tuple[Tokenizer, list[str]]:
    """The tokenizer, and the stop strings. A stop word that is a special token becomes a stop id instead."""
    tokenizer = Tokenizer(
        folder, vocab_size=config.vocab_size, stop_ids=config.stop_ids, template=choice.source
    )
    if choice.system is not None:
        if tokenizer.template is None:
            raise NybbleError("the model has no chat template to put meta_instruction in: name one as well")
        system = {"role": "system", "content": choice.system}
        turn = json.dumps(as_parts(system) if tokenizer.template.needs_parts else system, ensure_ascii=False)
        source = _DEFAULT_SYSTEM.replace("TURN", turn) + tokenizer.template.source
        tokenizer.template = ChatTemplate(source, tokenizer.template.special_tokens)
    ids, texts = split_stop_words(choice.stop_words, tokenizer)
    tokenizer.stop_ids |= frozenset(ids)
    return tokenizer, texts


def split_stop_words(words: Iterable[str], tokenizer: Tokenizer) -> tuple[list[int], list[str]]:
    """Ids and strings. A special token prints no text for a string to match, so it stops by its id."""
    ids, strings = [], []
    for word in filter(None, words):
        encoded = tokenizer.encode(word.strip())
        if encoded and encoded[0] in tokenizer.vocabulary.special_ids:
            ids.append(encoded[0])
        else:
            strings.append(word)
    return ids, strings
