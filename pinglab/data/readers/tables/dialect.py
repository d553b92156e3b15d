"""The separator, the header and the decimal mark of a delimited text file.

Each follows from a fixed rule or from an option. An ambiguous file is an error.
"""

import csv
import re
from collections import Counter
from collections.abc import Iterator
from itertools import chain

from pinglab.data.names import TIME_UNIT_PATTERN, find_candidates, has_role, normalize_name
from pinglab.data.options import ReadOptions, format_list, format_option
from pinglab.errors import InputError

# In order of precedence. The comma is late because the others' files may hold decimal commas.
SEPARATORS = {"tab": "\t", "semicolon": ";", "bar": "|", "comma": ",", "space": " "}
MISSING_VALUES = frozenset({"", "NA", "N/A", "n/a", "#N/A", "NaN", "nan", "NULL", "null", "<NA>"})
NUMBER = re.compile(r"[-+]?[.,]?\d[\d.,]*(?:[eE][-+]?\d+)?")
_UNIT = re.compile(rf"|-|{TIME_UNIT_PATTERN}|[mnpuμ]?[av]|k?hz|%|a\.u\.|[(\[].*[)\]]")
_COMMENT_SEPARATOR = re.compile(r"\s*[,;]\s*|\s+(?![\s(\[])")
_GROUPED_THOUSANDS = re.compile(r"-?[1-9]\d{0,2}([.,]\d{3})+")


def split_line(line: str, separator: str) -> list[str]:
    """Return the cells of `line`, without trailing empty cells."""
    if separator == " ":
        line = line.replace("\t", " ")
    try:
        cells = next(csv.reader([line.strip(" ")], delimiter=separator, skipinitialspace=True))
    except csv.Error:
        cells = [line]  # A wide row under the wrong separator exceeds the cell size limit.
    cells = [cell.strip() for cell in cells]
    while cells and not cells[-1]:
        cells.pop()
    return cells


def select_separator(lines: list[str], options: ReadOptions) -> str:
    """Return the first of `SEPARATORS` that isolates a number in most numeric `lines`."""
    if options.separator:
        return SEPARATORS[options.separator]
    line_counts = {
        separator: sum(
            len(cells := split_line(line, separator)) > 1 and _has_number(cells) for line in lines
        )
        for separator in SEPARATORS.values()
    }
    for separator, line_count in line_counts.items():
        if 2 * line_count > max(line_counts.values()):
            return separator
    raise InputError(
        "it has no rows of two or more cells with a number; give a row for each image or event, "
        "with its cells separated by commas, semicolons or tabs"
    )


def find_header(rows: list[list[str]], options: ReadOptions) -> int | None:
    """Return the header's index in `rows`. Only shorter rows or text may lie above it."""
    if options.header is False:
        return None
    widths = Counter(len(cells) for cells in reversed(rows) if _has_number(cells))
    width = widths.most_common(1)[0][0] if widths else 0
    classes = {name.casefold() for name in options.classes or ()}
    text_index = short_index = None
    for index, cells in enumerate(rows):
        words = [cell for cell in cells if cell and not NUMBER.fullmatch(cell)]
        if _has_role_name([word for word in words if word.casefold() not in classes], options):
            if len(cells) >= width:
                return index
            short_index = index if len(cells) > 1 else short_index
        if len(cells) < width:
            continue
        is_data = any(word in MISSING_VALUES or word.casefold() in classes for word in words)
        if not is_data and not _has_number(cells):
            text_index = index if text_index is None else text_index
            continue
        has_header = text_index is not None or short_index is not None
        if not has_header and (options.header or (not is_data and _is_numbered_header(cells))):
            return index
        break
    # The rows below a short header are then reported as too long.
    return short_index if text_index is None else text_index


def parse_comment_header(
    comments: list[str], separator: str, width: int, options: ReadOptions
) -> list[str]:
    """Return the column names in the leading `comments`, as `numpy.savetxt` writes them, or []."""
    texts = [comment.lstrip("# ").strip() for comment in reversed(comments)]
    for text in texts:
        # `savetxt` does not apply its delimiter to the header.
        for names in (split_line(text, separator), _COMMENT_SEPARATOR.split(text)):
            if len(names) == width and _has_role_name(names, options):
                return names
    # Other names only give the order of the channels, and two columns hold one channel.
    names = split_line(texts[0], separator) if texts else []
    return names if len(names) == width > 2 and not _has_number(names) else []


def is_unit_row(cells: list[str], options: ReadOptions) -> bool:
    has_class = not set(cells).isdisjoint(options.classes or ())
    return not has_class and all(_UNIT.fullmatch(cell.casefold()) for cell in cells)


def select_decimal_mark(
    text: str, separator: str, line_numbers: list[int], options: ReadOptions
) -> str:
    """Return the decimal mark of `text`. A 1,234 or 1.234 that may be 1234 is an error."""
    if options.decimal:
        return {"point": ".", "comma": ","}[options.decimal]
    for mark, name in ((",", "comma"), (".", "point")):
        if mark == "." and separator != ";":
            break
        matches = _find_marked_numbers(text, separator, mark)
        if (first := next(matches, None)) is None:
            continue
        if all(_GROUPED_THOUSANDS.fullmatch(match[1]) for match in chain([first], matches)):
            line_number = line_numbers[text.count("\n", 0, first.start(1))]
            raise InputError(
                f"line {line_number}: {first[1]!r} may be a decimal or have a thousands "
                f"separator; remove the separators, or give {format_option('decimal', name)}"
            )
        return mark
    return "."


def _find_marked_numbers(text: str, separator: str, mark: str) -> Iterator[re.Match[str]]:
    """Find the cells that are numbers and contain `mark`."""
    # The full pattern is slow, so two quick searches first rule out most files.
    is_quoted = mark == separator
    if (is_quoted and '"' not in text) or not re.search(rf"{re.escape(mark)}\d", text):
        return iter(())
    boundary = f"[^{re.escape(separator)}\n]"
    number = rf"[-+]?[\d.]*{re.escape(mark)}\d[\d{mark}]*(?:[eE][-+]?\d+)?"
    cell = f'"({number})"' if is_quoted else f'(?<!{boundary}) *"?({number})"?'
    return re.finditer(f"{cell} *(?!{boundary})", text)


def _has_number(cells: list[str]) -> bool:
    return any(map(NUMBER.fullmatch, cells))


def _has_role_name(words: list[str], options: ReadOptions) -> bool:
    """Whether `words` name the labels, both columns of events, or a column in the options."""
    requested = (options.label_column, options.time_column, options.channel_column)
    requested_names = {normalize_name(name) for name in requested if name} - {"none"}
    return any(
        has_role(word, "label") or (normalize_name(word) in requested_names)
        for word in words
        if not NUMBER.fullmatch(word)
    ) or bool(find_candidates("time", words) and find_candidates("channel", words))


def _is_numbered_header(cells: list[str]) -> bool:
    """Whether `cells` are column numbers, as pandas writes. An ambiguous row is an error."""
    numbers = [cell for cell in cells if NUMBER.fullmatch(cell)]
    words = [cell for cell in cells if not NUMBER.fullmatch(cell)]
    ranges = (set(map(str, range(start, start + len(numbers)))) for start in (0, 1))
    if len(numbers) < 2 or set(numbers) not in ranges:
        return False
    if cells[0] == "" or find_candidates("label", words) or find_candidates("row_number", words):
        return True
    raise InputError(
        f"its first row, {format_list(cells)}, may be numbered column names or data; give "
        f"{format_option('header', 'true')} or header=false"
    )
