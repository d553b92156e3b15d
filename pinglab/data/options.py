"""Reading options, and the messages that refer to them."""

import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from numbers import Real
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import BeforeValidator, ValidationInfo, field_validator

from pinglab.arguments.frozen import Frozen, Positive
from pinglab.errors import InputError
from pinglab.spec.populations import Size

MS_PER_UNIT = {"s": 1000.0, "ms": 1.0, "us": 0.001}
TimeUnit = Literal["s", "ms", "us"]
Repeats = Literal["refuse", "defer", "merge"]
Late = Literal["refuse", "drop"]
# The options that only a text file or an .npz file can use.
TABLE_FIELDS = frozenset(
    {"label_column", "presentation_columns", "population", "header", "separator", "decimal"}
)
# The options to which any other split conforms, even if it is already read.
TRAINING_FIELDS = frozenset({"classes", "channel_names", "training_scale"})
_COMMA_SEPARATED = BeforeValidator(lambda text: text.split(",") if isinstance(text, str) else text)
_PACKAGE_DIRECTORY = str(Path(__file__).parents[1])


class DataWarning(UserWarning):
    """A reader skipped the line, column, array or file that the message names."""


class ReadOptions(Frozen):
    """How to read a data source. On the command line each field is `--read KEY=VALUE`.

    A column is given by its name, its number from 1, "first" or "last". A list is a sequence or a
    comma-separated string, in which "none" is the empty list. Invalid values raise `InputError`.

    Attributes
    ----------
    classes
        The labels as written, in the order of the outputs.
    label_column, time_column, channel_column, presentation_columns, ignore_columns
        The columns or arrays of each role. By default they are found by name.
    population
        Read only the rows that have this value in their `population` column.
    header, separator, decimal
        The dialect of a text file.
    full_scale, training_scale
        The value that represents an intensity of 1. `full_scale` overrides `training_scale`.
    time_unit, repeats, late, n_channels
        As in `EventDataset`.
    sensor_size
        An event camera's width, height and number of polarities.
    channel_names
        The intensity columns, in the order of the inputs.
    """

    classes: tuple[str, ...] | None = None
    label_column: str | None = None
    time_column: str | None = None
    channel_column: str | None = None
    presentation_columns: tuple[str, ...] | None = None
    ignore_columns: tuple[str, ...] | None = None
    population: str | None = None
    header: bool | None = None
    separator: Literal["tab", "semicolon", "bar", "comma", "space"] | None = None
    decimal: Literal["point", "comma"] | None = None
    full_scale: Positive | None = None
    time_unit: TimeUnit | None = None
    repeats: Repeats = "refuse"
    late: Late = "refuse"
    n_channels: Size | None = None
    sensor_size: Annotated[tuple[Size, Size, Size], _COMMA_SEPARATED] | None = None
    channel_names: tuple[str, ...] | None = None
    training_scale: Positive | None = None

    @field_validator(
        "classes", "presentation_columns", "ignore_columns", "channel_names", mode="before"
    )
    @classmethod
    def _parse_names(cls, value: Any, info: ValidationInfo) -> Any:
        is_classes = info.field_name == "classes"
        if isinstance(value, str):
            value = [] if value == "none" and not is_classes else value.split(",")
        if not isinstance(value, Iterable):
            return value
        names = list(value)
        if not all(isinstance(name, str | Real | np.bool_) for name in names):
            raise ValueError("must be a list of strings or numbers")
        names = [str(name).strip() for name in names]
        if is_classes and len({name.casefold() for name in names}) < len(names):
            raise ValueError("must name each class once")
        return names

    def require_unset(self, fields: Iterable[str], content: str) -> None:
        """Raise `InputError` if any of `fields` is set, since they do not apply to `content`."""
        for field, value in self.model_dump(include=set(fields), exclude_defaults=True).items():
            raise InputError(f"{field} = {value!r} does nothing for {content}; remove it")


# The options that have no effect on a data set that is already read.
PARSING_FIELDS = ReadOptions.model_fields.keys() - {"n_channels", *TRAINING_FIELDS}


def format_option(field: str, value: object) -> str:
    """Format an option for the command line and for Python."""
    return f"--read {field}={value} (in Python, {field}={value!r})"


def format_list(values: Iterable[object], limit: int = 12, separator: str = ", ") -> str:
    """Join the first `limit` of `values`."""
    texts = [*map(str, values)]
    return separator.join([*texts[:limit], "…"] if len(texts) > limit else texts)


@contextmanager
def prefix_errors(source: object) -> Iterator[None]:
    """Start the message of any `InputError` with the file or split that caused it."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{source}: {error}") from None


def warn_about(source: object, message: str) -> None:
    """Issue a `DataWarning` about a file or directory, attributed to the caller of pinglab."""
    warnings.warn(f"{source}: {message}", DataWarning, skip_file_prefixes=(_PACKAGE_DIRECTORY,))
