"""A group of commands, each imported only on first use."""

from __future__ import annotations

import importlib
from collections.abc import Mapping
from typing import Any

import click


class LazyGroup(click.Group):
    def __init__(self, *arguments: Any, table: Mapping[str, str], **settings: Any) -> None:
        """`table` gives "module:attribute" for each name, with the module's path from this package."""
        super().__init__(*arguments, **settings)
        self._table = table

    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(self._table)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in self._table:
            return None
        module, attribute = self._table[cmd_name].split(":")
        command: click.Command = getattr(importlib.import_module(f".{module}", __package__), attribute)
        return command
