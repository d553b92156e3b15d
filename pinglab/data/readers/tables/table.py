"""A delimited text file, parsed by pandas into columns of numbers or text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from pinglab.data import names
from pinglab.data.options import ReadOptions, format_list, format_option, warn_about
from pinglab.data.readers import fields
from pinglab.data.readers.tables import dialect
from pinglab.data.readers.tables.dialect import MISSING_VALUES, NUMBER, split_line
from pinglab.errors import InputError
from pinglab.io.memory import require_memory

# The header must lie within the first rows, the last of which determine the separator.
_HEAD_ROW_COUNT = 40
_SEPARATOR_ROW_COUNT = 8
_MEMORY_PER_BYTE = 20
_PADDING = "".join(dialect.SEPARATORS.values()) + '"'
# The first two characters of a comment. A spreadsheet's #N/A is not one.
_COMMENT_PREFIXES = ("#", "# ", "##")
_PLAIN_NUMBER = re.compile(r"[-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?")


class Table:
    """The data rows of a file. A column is identified by its index.

    `names` has each column's name or "", `units` the row of units if there is one, `line_numbers`
    each row's line from 1, and `columns` the columns that `ignore_columns` does not list.
    """

    def __init__(self, path: Path, options: ReadOptions) -> None:
        self.path, self.options = path, options
        self._factorized: dict[int, tuple[np.ndarray, np.ndarray]] = {}
        self._locate_rows(_read_lines(path))
        self._parse_rows()
        ignored = {name: self._find_column(name) for name in options.ignore_columns or ()}
        for name in (name for name, column in ignored.items() if column is None):
            warn_about(path, f"ignore_columns lists {name!r}, which is not one of its columns")
        self.columns = sorted(set(range(len(self.names))) - set(ignored.values()))
        if not self.columns:
            raise InputError("ignore_columns lists every column; remove the data columns from it")

    def list_unassigned_columns(self) -> list[int]:
        """List the `columns` that the option `channel_names` does not name."""
        assigned = set(map(names.normalize_name, self.options.channel_names or ())) - {""}
        keys = [*map(names.normalize_name, self.names)]
        return [column for column in self.columns if keys[column] not in assigned]

    def list_candidates(self, role: str, columns: Sequence[int]) -> list[int]:
        """List the `columns` that have a conventional name of `role`."""
        column_names = [self.names[column] for column in columns]
        return [columns[index] for index in names.find_candidates(role, column_names)]

    def select_column(self, role: str, columns: Sequence[int]) -> int | None:
        """Return the column that the option for `role` gives, or the only one named for `role`."""
        if (selector := getattr(self.options, f"{role}_column")) is not None:
            is_absent = role == "label" and selector == "none"
            return None if is_absent else self.require_column(f"{role}_column", selector, columns)
        candidates = self.list_candidates(role, columns)
        numeric = [column for column in candidates if self.has_number(column)]
        # Text beside the numbers, such as a class name or a cell type, only describes them.
        if len(numeric) == 1 and (role != "label" or role in self.names[numeric[0]].casefold()):
            return numeric[0]
        names.require_unambiguous(role, [self.names[column] for column in candidates])
        return candidates[0] if candidates else None

    def require_column(self, option: str, selector: str, columns: Sequence[int] = ()) -> int:
        """As `_find_column`, for the value of `option`."""
        if (column := self._find_column(selector, columns)) is None:
            choices = format_list(["first", "last", *filter(None, self.names)])
            raise InputError(f"{option} = {selector!r} is unknown; choose from: {choices}")
        name, is_position = self.names[column], names.find_name(selector, self.names) is None
        if option != "label_column" and is_position and name and self.names.count(name) == 1:
            raise InputError(
                f"{option} = {selector!r} is a position, which may differ between files; give the "
                f"column's name, as in {format_option(option, name)}"
            )
        return column

    def get_selector(self, column: int) -> str:
        """Return how an option refers to `column`."""
        # pandas writes an unnamed index before columns that may be called 1, 2, ….
        return self.names[column] or (str(column + 1) if column else "first")

    def describe_column(self, column: int) -> str:
        return repr(self.names[column]) if self.names[column] else str(column + 1)

    def is_row_number(self, column: int) -> bool:
        """Whether the column's name is that of row numbers, which pandas and R leave empty."""
        is_unnamed = not any(map(names.normalize_name, self.names[: column + 1]))
        return (self.has_header and is_unnamed) or names.has_role(self.names[column], "row_number")

    def is_identifier(self, column: int) -> bool:
        return bool(self.list_candidates("presentation", [column]))

    def has_number(self, column: int) -> bool:
        return self._is_numeric[column] or any(map(NUMBER.fullmatch, self.factorize(column)[0]))

    def factorize(self, column: int) -> tuple[np.ndarray, np.ndarray]:
        """Return the column's distinct cells as sorted strings, and each row's index into them."""
        if column not in self._factorized:
            values = self._frame[column]
            if values.dtype.kind in "biuf":  # Parsed again, because 1.1 and 1.10 differ as text.
                values = self._read_csv(usecols=[column], dtype=object)[column][self._frame.index]
            codes, distinct = values.factorize()
            stripped = np.array([str(cell).strip() for cell in distinct], object)
            cells, inverse = np.unique(stripped, return_inverse=True)
            self._factorized[column] = cells, inverse[codes]
        return self._factorized[column]

    def read_text(self, column: int, classes: Iterable[str] = ()) -> tuple[np.ndarray, np.ndarray]:
        """As `factorize`, but a missing value is an error unless it is one of `classes`."""
        cells, codes = self.factorize(column)
        allowed = {name.casefold() for name in classes if name}
        is_valid = [cell not in MISSING_VALUES or cell.casefold() in allowed for cell in cells]
        self._require_cells(np.array(is_valid)[codes], column)
        return cells, codes

    def read_numbers(self, column: int) -> np.ndarray:
        """Return the column's values. A cell that is not a plain number is an error."""
        if self._is_numeric[column]:
            return self._frame[column].to_numpy()
        cells, codes = self.factorize(column)
        values = np.array([self.parse_number(cell) for cell in cells])[codes]
        self._require_cells(~np.isnan(values), column)
        return values

    def read_labels(self, column: int) -> np.ndarray:
        """Return each row's class index."""
        classes = {name.casefold() for name in self.options.classes or ()}
        if not classes and self.has_number(column):
            labels = self.read_numbers(column)
        else:
            cells, codes = self.read_text(column, classes)
            # A label written as 2.0 is the class "2", unless `classes` lists it as written.
            class_names = [
                cell if np.isnan(number) or cell.casefold() in classes else f"{number:.15g}"
                for cell, number in zip(cells, map(self.parse_number, cells), strict=True)
            ]
            labels = np.array(class_names)[codes]
        with fields.report_line_numbers(self.line_numbers):
            return fields.to_class_indices(labels, self.options)

    def has_only_integers(self, column: int) -> bool:
        return not np.modf(self.read_numbers(column))[0].any()

    def parse_number(self, cell: str) -> float:
        """Return the value of `cell`, or NaN if it is not a plain number."""
        if self._decimal_mark == ",":
            cell = cell.replace(".", "?").replace(",", ".")
        return float(cell) if _PLAIN_NUMBER.fullmatch(cell) else np.nan

    def warn_about_columns(self, unused: Iterable[int]) -> None:
        """Report the `unused` columns, except those that are unnamed and empty."""
        columns = [
            column
            for column in sorted(unused)
            if self.names[column] or self.has_number(column) or any(self.factorize(column)[0])
        ]
        if columns:
            option = format_option("ignore_columns", ",".join(map(self.get_selector, columns)))
            listed = format_list(map(self.describe_column, columns))
            warn_about(self.path, f"columns not read: {listed}; {option} silences this")

    def _find_column(self, selector: str, columns: Sequence[int] = ()) -> int | None:
        """Resolve a name, a number from 1, or the "first" or "last" of `columns`."""
        if (column := names.find_name(selector, self.names)) is not None:
            return column
        if selector.isdecimal() and 1 <= int(selector) <= len(self.names):
            return int(selector) - 1
        columns = columns or range(len(self.names))
        return {"first": columns[0], "last": columns[-1]}.get(selector.casefold())

    def _locate_rows(self, lines: dict[int, str]) -> None:
        """Separate the header, the units and the data rows from the other `lines`."""
        comments = {
            number: lines.pop(number)
            for number in list(lines)
            if lines[number].lstrip(_PADDING)[:2] in _COMMENT_PREFIXES
            or lines[number].strip(_PADDING) == "#"
        }
        if not lines:
            raise InputError("it has no rows; give one for each image or event")
        sample = list(lines.values())[:_HEAD_ROW_COUNT][-_SEPARATOR_ROW_COUNT:]
        self.separator = dialect.select_separator(sample, self.options)
        if any(line.count('"') % 2 for line in lines.values()):
            lines = self._join_quoted_lines(lines)
        numbers = list(lines)
        rows = [split_line(lines[number], self.separator) for number in numbers[:_HEAD_ROW_COUNT]]
        column_names: list[str] = []
        self.units: list[str] = []
        header_line, start = None, 0
        if (index := dialect.find_header(rows, self.options)) is not None:
            column_names, header_line, start = rows[index], lines[numbers[index]], index + 1
            self._warn_about_lines(numbers[:index], "above the header")
            if start < len(rows) and dialect.is_unit_row(rows[start], self.options):
                self.units, start = rows[start], start + 1
        elif self.options.header is not False:
            leading = [line for number, line in comments.items() if number < numbers[0]]
            column_names = dialect.parse_comment_header(
                leading, self.separator, len(rows[0]), self.options
            )
        self.has_header = bool(column_names)
        self.names = column_names or [""] * max(map(len, rows))
        # Concatenated files, such as those of NEST's threads, repeat the header.
        self.line_numbers = [number for number in numbers[start:] if lines[number] != header_line]
        if not self.line_numbers:
            raise InputError("it has no rows below its header; give one for each image or event")
        skipped = [number for number in numbers[start:] if lines[number] == header_line]
        skipped += [number for number in comments if number > numbers[start]]
        self._warn_about_lines(sorted(skipped), "headers or comments among the rows")
        self._lines = lines

    def _parse_rows(self) -> None:
        separator = self.separator
        padding = separator + " "
        text = "\n".join(self._lines[number].rstrip(padding) for number in self.line_numbers)
        if '""' in text:  # A writer that quotes every cell also quotes the trailing empty ones.
            text = re.sub(f'({re.escape(separator)}"")+$', "", text, flags=re.MULTILINE)
        self._decimal_mark = dialect.select_decimal_mark(
            text, separator, self.line_numbers, self.options
        )
        self._content = text.encode()
        # pandas truncates the first row if it is too long, and raises an error for later rows.
        self._require_row_lengths(self.line_numbers[:1])
        self._frame: Any = self._read_csv()
        if len(self._frame) != len(self.line_numbers):
            raise InputError("a quoted cell runs into the next row; check its quotes")
        self._is_numeric = [dtype.kind in "iuf" for dtype in self._frame.dtypes]
        last = len(self.names) - 1
        if separator == " " and not self._is_numeric[last] and self.has_number(last):
            # Between spaces, a missing value shifts the later cells to the left.
            cells, codes = self.factorize(last)
            self._require_cells((cells != "")[codes], last)

    def filter_rows(self, mask: np.ndarray) -> None:
        self._frame, self._factorized = self._frame[mask], {}
        self.line_numbers = np.array(self.line_numbers)[mask].tolist()

    def _read_csv(self, **arguments: Any) -> Any:
        import pandas as pd

        try:
            return pd.read_csv(
                io.BytesIO(self._content),
                sep=r"\s+" if self.separator == " " else self.separator,
                decimal=self._decimal_mark,
                names=range(len(self.names)),
                index_col=False,
                na_filter=False,
                skipinitialspace=True,
                low_memory=False,
                **arguments,
            )
        except pd.errors.ParserError as error:
            self._require_row_lengths(self.line_numbers)
            raise InputError(f"it is not a table; check its quotes. {error}".strip()) from None

    def _require_cells(self, is_valid: np.ndarray, column: int) -> None:
        """Raise an error that explains the first invalid cell of `column`."""
        if is_valid.all():
            return
        number = self.line_numbers[is_valid.argmin()]
        line, separator = self._lines[number], self.separator
        cells = split_line(line, separator)
        is_short = column >= len(cells) and (
            separator == " " or line.count(separator) < len(self.names) - 1
        )
        if is_short or (len(cells) == 1 and " " in cells[0]):
            raise InputError(
                f"line {number} is short: it has {len(cells)} of {len(self.names)} cells; complete "
                f"it, start it with '# ', or give {format_option('separator', 'space')}"
            )
        cell = cells[column] if column < len(cells) else ""
        location = f"line {number}, column {self.describe_column(column)}"
        hint = f"exclude it with {format_option('ignore_columns', self.get_selector(column))}"
        if cell in MISSING_VALUES:
            problem = f"has a missing value, {cell!r}" if cell else "is empty"
            raise InputError(f"{location} {problem}; fill it in, remove the line, or {hint}")
        if not is_valid[0] and not self.has_header:
            hint += f"; if it is a column name, give {format_option('header', 'true')}"
        raise InputError(
            f"{location}: {cell[:40]!r} is not a plain number; use one decimal mark "
            f"({self._decimal_mark!r}) and no unit or thousands separator, or {hint}"
        )

    def _require_row_lengths(self, line_numbers: Sequence[int]) -> None:
        for number in line_numbers:
            if (count := len(split_line(self._lines[number], self.separator))) > len(self.names):
                raise InputError(
                    f"line {number} has {count} cells, and the table {len(self.names)} columns; "
                    "name every column, including the row names of R or pandas, or correct the "
                    "line. With decimal commas, separate the cells by ';'"
                )

    def _join_quoted_lines(self, lines: dict[int, str]) -> dict[int, str]:
        """Join the lines of each row that has a line break inside a quoted cell."""
        numbers, texts = list(lines), list(lines.values())
        reader = csv.reader(texts, delimiter=self.separator, skipinitialspace=True)
        try:
            bounds = [0, *(reader.line_num for _ in reader)]
        except csv.Error:
            raise InputError(f"a quote above line {numbers[reader.line_num - 1]} is open") from None
        rows = {numbers[start]: " ".join(texts[start:stop]) for start, stop in pairwise(bounds)}
        self._warn_about_lines(sorted(lines.keys() - rows.keys()), "inside a quoted cell")
        return rows

    def _warn_about_lines(self, line_numbers: list[int], reason: str) -> None:
        if line_numbers:
            warn_about(self.path, f"lines not read as rows ({reason}): {format_list(line_numbers)}")


def _read_lines(path: Path) -> dict[int, str]:
    """Return the non-empty lines by their number."""
    require_memory(_MEMORY_PER_BYTE * path.stat().st_size, "reading it", "save it as .npz")
    try:
        text = path.read_text(encoding="utf-8-sig")
    except UnicodeDecodeError:
        text = "\0"
    if "\0" in text:
        raise InputError("it is not UTF-8 text; save it as 'CSV UTF-8'")
    # Spreadsheets may write the Unicode minus sign and no-break spaces.
    lines = text.replace("−", "-").replace("\xa0", " ").split("\n")
    return {number: line for number, line in enumerate(lines, 1) if line.strip(_PADDING)}
