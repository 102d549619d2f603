"""The OpenAPI document, made from the types that the routes read and write."""

from __future__ import annotations

from typing import Any, NamedTuple

import msgspec

from .... import __version__
from ..lmdeploy.routes import Encoded, EncodeRequest, Generated, GenerateRequest, Ppl, PplRequest
from .errors import ErrorBody
from .requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .responses import (
    ChatChoice,
    Completion,
    Detokenized,
    Health,
    ModelCard,
    ModelList,
    TextChoice,
    Tokenized,
)

_JSON = "application/json"


class _Operation(NamedTuple):
    summary: str
    request: Any = None  # the type of a POST's body
    response: Any = None  # the type of a JSON reply
    media: tuple[str, ...] = (_JSON,)


_STREAMED = (_JSON, "text/event-stream")
_OPERATIONS = {
    "/v1/chat/completions": _Operation(
        "Answer a conversation", ChatRequest, Completion[ChatChoice], _STREAMED
    ),
    "/v1/completions": _Operation("Continue a text", CompletionRequest, Completion[TextChoice], _STREAMED),
    "/v1/ws": _Operation("Either of those, over a WebSocket", media=()),
    "/v1/models": _Operation("List the model's names", response=ModelList),
    "/v1/models/{model}": _Operation("Describe the model", response=ModelCard),
    "/tokenize": _Operation("Text or messages to token ids", TokenizeRequest, Tokenized),
    "/detokenize": _Operation("Token ids to text", DetokenizeRequest, Detokenized),
    "/v1/encode": _Operation("LMDeploy's: texts to token ids", EncodeRequest, Encoded),
    "/generate": _Operation("LMDeploy's: continue a text", GenerateRequest, Generated, _STREAMED),
    "/get_ppl": _Operation("LMDeploy's: a text's mean cross-entropy", PplRequest, Ppl),
    "/health": _Operation("Whether the engine is loaded and making progress", response=Health),
    "/ready": _Operation("Whether new requests are taken", response=Health),
    "/metrics": _Operation("Prometheus metrics", media=("text/plain",)),
    "/openapi.json": _Operation("This document", response=dict[str, Any]),
}


def document(*, needs_key: bool) -> dict[str, Any]:
    types = [
        ErrorBody,
        *(kind for each in _OPERATIONS.values() for kind in (each.request, each.response) if kind),
    ]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    schemas = dict(zip(types, references, strict=True))
    return {
        "openapi": "3.1.0",
        "info": {
            "title": "nybble",
            "version": __version__,
            "description": "A null field of a request is the same as an absent one.",
        },
        "paths": {path: _path(path, operation, schemas) for path, operation in _OPERATIONS.items()},
        "components": {
            "schemas": components,
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
        "security": [{"key": []}] if needs_key else [],
    }


def _path(path: str, operation: _Operation, schemas: dict[Any, Any]) -> dict[str, Any]:
    content = {
        media: {"schema": schemas[operation.response] if media == _JSON else {"type": "string"}}
        for media in operation.media
    }
    responses = {
        "200" if content else "101": {"description": "Success", "content": content},
        "default": {"description": "An error", "content": {_JSON: {"schema": schemas[ErrorBody]}}},
    }
    entry: dict[str, Any] = {"summary": operation.summary, "responses": responses}
    if "{model}" in path:
        entry["parameters"] = [
            {"name": "model", "in": "path", "required": True, "schema": {"type": "string"}}
        ]
    if path in ("/health", "/ready"):
        entry["security"] = []
    if not operation.request:
        return {"get": entry}
    body = {"required": True, "content": {_JSON: {"schema": schemas[operation.request]}}}
    return {"post": entry | {"requestBody": body}}
