"""Reads as much of the languages of Dockerfile and .dockerignore as ours use, and refuses the rest."""

from __future__ import annotations

import re
import shlex
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path, PurePosixPath


@dataclass(frozen=True, slots=True)
class Instruction:
    verb: str
    flags: dict[str, str]
    text: str

    def words(self, variables: Mapping[str, str]) -> list[str]:
        def value(match: re.Match[str]) -> str:
            return variables[match[1] or match[2]]

        return [re.sub(r"\$(?:(\w+)|\{(\w+)\})", value, word) for word in shlex.split(self.text)]


def instructions(path: Path) -> Iterator[Instruction]:
    lines = [line for line in path.read_text("utf-8").splitlines() if line.strip()[:1] not in ("", "#")]
    for line in "\n".join(lines).replace("\\\n", "").splitlines():
        verb, text = line.split(maxsplit=1)
        flags = {}
        while flag := re.match(r"--([\w-]+)=(\S+)\s+", text):
            flags[flag[1]], text = flag[2], text[flag.end() :]
        yield Instruction(verb.upper(), flags, text)


def context_files(folder: Path) -> list[PurePosixPath]:
    """What a build is sent. The last pattern that matches a file, or a folder above it, decides."""
    lines = [line.strip() for line in (folder / ".dockerignore").read_text("utf-8").splitlines()]
    rules = [(_regex(line.removeprefix("!")), line[0] == "!") for line in lines if line[:1] not in ("", "#")]

    def is_sent(name: str) -> bool:
        return next((sent for pattern, sent in reversed(rules) if pattern.fullmatch(name)), True)

    names = (path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file())
    return [PurePosixPath(name) for name in sorted(names) if is_sent(name)]


def _regex(pattern: str) -> re.Pattern[str]:
    wildcards = {"**/": "(.*/)?", "*": "[^/]*", "?": "[^/]"}
    parts = re.split(r"(\*\*/|\*|\?)", pattern.strip("/"))
    return re.compile("".join(wildcards.get(part, re.escape(part)) for part in parts) + "(/.*)?")
