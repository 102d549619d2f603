"""Builds and runs the Dockerfile with no container engine: each stage is a folder, entered with bubblewrap.

The base image is not pulled. Its stand-in is the same release of Debian, with Debian's build of that Python.
"""

from __future__ import annotations

import json
import os
import re
import shutil
import subprocess
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from dockerfile import Instruction, context_files, instructions

BASE_PATH = "/usr/local/bin:/usr/local/sbin:/usr/sbin:/usr/bin:/sbin:/bin"
# A build reaches the package index and the hub as this machine does.
NETWORK_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/ssl/certs/ca-certificates.crt")
NETWORK_VARIABLES = re.compile(
    r"(https?|no)_proxy|PIP_(INDEX_URL|CERT)|SSL_CERT_FILE|HF_(ENDPOINT|HUB_DISABLE_XET)", re.IGNORECASE
)


@dataclass
class Image:
    root: Path
    base_bytes: int
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": BASE_PATH})
    workdir: str = "/"
    user: str = "0:0"
    settings: dict[str, str] = field(default_factory=dict)  # the instructions that matter only to a run

    def path(self, inside: str) -> Path:
        return self.root / str(Path(self.workdir, inside)).lstrip("/")

    def command(self, verb: str) -> list[str]:
        return list(json.loads(self.settings[verb].removeprefix("CMD")))

    def sandbox(self, options: Sequence[str | Path], variables: Mapping[str, str]) -> list[str | Path]:
        """The words before a command that is to run as the image's user. `options` start with the root."""
        settings = [
            word for pair in (self.environment | dict(variables)).items() for word in ("--setenv", *pair)
        ]
        return [
            *("bwrap", *options, "--dev", "/dev", "--proc", "/proc", "--chdir", self.workdir),
            *("--unshare-pid", "--unshare-ipc", "--die-with-parent", "--clearenv", *settings),
            *self.as_user(),
        ]

    def run(self, options: Sequence[str | Path], variables: Mapping[str, str], *command: str) -> None:
        """To its end, with this machine's network."""
        lent = [word for file in NETWORK_FILES for word in ("--ro-bind", file, file)]
        network = {name: value for name, value in os.environ.items() if NETWORK_VARIABLES.fullmatch(name)}
        subprocess.run([*self.sandbox([*options, *lent], {**network, **variables}), *command], check=True)

    def as_user(self) -> list[str]:
        user, group = self.user.split(":")
        return ["setpriv", "--reuid", user, "--regid", group, "--clear-groups", "--no-new-privs"]


def size_of(folder: Path) -> int:
    """The sum of the files' lengths."""
    return sum(Path(place, name).lstat().st_size for place, _, names in os.walk(folder) for name in names)


def stand_in(name: str, scratch: Path) -> Path:
    if not (tag := re.fullmatch(r"python:(\d+\.\d+)-slim-(\w+)", name)):
        raise ValueError(f"there is no stand-in for the image {name}")
    python, root = f"python{tag[1]}", scratch / name.replace(":", "-")
    if not (root / "usr/local/bin/python").is_symlink():
        packages = f"--include=ca-certificates,netbase,tzdata,{python}-venv"
        subprocess.run(["debootstrap", "--variant=minbase", packages, tag[2], root], check=True)
        # The official image has neither bytecode nor what apt downloaded, and its Debian has no documents.
        for pattern in ("usr/lib/**/__pycache__", "var/cache/apt", "var/lib/apt/lists", "usr/share/doc"):
            for folder in list(root.glob(pattern)):
                shutil.rmtree(folder)
        (root / "usr/local/bin/python").symlink_to(f"/usr/bin/{python}")
    return root


class Build:
    def __init__(self, checkout: Path, scratch: Path, given: Mapping[str, str]) -> None:
        self._checkout, self._scratch, self._given = checkout, scratch, given
        self._arguments: dict[str, str] = {}  # the ARGs in scope
        self._shared: dict[str, str] = {}  # those before the first FROM
        self._stages: dict[str, Image] = {}

    @contextmanager
    def image(self) -> Iterator[Image]:
        try:
            for step in instructions(self._checkout / "Dockerfile"):
                print(f"-- {step.verb} {' '.join(step.text.split())[:100]}", flush=True)
                self._follow(step)
            yield self._last
        finally:
            for stage in self._stages.values():
                shutil.rmtree(stage.root)

    @property
    def _last(self) -> Image:
        return next(reversed(self._stages.values()))

    def _follow(self, step: Instruction) -> None:
        match step.verb, list(step.flags):
            case "ARG", []:
                name, _, default = step.words({})[0].partition("=")
                (self._arguments if self._stages else self._shared)[name] = self._given.get(name, default)
            case "FROM", []:
                self._begin(*step.words(self._shared)[::2])
            case "ENV", []:
                self._last.environment.update(word.partition("=")[::2] for word in self._words(step))
            case "WORKDIR", []:
                (self._last.workdir,) = self._words(step)
                self._last.path(".").mkdir(parents=True, exist_ok=True)
            case "USER", []:
                (self._last.user,) = self._words(step)
            case "COPY", [] | ["from"]:
                self._copy(step.flags.get("from"), *self._words(step))
            case "RUN", [] | ["mount"] if step.flags.get("mount", "type=secret").startswith("type=secret"):
                # A secret that is not given is absent.
                variables = {"HOME": "/root", **self._arguments}
                self._last.run(["--bind", self._last.root, "/"], variables, "/bin/sh", "-c", step.text)
            case "VOLUME" | "EXPOSE" | "HEALTHCHECK" | "ENTRYPOINT" | "CMD", _:
                self._last.settings[step.verb] = step.text
            case _:
                raise ValueError(f"cannot replay {step}")

    def _words(self, step: Instruction) -> list[str]:
        return step.words(self._arguments | self._last.environment)

    def _begin(self, base: str, name: str = "last") -> None:
        root = self._scratch / f"stage-{name}"
        subprocess.run(["cp", "-aT", stand_in(base, self._scratch), root], check=True)
        self._stages[name], self._arguments = Image(root, size_of(root)), {}

    def _copy(self, stage: str | None, source: str, destination: str) -> None:
        target = self._last.path(destination)
        if stage:
            subprocess.run(["cp", "-aT", self._stages[stage].path(source), target], check=True)
            return
        files = [file for file in context_files(self._checkout) if file.is_relative_to(source)]
        if not files:
            raise ValueError(f"{source} is missing, or .dockerignore leaves it out")
        for file in files:
            copy = target / file.relative_to(source)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(self._checkout / file, copy)
