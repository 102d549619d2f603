"""What drafts for `--speculate draft` and `mtp`: where it is, and whether it suits the model.

Either is described as any model is, by options and a config. So it is read, sharded, planned, checked and
tuned by the same code, on a device of its own capacity that shares the model's stream and memory.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

from msgspec.structs import replace

from .... import NybbleError
from ....gpu.spans import MAX_DRAFTS
from ....models.checkpoint.json_file import JsonSettings
from ....models.checkpoint.source import resolve_model
from ....models.config import ModelConfig, draft_layer_of, for_images, read_config
from ....models.sharding import split_model
from ..ipc.messages import EngineOptions

# Heads that are trained on one model's hidden states. Many call themselves a Llama.
OTHER_DRAFTERS = re.compile("eagle|medusa|speculator|dflash", re.IGNORECASE)


class DraftSource(NamedTuple):
    options: EngineOptions  # as if it were the model that is served
    config: ModelConfig


def draft_source(options: EngineOptions, config: ModelConfig) -> DraftSource | None:
    """For the model with this config. None if nothing drafts, or only prompt lookup."""
    _check_flags(options)
    if not (options.draft_model or options.speculate == "mtp"):
        return None
    if config.pooling:
        raise NybbleError("an embedding model generates nothing: leave --speculate and --draft-model out")
    own = replace(options, speculate="off", draft_model=None, draft_tokens=None, adapters=None)
    if not options.draft_model:  # one layer's cache is small, and unpacked it needs no statistics
        return DraftSource(replace(own, kv_cache="auto"), draft_layer_of(config))
    with about_the_draft(options):
        draft = _read_draft_config(Path(options.draft_model))
        split_model(draft, options.tp)
    return DraftSource(replace(own, folder=options.draft_model, hf_overrides=None, model_format=None), draft)


def with_draft_fetched(
    options: EngineOptions, *, weights: bool = True, cache: str | None = None
) -> EngineOptions:
    """With the draft model's folder in place of its name. What cannot draft is refused before any weights
    are fetched, its own or the model's.
    """
    _check_flags(options)
    if not (options.draft_model or options.speculate == "mtp"):
        return options
    overrides, base = options.hf_overrides, options.is_adapted
    folder = resolve_model(options.folder, weights=False, cache=cache, overrides=overrides, base=base)
    config, name = read_config(folder, overrides, base=base), options.draft_model
    if name:
        with about_the_draft(options):
            _refuse_other_drafters("" if Path(name).exists() else name.rpartition("/")[2])
            own = resolve_model(name, weights=False, cache=cache).absolute()
        options = replace(options, speculate="draft", draft_model=str(own))
    source = draft_source(options, config)
    if name and source:
        from ...text.tokenizer.comparison import first_difference  # slow to import

        with about_the_draft(options):
            if found := first_difference((own, source.config.vocab_size), (folder, config.vocab_size)):
                raise NybbleError(
                    f"it has another vocabulary: {found} in the model. Choose a smaller model of the same "
                    "family, or --speculate ngram"
                )
            resolve_model(name, weights=weights, cache=cache)
    return options


@contextmanager
def about_the_draft(options: EngineOptions) -> Iterator[None]:
    """An error within the block says which of the two models it is about."""
    try:
        yield
    except NybbleError as error:
        if not options.draft_model:
            raise
        raise NybbleError(f"--draft-model {options.draft_model}: {error}") from None


def _check_flags(options: EngineOptions) -> None:
    method, model, tokens = options.speculate, options.draft_model, options.draft_tokens
    if method == "draft" and not model:
        raise NybbleError("--speculate draft needs --draft-model: a small model with the same vocabulary")
    if model and method not in ("off", "draft"):
        raise NybbleError(f"--speculate {method} takes no --draft-model: leave one of them out")
    if tokens and method == "off" and not model:
        raise NybbleError("--draft-tokens needs --speculate or --draft-model")
    if tokens and tokens > MAX_DRAFTS:
        raise NybbleError(f"--draft-tokens is {tokens}, and a step verifies at most {MAX_DRAFTS}")


def _refuse_other_drafters(description: str) -> None:
    if found := OTHER_DRAFTERS.search(description):
        raise NybbleError(
            f"it is a head for {found[0]}, which is not supported. Choose a whole small model of the same "
            "family, or --speculate ngram"
        )


def _read_draft_config(folder: Path) -> ModelConfig:
    written = JsonSettings.read(folder / "config.json").values
    _refuse_other_drafters(f"{written.get('architectures')} {written.get('model_type')}")
    config = read_config(folder)
    if config.vision and not config.vision.dynamic:
        raise NybbleError(
            "its image encoder cannot be left out, and a draft reads only text: choose a text model"
        )
    return for_images(config, 0)
