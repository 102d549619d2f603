"""/tokenize and /detokenize, in the shapes that vLLM gave them."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...generate.model import Model
from ...text.tokenizer.detokenizer import Detokenizer
from .choices import token_name
from .requests import DetokenizeRequest, TokenizeRequest
from .responses import Detokenized, Tokenized

if TYPE_CHECKING:
    from ...images.intake import TiledImage


def tokenize(
    request: TokenizeRequest, model: Model, session_len: int, images: Sequence[TiledImage] = ()
) -> Tokenized:
    """The ids that the same prompt or messages would give the engine."""
    tokenizer = model.tokenizer
    if request.messages:
        ids = model.chat_prompt(request.messages, request.tools, request.chat_template_kwargs, images).ids
    else:
        ids = tokenizer.encode(request.prompt or "")
    ids = tokenizer.missing_opening(ids) + ids if request.add_special_tokens else ids
    model.check_ids(ids, "messages" if request.messages else "prompt")
    pieces = tokenizer.vocabulary.pieces
    names = [token_name(pieces[token]) for token in ids] if request.return_token_strs else None
    return Tokenized(len(ids), session_len, ids, names)


def detokenize(request: DetokenizeRequest, model: Model, session_len: int) -> Detokenized:
    model.check_ids(request.tokens, "tokens")
    detokenizer = Detokenizer(model.tokenizer.vocabulary)
    text = "".join(
        detokenizer.feed(token, print_special=not request.skip_special_tokens) for token in request.tokens
    )
    return Detokenized(text + detokenizer.flush())
