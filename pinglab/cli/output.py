"""Results go to standard output. Progress, notes and errors go to standard error."""

import json
import logging
import sys
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import wraps
from typing import Any

import typer

import pinglab
from pinglab.errors import PinglabError

_EXIT_INTERRUPTED = 130


def print_note(message: str) -> None:
    print(message, file=sys.stderr, flush=True)


def format_table(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Format a table for standard output. Its first column names the rows."""
    from rich import box, console, table

    grid = table.Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for index, column in enumerate(columns):
        grid.add_column(column, justify="right" if index else "left", overflow="fold")
    for row in rows:
        grid.add_row(*map(str, row))
    stdout = console.Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    with stdout.capture() as capture:
        stdout.print(grid)
    return capture.get().removesuffix("\n")


def format_rates(spec: "pinglab.Spec", rates_hz: Mapping[str, float]) -> str:
    rows = [(name, spec.population(name).size, f"{hz:.2f}") for name, hz in rates_hz.items()]
    return format_table(["Population", "Cells", "Rate (Hz)"], rows)


def print_result(result: object, as_json: bool, *blocks: str) -> None:
    """Print a command's `result` as JSON, or else the lines and tables in `blocks`."""
    print(json.dumps(result, indent=2, default=str) if as_json else "\n".join(blocks), flush=True)


def handle_cli_errors(command: Callable[..., None]) -> Callable[..., None]:
    """Wrap `command` to print its log records, warnings and expected errors as plain lines."""

    @wraps(command)
    def run_command(*args: Any, **kwargs: Any) -> None:
        # With the root logger's handlers cut off, `pinglab.io.logs` prints every record.
        logger = logging.getLogger("pinglab")
        propagate, logger.propagate = logger.propagate, False
        try:
            with warnings.catch_warnings():
                warnings.showwarning = lambda message, *_, **__: print_note(f"Warning: {message}")
                command(*args, **kwargs)
        except BrokenPipeError:
            raise  # Typer exits silently, as `| head` expects.
        except KeyboardInterrupt as error:
            print_note(" ".join(["Interrupted.", *getattr(error, "__notes__", [])]))
            raise typer.Exit(_EXIT_INTERRUPTED) from None
        except (PinglabError, OSError, MemoryError) as error:
            notes = getattr(error, "__notes__", [])
            print_note("\n".join([f"Error: {_describe_error(error)}", *notes]))
            raise typer.Exit(1) from None
        finally:
            logger.propagate = propagate

    return run_command


def _describe_error(error: Exception) -> str:
    if isinstance(error, MemoryError):
        return "out of memory; use a smaller batch, network or duration"
    if isinstance(error, OSError) and error.strerror:
        return f"{error.filename}: {error.strerror}" if error.filename else error.strerror
    return str(error)
