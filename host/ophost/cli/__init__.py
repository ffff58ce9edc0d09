"""The `ophost` command."""

import sys

import typer

from ophost.cli import catalogue, checking, checkpoints, health, quantizing, running, scaffold
from ophost.cli.output import say
from ophost.errors import OphostError

app = typer.Typer(
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,  # plain help, as importing rich's Markdown is slow
)
app.command()(scaffold.new)
app.command()(checking.check)
app.command("list")(catalogue.list_operators)
app.command()(catalogue.show)
app.command()(running.bench)
app.command()(health.doctor)
app.command()(running.warm)
app.command()(checkpoints.inspect)
app.command()(checkpoints.run)
app.command()(quantizing.quantize)


@app.callback()
def _about() -> None:
    """Write, check and examine operators, and run MXNet checkpoints."""


def main() -> None:
    try:
        app()
    except (OphostError, OSError, ImportError, MemoryError) as error:  # the user's to mend
        lines = [f"ophost: {error}", *getattr(error, "__notes__", ())]
        say("\n".join(lines), sys.stderr)
        sys.exit(1)
