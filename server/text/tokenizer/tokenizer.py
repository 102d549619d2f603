"""A checkpoint's tokenizer, with its chat template and its stop ids."""

from __future__ import annotations

import secrets
from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from ..templates.builtin import OF_FAMILY, BuiltInTemplate
from ..templates.template import ChatTemplate, with_tool_use
from .control_tokens import ControlTokens, Rendered, is_control, unescape
from .files import LoadedTokenizer, find_file, library_token, load, reading
from .settings import AddedToken, TokenizerSettings, read_settings
from .vocabulary import read_vocabulary

# Some tokenizers load, and then fail on a character that they have no token for.
RARE_TEXT = "a \u9f98\U000e0001\0"


class Tokenizer:
    """Never changed once loaded, so threads can share it. `encode` releases the GIL."""

    def __init__(
        self, folder: Path, *, vocab_size: int, stop_ids: Iterable[int], template: str | None = None
    ) -> None:
        """`vocab_size` and `stop_ids` are the model's config's. A `template` replaces the checkpoint's."""
        settings = read_settings(folder)
        with reading(path := find_file(folder, settings)):
            loaded = load(path, settings, vocab_size)
        # Gemma's output is nonsense without BOS, though the tokenizer of Gemma 4's chat models adds none.
        self.needs_bos = (settings.family or "").startswith("gemma")
        built_in = _family_template(settings, loaded)
        default = settings.chat_template or (built_in.source if built_in else None)
        own = with_tool_use(default, settings.tool_use_template)
        self.template = ChatTemplate(source, loaded.special_tokens) if (source := template or own) else None

        literals = self.template.literals if self.template else set()
        replaced, declared = own if template and own else "", settings.config.chat_control_tokens or []
        mentions = "\0".join([*literals, replaced, *loaded.special_tokens.values(), *declared])
        control = [t for t in loaded.added.values() if t.content in declared or is_control(t, mentions)]
        self.control = ControlTokens([token.content for token in control], literals)
        with reading(path):
            self._compile(loaded, control, vocab_size)
            self.encode(RARE_TEXT)
            self._prefix = self._find_prefix(settings, loaded.special_tokens.get("bos_token"))
            self.suffix = self._find_suffix(settings, loaded.special_tokens.get("eos_token"), vocab_size)
            if max(self._prefix, default=0) >= vocab_size:
                raise ValueError(
                    f"it opens a prompt with id {max(self._prefix)}, and the model has {vocab_size}"
                )
        end_of_turn = built_in.end_of_turn if built_in else ()
        own_stops = self._ids_of(loaded.special_tokens.get("eos_token"), *end_of_turn)
        self.stop_ids = frozenset([*stop_ids, *(token for token in own_stops if token < vocab_size)])

    def encode(self, text: str, *, special_as_text: bool = False) -> list[int]:
        """The text's own ids. Nothing is added: a chat template writes BOS itself if the model wants it."""
        found = self._compiled.encode(text, add_special_tokens=False, encode_special_tokens=special_as_text)
        return [int(token) for token in np.from_dlpack(found.ids_dlpack).data]  # `.ids` would hold the GIL

    def encode_chat(self, prompt: Rendered) -> list[int]:
        """Like `encode`, but the only control tokens are the template's."""
        ids, pieces = self.encode(prompt.text), self.control.split(prompt.escaped)
        made = [self._control_of_id[token] for token in ids if token in self._control_of_id]
        if _is_ordinary(prompt, made, pieces[1::2]):
            return ids
        pieces[1::2] = [self._aliases[token] for token in pieces[1::2]]
        ids = self.encode(unescape("".join(pieces)), special_as_text=True)
        return [each for token in ids for each in self._replacements.get(token, (token,))]

    def missing_prefix(self, ids: list[int]) -> list[int]:
        """The prefix tokens, such as BOS, that a raw prompt needs and does not already start with."""
        return [] if ids[: len(self._prefix)] == self._prefix else self._prefix

    def _compile(self, loaded: LoadedTokenizer, control: list[AddedToken], vocab_size: int) -> None:
        """The library can be told to read all special tokens as text, but not only some of them.

        So each control token is made special, and gets an alias that is not and that no client can guess.
        """
        secret = secrets.token_hex(16)
        self._aliases = {token.content: f"<{secret}{number}>" for number, token in enumerate(control)}
        aliases = [AddedToken(self._aliases[t.content], lstrip=t.lstrip, rstrip=t.rstrip) for t in control]
        flagged = [replace(token, special=True) for token in control if not token.special]
        loaded.tokenizer.add_tokens(list(map(library_token, [*flagged, *aliases])))
        self._compiled = loaded.tokenizer.compile()

        ids = {token: n for token, n in self._compiled.get_vocab().items() if n not in loaded.gaps}
        alias_ids = {ids.pop(alias): [ids[token]] for token, alias in self._aliases.items()}
        self._control_of_id = {ids[token]: token for token in self._aliases}
        self.vocabulary = read_vocabulary(ids, loaded.added, loaded.tokenizer.decoder, vocab_size)
        self._replacements = alias_ids | self._byte_fallbacks()

    def _byte_fallbacks(self) -> dict[int, list[int]]:
        """Byte by byte, for a vocabulary whose merges can make a control token out of text."""
        of_byte = {piece[0]: token for token, piece in enumerate(self.vocabulary.pieces) if len(piece) == 1}
        unknown = self.encode(RARE_TEXT)
        return {
            token: [of_byte[byte] for byte in text.encode() if byte in of_byte]
            for token, text in self._control_of_id.items()
            if token not in unknown
        }

    def _find_prefix(self, settings: TokenizerSettings, bos_token: str | None) -> list[int]:
        bare, processed = self.encode("a"), self._compiled.encode("a").ids
        prefix = processed[: processed.index(bare[0])] if bare else processed
        bos = self._ids_of(bos_token)
        if self.needs_bos:
            return prefix or bos
        if settings.config.add_bos_token is False and prefix == bos:
            return []
        return bos if settings.config.add_bos_token and not prefix else prefix

    def _find_suffix(self, settings: TokenizerSettings, eos_token: str | None, vocab_size: int) -> list[int]:
        """What is appended to a text, such as EOS. That suits training and embeddings, and not a prompt."""
        bare, processed = self.encode("a"), self._compiled.encode("a").ids
        suffix = processed[processed.index(bare[0]) + len(bare) :] if bare else []
        suffix = suffix or (self._ids_of(eos_token) if settings.config.add_eos_token else [])
        return [token for token in suffix if token < vocab_size]

    def _ids_of(self, *tokens: str | None) -> list[int]:
        """Tokens that the vocabulary lacks are skipped."""
        ids = (self._compiled.token_to_id(token) for token in tokens if token)
        return [token for token in ids if token is not None]


def _is_ordinary(prompt: Rendered, made: list[str], written: list[str]) -> bool:
    """Whether the control tokens that plain encoding `made` are all ones that the template has `written`.

    They may be fewer, as some match only after a space or between words.
    """
    if made != written and not (Counter(made) < Counter(written) and unescape(prompt.escaped) == prompt.text):
        return False
    return all(prompt.text.count(token) == prompt.escaped.count(token) for token in set(made))


def _family_template(settings: TokenizerSettings, loaded: LoadedTokenizer) -> BuiltInTemplate | None:
    """The family's format, if this vocabulary has the tokens that end its turns."""
    built_in = OF_FAMILY.get(settings.family or "")
    return built_in if built_in and all(token in loaded.tokens for token in built_in.end_of_turn) else None
