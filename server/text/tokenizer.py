"""A checkpoint's tokenizer, with its chat template and its stop ids."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import msgspec
import tokenizers

from ... import NybbleError
from ...models.json_file import Settings
from ...models.plain_file import read_plain
from ...models.vision.config import language_settings
from ...models.vision.families import VISION_FAMILIES
from .builtin_templates import OF_FAMILY
from .conversion import convert_tokenizer
from .settings import TokenizerSettings, read_settings
from .template import ChatTemplate
from .vocabulary import read_vocabulary

MOST_BYTES = 256 << 20
REMEDY = (
    "Copy tokenizer.json from the base model, or write it with transformers: "
    "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
)


class Tokenizer:
    """Never changed once loaded, so threads can share it. `encode` releases the GIL."""

    def __init__(
        self, folder: Path, *, vocab_size: int, stop_ids: Iterable[int], template: str | None = None
    ) -> None:
        """`vocab_size` and `stop_ids` are the model's config's. A `template` replaces the checkpoint's."""
        settings, family = read_settings(folder), _read_family(folder)
        self._compiled, decoder = _load(folder, family, settings)
        self.vocabulary = read_vocabulary(self._compiled, decoder, vocab_size)
        usual, end_of_turn = self._usual_chat(family)
        source = template or settings.chat_template or usual
        self.template = None if source is None else ChatTemplate(source, settings.special_tokens)
        self.stop_ids = frozenset([*stop_ids, *self._ids_named("eos_token", settings), *end_of_turn])
        self._opening = self._find_opening(settings)

    def encode(self, text: str) -> list[int]:
        """The text's own ids. Nothing is added: a chat template writes BOS itself if the model wants it."""
        return self._compiled.encode(text, add_special_tokens=False).ids

    def missing_opening(self, ids: list[int]) -> list[int]:
        """What must go before a raw prompt: BOS or its like, unless the model has none or it is there."""
        return [] if ids[: len(self._opening)] == self._opening else self._opening

    def _usual_chat(self, family: str | None) -> tuple[str | None, list[int]]:
        """The family's template and the ids that end its turns, if this vocabulary has those tokens."""
        if (usual := OF_FAMILY.get(family or "")) is None:
            return None, []
        ids = [n for n in map(self._compiled.token_to_id, usual.end_of_turn) if n is not None]
        return (usual.source, ids) if len(ids) == len(usual.end_of_turn) else (None, [])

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


def _read_family(folder: Path) -> str | None:
    """Of a vision model, that of its language model."""
    if not (path := folder / "config.json").exists():
        return None
    settings = Settings.read(path)
    if (name := str(settings.values.get("model_type")).strip().lower()) in VISION_FAMILIES:
        return str(language_settings(name, settings).values["model_type"]).strip().lower()
    return name


def _load(
    folder: Path, family: str | None, settings: TokenizerSettings
) -> tuple[tokenizers.CompiledTokenizer, tokenizers.decoders.Decoder | None]:
    path = next(
        (path for path in (folder / "tokenizer.json", folder / "tokenizer.model") if path.exists()), None
    )
    if path is None:
        raise NybbleError(f"{folder} has no tokenizer.json or tokenizer.model. {REMEDY}")
    try:
        if path.suffix == ".model":
            data = msgspec.json.encode(
                convert_tokenizer(path, family, settings.special_tokens.get("bos_token"))
            )
        else:
            data = read_plain(path, MOST_BYTES)
        tokenizer = tokenizers.Tokenizer.from_str(data.decode("utf-8-sig"))
        # Quantizing and training scripts leave these on in the file, and they would alter prompts silently.
        tokenizer.truncation = tokenizer.padding = None
        return tokenizer.compile(), tokenizer.decoder
    except (OSError, ValueError) as error:
        raise NybbleError(f"cannot read {path}: {error}. {REMEDY}") from None
