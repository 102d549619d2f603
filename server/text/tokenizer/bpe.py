"""The parts of a tokenizer.json that every converted file shares.

sentencepiece and tiktoken merge any two neighbours that form a token, best-ranked first. As a list of merges,
that is every split of every token into two others, in the order of the tokens.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

from .settings import AddedToken

Json = dict[str, Any]

MAX_TOKEN_CHARACTERS = 1024
MAX_SPLIT_CHARACTERS = 100_000_000  # in all the splits of all the tokens


def splits(tokens: Mapping[str, object]) -> list[tuple[str, str]]:
    if (longest := max(map(len, tokens), default=0)) > MAX_TOKEN_CHARACTERS:
        raise ValueError(f"it has a token of length {longest}, expected at most {MAX_TOKEN_CHARACTERS}")
    if sum(len(token) ** 2 for token in tokens) > MAX_SPLIT_CHARACTERS:
        raise ValueError("it has too many long tokens to list their merges")
    return [
        (token[:at], token[at:])
        for token in tokens
        for at in range(1, len(token))
        if token[:at] in tokens and token[at:] in tokens
    ]


def bpe_tokenizer(
    vocabulary: Mapping[str, int], added: Mapping[int, AddedToken], prefix: Sequence[str], **bpe: object
) -> Json:
    """Added tokens go in the model's vocabulary too, which pins their ids."""
    ids = {**vocabulary, **{token.content: number for number, token in added.items()}}
    if missing := [token for token in prefix if token not in ids]:
        raise ValueError(
            f"added_tokens_decoder of tokenizer_config.json lacks {missing[0]:.100}, which opens a prompt"
        )
    single = [
        *({"SpecialToken": {"id": t, "type_id": 0}} for t in prefix),
        {"Sequence": {"id": "A", "type_id": 0}},
    ]
    return {
        "version": "1.0",
        "added_tokens": [{"id": number, **msgspec.structs.asdict(added[number])} for number in sorted(added)],
        "post_processor": {
            "type": "TemplateProcessing",
            "single": single,
            "pair": [*single, {"Sequence": {"id": "B", "type_id": 0}}],
            "special_tokens": {t: {"id": t, "ids": [ids[t]], "tokens": [t]} for t in prefix},
        },
        "model": {"type": "BPE", "vocab": ids, **bpe},
    }
