"""The routes of the chat page, with the headers that confine it."""

from __future__ import annotations

from importlib.resources import files

from aiohttp import web

SCRIPTS = ("chat", "dom", "inline", "markdown", "images", "server", "settings", "status", "storage", "turn")
PAGE_ROUTES = {
    "/": ("index.html", "text/html"),
    "/page/style.css": ("style.css", "text/css"),
    **{f"/page/{name}.js": (f"{name}.js", "text/javascript") for name in SCRIPTS},
}
POLICY = (
    "default-src 'none'",
    "script-src 'self'",
    "style-src 'self'",
    "connect-src 'self'",
    "img-src data:",  # the icon, and the user's own images
    "base-uri 'none'",
    "form-action 'none'",
    "frame-ancestors 'none'",
    # With these two, the browser throws if a script hands any string to innerHTML or its like.
    "require-trusted-types-for 'script'",
    "trusted-types 'none'",
)
HEADERS = {
    "Content-Security-Policy": "; ".join(POLICY),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "no-referrer",
    "Cache-Control": "no-cache",
}


def add_page(router: web.UrlDispatcher) -> None:
    for path in PAGE_ROUTES:
        router.add_get(path, _send)


async def _send(request: web.Request) -> web.Response:
    name, media = PAGE_ROUTES[request.path]
    body = files(__package__).joinpath(name).read_bytes()
    return web.Response(body=body, content_type=media, charset="utf-8", headers=HEADERS)
