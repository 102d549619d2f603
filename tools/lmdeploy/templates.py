"""`list`: the names that --chat-template takes."""

from __future__ import annotations

import click

from ...server.text.templates.choice import template_names


@click.command("list", hidden=True)
def list_templates() -> None:
    """List the built-in chat templates. hf stands for the model's own."""
    click.echo("\n".join(template_names()))
