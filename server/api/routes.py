"""Every route of every API. The server and the OpenAPI document are both made from this table."""

from __future__ import annotations

import os
from functools import partial

import msgspec

from ... import __version__
from ..generate.request import Json
from ..http.access import Access
from ..http.admission import Admission
from ..http.route import Route
from ..http.server import HttpServer
from .anthropic import handlers as anthropic
from .anthropic.errors import ANTHROPIC
from .anthropic.replies import OutputMessage, TokenCount
from .anthropic.requests import CountTokensRequest, MessagesRequest
from .lmdeploy import routes as lmdeploy
from .openai import completions, embeddings, models, tokens
from .openai.errors import OPENAI
from .openai.requests import ChatRequest, CompletionRequest, DetokenizeRequest, TokenizeRequest
from .openai.responses import ChatChoice, Completion, TextChoice
from .openapi import document
from .responses.errors import RESPONSES
from .responses.handlers import Responses
from .responses.replies import DeletedResponse, InputTokenCount, ResponseObject
from .responses.requests import ResponseRequest
from .responses.store import NAME_VARIABLE, ResponseStore

DIALECTS = (OPENAI, RESPONSES, ANTHROPIC)
_route, _responses, _anthropic = (partial(Route, dialect=dialect) for dialect in DIALECTS)


class Version(msgspec.Struct):
    version: str


async def version(*_: object) -> Version:
    """nybble's version"""
    return Version(__version__)


ROUTES = (
    _route("/v1/chat/completions", completions.chat, ChatRequest, Completion[ChatChoice], streams=True),
    _route("/v1/completions", completions.complete, CompletionRequest, Completion[TextChoice], streams=True),
    _route("/v1/embeddings", embeddings.embed, embeddings.EmbeddingRequest, embeddings.EmbeddingList),
    _anthropic("/v1/messages", anthropic.create_message, MessagesRequest, OutputMessage, streams=True),
    _anthropic(
        "/v1/messages/count_tokens", anthropic.count_tokens, CountTokensRequest, TokenCount, uses_engine=False
    ),
    _route("/v1/models", models.list_models, None, models.ModelList),
    _route("/v1/models/{model}", models.get_model, None, models.ModelCard),
    _route("/version", version, None, Version),
    _route("/tokenize", tokens.tokenize, TokenizeRequest, tokens.Tokenized, uses_engine=False),
    _route("/detokenize", tokens.detokenize, DetokenizeRequest, tokens.Detokenized, uses_engine=False),
    _route("/v1/encode", lmdeploy.encode, lmdeploy.EncodeRequest, lmdeploy.Encoded, uses_engine=False),
    _route("/generate", lmdeploy.generate, lmdeploy.GenerateRequest, lmdeploy.Generated, streams=True),
    _route("/get_ppl", lmdeploy.get_ppl, lmdeploy.PplRequest, lmdeploy.Ppl),
)
WEBSOCKET_TYPES = {"chat.completions": completions.chat, "completions": completions.complete}


def _routes_with_store(api: Responses) -> tuple[Route, ...]:
    return (
        _responses("/v1/responses", api.create, ResponseRequest, ResponseObject, streams=True),
        _responses(
            "/v1/responses/input_tokens",
            api.count_tokens,
            ResponseRequest,
            InputTokenCount,
            uses_engine=False,
        ),
        _responses("/v1/responses/{response_id}", api.retrieve, None, ResponseObject),
        _responses("/v1/responses/{response_id}", api.delete, None, DeletedResponse, deletes=True),
    )


def make_server(access: Access | None = None, admission: Admission | None = None) -> HttpServer:
    access = access or Access()

    async def openapi(*_: object) -> Json:
        """This document"""
        return document(routes, needs_key=access.needs_key)

    responses = Responses(ResponseStore(replica := os.environ.get(NAME_VARIABLE, "")))
    routes = (*ROUTES, *_routes_with_store(responses), _route("/openapi.json", openapi, None, Json))
    return HttpServer(
        routes, WEBSOCKET_TYPES, OPENAI, access, admission or Admission(), is_replica=bool(replica)
    )
