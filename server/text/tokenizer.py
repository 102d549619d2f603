"""A checkpoint's tokenizer, with its chat template and its stop ids."""

from __future__ import annotations

from codecs import BOM_UTF8
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import msgspec
import tokenizers

from ... import NybbleError
from ...models.json_file import Settings
from ...models.plain_file import read_plain
from .builtin_templates import OF_FAMILY
from .conversion import MOST_IDS, convert_tokenizer
from .settings import TokenizerSettings, read_settings
from .template import ChatTemplate
from .vocabulary import read_vocabulary

MOST_BYTES = 256 << 20
TRIAL = "a \u9f98\U000e0001\0"  # some files load, and then fail on a character that they have no token for
REMEDY = (
    "Copy tokenizer.json from the base model, or write it with transformers: "
    "AutoTokenizer.from_pretrained(folder).save_pretrained(folder)"
)


class _Model(msgspec.Struct):
    """The library allocates by the highest id, and aborts the process if it cannot."""

    vocab: dict[str, Annotated[int, msgspec.Meta(lt=MOST_IDS)]] | list[msgspec.Raw] = {}


class _File(msgspec.Struct):
    model: _Model


class Tokenizer:
    """Never changed once loaded, so threads can share it. `encode` releases the GIL."""

    def __init__(
        self, folder: Path, *, vocab_size: int, stop_ids: Iterable[int], template: str | None = None
    ) -> None:
        """`vocab_size` and `stop_ids` are the model's config's. A `template` replaces the checkpoint's."""
        settings, family = read_settings(folder), _read_family(folder)
        with _blaming(path := _find_file(folder)):
            loaded = _load(path, family, settings)
            self._compiled = loaded.compile()
            self.vocabulary = read_vocabulary(self._compiled, loaded.decoder, vocab_size)
            self.encode(TRIAL)
            self._opening = self._find_opening(settings)
            if max(self._opening, default=0) >= vocab_size:
                raise ValueError(
                    f"it opens a prompt with id {max(self._opening)}, and the model has {vocab_size}"
                )
        usual, end_of_turn = self._usual_chat(family)
        source = template or settings.chat_template or usual
        self.template = None if source is None else ChatTemplate(source, settings.special_tokens)
        own_stops = [*self._ids_named("eos_token", settings), *end_of_turn]
        self.stop_ids = frozenset([*stop_ids, *(token for token in own_stops if token < vocab_size)])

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
    """Of a vision model, that of its language model, if that has a section of its own."""
    if not (path := folder / "config.json").exists():
        return None
    settings = Settings.read(path)
    language = settings.section(settings.spelling("llm_config", "text_config"))
    return str(language.values.get("model_type") or settings.values.get("model_type")).strip().lower()


def _find_file(folder: Path) -> Path:
    for path in (folder / "tokenizer.json", folder / "tokenizer.model"):
        if path.exists():
            return path
    raise NybbleError(f"{folder} has no tokenizer.json or tokenizer.model. {REMEDY}")


def _load(path: Path, family: str | None, settings: TokenizerSettings) -> tokenizers.Tokenizer:
    if path.suffix == ".model":
        data = msgspec.json.encode(convert_tokenizer(path, family, settings.special_tokens.get("bos_token")))
    else:
        data = read_plain(path, MOST_BYTES).removeprefix(BOM_UTF8)
        msgspec.json.decode(data, type=_File)
    tokenizer = tokenizers.Tokenizer.from_str(data.decode())
    # Quantizing and training scripts leave these on in the file, and they would alter prompts silently.
    tokenizer.truncation = tokenizer.padding = None
    return tokenizer


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """The library raises plain `Exception`, and where it panics, not even that."""
    try:
        yield
    except NybbleError:
        raise
    except BaseException as error:
        if not isinstance(error, Exception) and type(error).__name__ != "PanicException":
            raise
        raise NybbleError(f"cannot read {path}: {error!s:.500}. {REMEDY}") from None
