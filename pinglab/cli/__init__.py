"""The command line. Each command imports what it needs when it runs, so that help is instant."""

from typing import Annotated

import typer

from pinglab import __version__
from pinglab.cli import experiments, networks, training
from pinglab.cli.output import handle_cli_errors

app = typer.Typer(
    add_completion=False,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    # Rich would parse the brackets in users' text as markup.
    rich_markup_mode=None,
)
for _command in (
    training.train,
    networks.validate,
    training.evaluate,
    networks.simulate,
    networks.spec,
    experiments.sweep,
    experiments.reproduce,
):
    app.command()(handle_cli_errors(_command))


@app.callback(invoke_without_command=True)
def _handle_global_options(
    version: Annotated[bool, typer.Option("--version", help="Show the version.")] = False,
) -> None:
    """Simulate, validate and train conductance-based E-I spiking networks."""
    if version:
        print(f"pinglab {__version__}")
        raise typer.Exit


def main() -> None:
    app(prog_name="pinglab")
