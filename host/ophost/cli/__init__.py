"""The `ophost` command."""

import sys

import typer

from ophost.cli import checkpoints
from ophost.errors import OphostError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)
app.command()(checkpoints.inspect)
app.command()(checkpoints.run)


@app.callback()
def _about() -> None:
    """Inspect and run MXNet checkpoints."""


def main() -> None:
    try:
        app()
    except (OphostError, OSError, ImportError) as error:  # the user's to mend, so no traceback
        print(f"ophost: {error}", *getattr(error, "__notes__", ()), sep="\n", file=sys.stderr)
        sys.exit(1)
