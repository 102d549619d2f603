"""A trainer saves its chat template beside a LoRA adapter, and that may not be the base model's."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from ..tokenizer.settings import read_settings
from .choice import TemplateChoice

log = logging.getLogger(__name__)


def with_adapters_template(
    choice: TemplateChoice, base: Path, own: Path | None, others: Mapping[str, Path]
) -> TemplateChoice:
    """A server has one template: the user's, or else that of MODEL's `own` adapter, or else the base's."""
    if choice.source or not (own or others):
        return choice
    served = read_settings(base).chat_template
    if own and (settings := read_settings(own)).chat_template not in (None, served):
        served, end = settings.chat_template, settings.special_tokens.get("eos_token", "")
        choice = replace(choice, source=served, stop_words=(*choice.stop_words, end))
    if odd := [name for name, it in others.items() if read_settings(it).chat_template not in (None, served)]:
        advice = "If it was trained with that one, give it as --chat-template"
        log.warning(
            "WARNING: the adapter %r comes with another chat template than is served. %s", odd[0], advice
        )
    return choice
