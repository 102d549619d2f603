"""A checkpoint's tokenizer, with its chat template and its stop ids."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import tokenizers

from ... import NybbleError
from ...models.json_file import refuse_lfs_pointer
from .settings import TokenizerSettings, read_settings
from .template import ChatTemplate
from .vocabulary import read_vocabulary


class Tokenizer:
    """Never changed once loaded, so threads can share it. `encode` releases the GIL."""

    def __init__(self, folder: Path, *, vocab_size: int, stop_ids: Iterable[int]) -> None:
        """`vocab_size` and `stop_ids` are those of the model's config."""
        self._compiled, decoder = _load(folder)
        self.vocabulary = read_vocabulary(self._compiled, decoder, vocab_size)
        settings = read_settings(folder)
        source = settings.chat_template
        self.template = None if source is None else ChatTemplate(source, settings.special_tokens)
        self.stop_ids = frozenset([*stop_ids, *self._ids_named("eos_token", settings)])
        self._opening = self._find_opening(settings)

    def encode(self, text: str) -> list[int]:
        """The text's own ids. Nothing is added: a chat template writes BOS itself if the model wants it."""
        return self._compiled.encode(text, add_special_tokens=False).ids

    def missing_opening(self, ids: list[int]) -> list[int]:
        """What must go before a raw prompt: BOS or its like, unless the model has none or it is there."""
        return [] if ids[: len(self._opening)] == self._opening else self._opening

    def _find_opening(self, settings: TokenizerSettings) -> list[int]:
        # Only what goes before a text. Some fine-tunes also append EOS, which suits training, not a prompt.
        bare, framed = self.encode("a"), self._compiled.encode("a").ids
        opening = framed[: framed.index(bare[0])] if bare else framed
        bos = self._ids_named("bos_token", settings)
        if settings.add_bos_token is False and opening == bos:
            return []
        return bos if settings.add_bos_token and not opening else opening

    def _ids_named(self, name: str, settings: TokenizerSettings) -> list[int]:
        """The id of a token such as "eos_token", or nothing if the checkpoint has none."""
        token = settings.special_tokens.get(name)
        token_id = None if token is None else self._compiled.token_to_id(token)
        return [] if token_id is None else [token_id]


def _load(folder: Path) -> tuple[tokenizers.CompiledTokenizer, tokenizers.decoders.Decoder | None]:
    path = folder / "tokenizer.json"
    if not path.exists():
        found = " (only tokenizer.model)" if (folder / "tokenizer.model").exists() else ""
        raise NybbleError(
            f"{folder} has no tokenizer.json{found}. Copy it from the base model, or write it with "
            "transformers: AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
        )
    try:
        data = path.read_bytes()
        refuse_lfs_pointer(path, data)
        tokenizer = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        # Quantizing and training scripts leave these on in the file, and they would alter prompts silently.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile(), tokenizer.decoder
    except (OSError, ValueError) as error:
        raise NybbleError(f"cannot read {path}: {error}") from None
