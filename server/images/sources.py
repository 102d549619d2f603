"""Where an image's file comes from: a data URL, an allowed host, or for a caller in Python, a path."""

from __future__ import annotations

import asyncio
import binascii
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from urllib.parse import unquote_to_bytes

import aiohttp
from yarl import URL

from ... import __version__
from .domains import covers
from .reading import ImageRefused

MAX_FILE_BYTES = 20 << 20
FETCH_SECONDS = 10.0  # for one image, from the first connection to the last byte
MAX_REDIRECTS = 5

_REDIRECTS = (301, 302, 303, 307, 308)
_TOO_LARGE = f"is larger than the limit of {MAX_FILE_BYTES >> 20} MiB; scale it down, or save it as JPEG"
_URL_SAFE = bytes.maketrans(b"-_", b"+/")


@dataclass(frozen=True, slots=True)
class OwnUrl:
    """One that the program itself names, and that no message's JSON can."""

    address: str


def is_remote(url: str) -> bool:
    return url[:64].lstrip().lower().startswith(("http://", "https://"))


def is_data(url: str) -> bool:
    return url[:64].lstrip().lower().startswith("data:")


def read_data_url(url: str) -> bytes:
    """Clients wrap lines, leave out the padding, escape the signs and use either alphabet."""
    heading, _, payload = url.partition(",")
    if not is_data(url) or not heading.rstrip().lower().endswith(";base64"):
        raise ImageRefused("has a URL that is neither data:image/...;base64,... nor http(s)://...")
    if len(payload) > 2 * MAX_FILE_BYTES:
        raise ImageRefused(_TOO_LARGE)
    letters = payload.encode(errors="replace")
    for escape in (b"%2B", b"%2F", b"%3D", b"%2b", b"%2f", b"%3d") if b"%" in letters else ():
        letters = letters.replace(escape, unquote_to_bytes(escape))
    letters = letters.translate(_URL_SAFE, b" \t\r\n").rstrip(b"=")
    try:
        return _within_limit(binascii.a2b_base64(letters + b"=" * (-len(letters) % 4), strict_mode=True))
    except binascii.Error as error:
        raise ImageRefused(f"is not valid base64: {error}") from None


def read_file(path: Path) -> bytes:
    try:
        with path.expanduser().open("rb") as file:
            return _within_limit(file.read(MAX_FILE_BYTES + 1))
    except (OSError, ValueError, RuntimeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise ImageRefused(f"cannot be read from {str(path)[:200]!r}: {reason}") from None


async def fetch(address: str, domains: Sequence[str] | None) -> bytes:
    """`domains` of None is for an `OwnUrl`: any host, through the proxy that the environment names."""
    headers = {"Accept": "image/*", "Accept-Encoding": "identity", "User-Agent": f"nybble/{__version__}"}
    try:
        url = _allowed(URL(address.strip()), domains, "is at")
        async with (
            asyncio.timeout(FETCH_SECONDS),
            aiohttp.ClientSession(headers=headers, trust_env=domains is None) as session,
        ):
            for _ in range(1 + MAX_REDIRECTS):
                async with session.get(url, allow_redirects=False, auto_decompress=False) as response:
                    if response.status not in _REDIRECTS or "Location" not in response.headers:
                        return await _body(response)
                    url = _allowed(url.join(URL(response.headers["Location"])), domains, "is redirected to")
    except TimeoutError:
        raise ImageRefused(f"did not arrive within {FETCH_SECONDS:g} seconds") from None
    except aiohttp.ClientError as error:
        raise ImageRefused(f"cannot be fetched: {error!s:.200}") from None
    except ValueError as error:
        raise ImageRefused(f"has a URL that cannot be read: {error!s:.200}") from None
    raise ImageRefused(f"is redirected more than {MAX_REDIRECTS} times")


def _allowed(url: URL, domains: Sequence[str] | None, verb: str) -> URL:
    """The very object that is checked is the one that is fetched, so no two parsers can disagree."""
    if url.scheme not in ("http", "https") or not url.raw_host:
        raise ImageRefused(f"{verb} a URL that is not http(s)://host/...")
    if domains is None or any(covers(domain, url) for domain in domains):
        return url
    raise ImageRefused(
        f"{verb} {url.host_port_subcomponent!s:.200}, which the server's --allowed-media-domains does not "
        "list (in Python, allowed_media_domains); send it as a data URL"
    )


async def _body(response: aiohttp.ClientResponse) -> bytes:
    if response.status != 200:
        raise ImageRefused(f"cannot be fetched: its server answered {response.status}")
    if (response.content_length or 0) > MAX_FILE_BYTES:
        raise ImageRefused(_TOO_LARGE)
    data = bytearray()
    async for chunk in response.content.iter_any():
        data += chunk
        if len(data) > MAX_FILE_BYTES:
            raise ImageRefused(_TOO_LARGE)
    return bytes(data)


def _within_limit(data: bytes) -> bytes:
    if len(data) > MAX_FILE_BYTES:
        raise ImageRefused(_TOO_LARGE)
    return data
