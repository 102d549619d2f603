"""The hosts that images may be fetched from."""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress

from yarl import URL

from ... import NybbleError

_DOMAIN = re.compile(r"((\*\.)?[\w-]+(\.[\w-]+)*\.?|\[[0-9a-fA-F:.]+\])(:[1-9]\d*)?")


def check_domains(given: Iterable[str]) -> list[str]:
    domains = [given] if isinstance(given, str) else list(given)
    for domain in domains:
        with suppress(ValueError, TypeError):
            if _DOMAIN.fullmatch(domain) and URL(f"//{domain}").raw_host:
                continue
        raise NybbleError(f"{domain!r} is not a host such as example.com, *.example.com or store:9000")
    return domains


def covers(domain: str, url: URL) -> bool:
    """A name with no port stands for the usual one, and not for every service of that host."""
    allowed = URL(f"//{domain}")
    name, host = (str(each.raw_host).lower().removesuffix(".") for each in (allowed, url))
    named = host.endswith(name[1:]) if name.startswith("*.") else host == name
    return named and (url.port == allowed.explicit_port if allowed.explicit_port else url.is_default_port())
