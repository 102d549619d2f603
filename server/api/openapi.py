"""The OpenAPI document, made from the types that the routes read and write."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import msgspec

from ... import __version__
from ..generate.request import Json
from ..http.route import Route
from ..http.server import PROBES, Health

_JSON, _TEXT = "application/json", {"schema": {"type": "string"}}
_DESCRIPTION = "A null field of a request is the same as an absent one."


def document(routes: Sequence[Route], *, needs_key: bool) -> Json:
    named = (kind for route in routes for kind in (route.request, route.response, route.dialect.error_type))
    types = [Health, *filter(None, named)]
    references, components = msgspec.json.schema_components(types, ref_template="#/components/schemas/{name}")
    content = {kind: {_JSON: {"schema": schema}} for kind, schema in zip(types, references, strict=True)}
    error = content[routes[0].dialect.error_type]
    paths: dict[str, Json] = {}
    for route in routes:
        paths.setdefault(route.path, {})[route.method.lower()] = _described(route, content)
    for path, summary, reply in (  # the server's own
        ("/v1/ws", "Chats and completions over a WebSocket", {}),
        ("/health", "Whether the engine is loaded and making progress", content[Health]),
        ("/ready", "Whether new requests are taken", content[Health]),
        ("/metrics", "Prometheus metrics", {"text/plain": _TEXT}),
    ):
        keyless: Json = {"security": []} if path in PROBES else {}
        paths[path] = {"get": _operation(summary, reply, error) | keyless}
    schemes = {
        "key": {"type": "http", "scheme": "bearer"},
        "x-api-key": {"type": "apiKey", "in": "header", "name": "x-api-key"},
    }
    return {
        "openapi": "3.1.0",
        "info": {"title": "nybble", "version": __version__, "description": _DESCRIPTION},
        "paths": paths,
        "components": {"schemas": components, "securitySchemes": schemes},
        "security": [{name: []} for name in schemes] if needs_key else [],
    }


def _described(route: Route, content: dict[Any, Json]) -> Json:
    reply = content[route.response] | ({"text/event-stream": _TEXT} if route.streams else {})
    operation = _operation(route.handler.__doc__ or "", reply, content[route.dialect.error_type])
    if name := route.path.partition("{")[2].removesuffix("}"):
        operation["parameters"] = [{"name": name, "in": "path", "required": True, **_TEXT}]
    if route.request:
        operation["requestBody"] = {"required": True, "content": content[route.request]}
    return operation


def _operation(summary: str, reply: Json, error: Json) -> Json:
    responses = {
        "200" if reply else "101": {"description": "Success", "content": reply},
        "default": {"description": "An error", "content": error},
    }
    return {"summary": summary, "responses": responses}
