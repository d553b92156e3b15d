"""Interpret a table as one row per image, or one row per spike event."""

import re
from decimal import Decimal
from pathlib import Path

import numpy as np

from pinglab.arguments.arrays import require_all
from pinglab.data.events import EventDataset
from pinglab.data.names import find_name, has_role, require_unambiguous, resolve_time_unit
from pinglab.data.options import ReadOptions, format_list, format_option, warn_about
from pinglab.data.readers.fields import RawImages, build_events, group_events, report_line_numbers
from pinglab.data.readers.tables.dialect import MISSING_VALUES, NUMBER
from pinglab.data.readers.tables.table import Table
from pinglab.errors import InputError

# Text that is a channel's value and not a note: a boolean, or a number with a unit.
_VALUE = re.compile(r"true|false|yes|no|[tfyn]|[-+]?[\d.,]+ ?(%|[^\W\d]{1,3})", re.IGNORECASE)


def read_table(path: Path, options: ReadOptions, need_labels: bool) -> RawImages | EventDataset:
    table = Table(path, options)
    if table.has_header:
        names = [table.names[column] for column in table.list_unassigned_columns()]
        has_events = any(has_role(name, "time") or has_role(name, "channel") for name in names)
    else:
        has_events = options.time_unit is not None or path.suffix.lower() == ".gdf"
    if has_events or options.time_column or options.channel_column:
        return _read_events(table, need_labels)
    return _read_images(table, need_labels)


def _read_images(table: Table, need_labels: bool) -> RawImages:
    unassigned = table.list_unassigned_columns()
    unused = {
        column
        for column in unassigned
        if (table.is_row_number(column) or table.is_identifier(column))
        and table.names[column] != table.options.label_column
    }
    columns = [column for column in table.columns if column not in unused]
    unassigned = [column for column in unassigned if column not in unused]
    label_column = _select_label_column(table, columns, unassigned, need_labels)
    # A second label column would leak the labels into the input.
    unused |= {
        column
        for column in unassigned
        if column != label_column
        and (has_role(table.names[column], "label") or _is_notes(table, column))
    }
    channels = [column for column in columns if column != label_column and column not in unused]
    if not channels:
        raise InputError("it has no column of intensities; add one for each channel")
    arrays = [table.read_numbers(column) for column in channels]
    first = channels[0]
    if first == columns[0] and first in unassigned and table.options.ignore_columns is None:
        steps = np.diff(arrays[0].astype(np.float64))
        if len(steps) > 1 and arrays[0][0] in (0, 1) and (steps == 1).all():
            option = format_option("ignore_columns", table.get_selector(first))
            raise InputError(
                f"column {table.describe_column(first)} counts the rows, so it may not be a "
                f"channel; give {option} or ignore_columns=none"
            )
    # uint8 takes an eighth of the memory. Zeros and ones are intensities, and stay float64.
    is_uint8 = all(array.dtype.kind == "i" and array.min() >= 0 for array in arrays) and (
        1 < max(array.max() for array in arrays) <= np.iinfo(np.uint8).max
    )
    labels = None if label_column is None else table.read_labels(label_column)
    table.warn_about_columns(unused)
    names = tuple(table.names[column] for column in channels) if table.has_header else None
    values = np.array(arrays, np.uint8 if is_uint8 else np.float64).T
    return RawImages(values, labels, names, table.line_numbers)


def _is_notes(table: Table, column: int) -> bool:
    """Whether the column is text or a spacer, and not a channel with invalid values."""
    if has_role(table.names[column], "notes"):
        return not all(map(NUMBER.fullmatch, table.factorize(column)[0]))
    if table.has_number(column):
        return False
    cells = set(table.factorize(column)[0])
    is_spacer = cells == {""} and not table.names[column]
    return is_spacer or not all(map(_VALUE.fullmatch, cells - MISSING_VALUES))


def _select_label_column(
    table: Table, columns: list[int], unassigned: list[int], need_labels: bool
) -> int | None:
    if table.options.label_column == "none":
        if need_labels:
            raise InputError("label_column = 'none', but labels are needed; give their column")
        return None
    if unassigned and (column := table.select_column("label", unassigned)) is not None:
        return column
    is_pair = not table.has_header and len(columns) == 2 and all(map(table.has_number, columns))
    if is_pair and len(table.line_numbers) > 1:
        raise InputError(
            "its two unnamed columns may be spike events or one-channel images; for events give "
            f"{format_option('time_unit', 'ms')}, and for images label_column=first, last or none"
        )
    if not unassigned or len(columns) == table.options.n_channels:
        if need_labels:
            raise InputError(f"it has {len(columns)} columns of inputs; add a column of labels")
        return None
    # Unnamed labels are at one end: the only one with text, or else the only one with integers.
    ends = sorted({unassigned[0], unassigned[-1]})
    numeric = [column for column in ends if table.has_number(column)]
    candidates = [
        column
        for column in ends
        if column not in numeric and not has_role(table.names[column], "notes")
    ] or [column for column in numeric if table.has_only_integers(column)]
    if len(candidates) != 1:
        raise InputError(
            f"no column is called label, and {'either' if candidates else 'neither'} end could "
            f"hold labels; give {format_option('label_column', 'first')}, last, none or a name. "
            "Spike events need a header, such as presentation,label,time_ms,channel"
        )
    return candidates[0]


def _read_events(table: Table, need_labels: bool) -> EventDataset:
    options, columns = table.options, _select_population(table)
    time_column, channel_column = _select_time_and_channel(table, columns)
    time_name = table.names[time_column] or f"column {time_column + 1}"
    time_name = " ".join([time_name, *table.units[time_column : time_column + 1]]).strip(" -")
    time_unit = resolve_time_unit(time_name, options)
    times = table.read_numbers(time_column).astype(np.float64)
    channels = table.read_numbers(channel_column).astype(np.float64)
    label_column = table.select_column("label", columns)
    if label_column is None and need_labels:
        option = format_option("label_column", "NAME")
        raise InputError(f"it has no column called label; add one, or give {option}")

    unused = sorted(set(columns).difference([time_column, channel_column, label_column]))
    key_columns = _select_presentation_columns(table, unused, times)
    unused = [column for column in unused if column not in key_columns]
    presentation_names, presentations = _identify_presentations(table, key_columns)
    _, first_rows = np.unique(presentations, return_index=True)
    for column in unused:
        _require_ignorable(table, column, key_columns, first_rows[presentations])

    labels = None
    with report_line_numbers(table.line_numbers):
        if label_column is not None:
            row_labels = table.read_labels(label_column)
            labels = row_labels[first_rows]
            hint = (
                "differs within one presentation; give the columns that identify a presentation "
                f"with {format_option('presentation_columns', 'A,B')}"
            )
            written = np.array(options.classes)[row_labels] if options.classes else row_labels
            require_all(row_labels == labels[presentations], written, "label", hint)
        events = group_events(times, channels, presentations, len(first_rows), options)
    table.warn_about_columns(unused)
    return build_events(*events, labels, time_unit, options, presentation_names)


def _select_population(table: Table) -> list[int]:
    """Keep one population's rows, since SONATA numbers each from 0. Return the other columns."""
    column = find_name("population", table.names)
    assigned = [table.options.label_column, *(table.options.presentation_columns or ())]
    if column is None or column not in table.columns or table.names[column] in assigned:
        return table.columns
    populations, codes = table.factorize(column)
    choices = format_list(populations)
    if (requested := table.options.population) is not None:
        if requested not in populations:
            raise InputError(f"population = {requested!r} is unknown; choose from: {choices}")
        table.filter_rows((populations == requested)[codes])
    elif len(populations) > 1:
        raise InputError(
            f"it has several populations, {choices}, whose nodes may be numbered separately; "
            f"choose one with {format_option('population', populations[0])}, or pool them with "
            "ignore_columns=population"
        )
    return [other for other in table.columns if other != column]


def _select_time_and_channel(table: Table, columns: list[int]) -> tuple[int, int]:
    time, channel = table.select_column("time", columns), table.select_column("channel", columns)
    if not table.has_header and len(columns) == 2:
        # Channels are integers. NEST's .gdf has them first, so its times may be integers too.
        pairs = [pair for pair in (columns[::-1], columns) if table.has_only_integers(pair[1])]
        pairs = [pair for pair in pairs if time in (None, pair[0]) and channel in (None, pair[1])]
        if len(pairs) == 1 or (pairs and table.path.suffix.lower() == ".gdf"):
            time, channel = pairs[0]
    if time is None or channel is None or time == channel:
        role = "time" if time is None else "channel"
        option = format_option(f"{role}_column", "NAME" if table.has_header else "last")
        raise InputError(
            f"it has no {role} column among {format_list(map(table.describe_column, columns))}; "
            f"name the columns time_ms (or time_s, time_us) and channel, or give {option}. For "
            "intensities, list the channels in channel_names, or the others in ignore_columns"
        )
    return time, channel


def _select_presentation_columns(table: Table, columns: list[int], times: np.ndarray) -> list[int]:
    if (selectors := table.options.presentation_columns) is not None:
        return [table.require_column("presentation_columns", selector) for selector in selectors]
    candidates = table.list_candidates("presentation", columns)
    # `sample` and `id` may instead be a sample index or a row number, which has only one time.
    plausible = [
        column
        for column in candidates
        if has_role(table.names[column], "trial") or _has_several_times(table, column, times)
    ]
    if candidates and not plausible and len(times) > 1:
        name = table.names[candidates[0]]
        raise InputError(
            f"each value of column {name!r} has one event time, so it may number the events and "
            f"not the presentations; give {format_option('presentation_columns', name)} or "
            f"ignore_columns={name}"
        )
    require_unambiguous("presentation", [table.names[column] for column in plausible])
    return plausible


def _has_several_times(table: Table, column: int, times: np.ndarray) -> bool:
    _, codes = table.factorize(column)
    _, first_rows = np.unique(codes, return_index=True)
    return bool((times != times[first_rows][codes]).any())


def _identify_presentations(table: Table, columns: list[int]) -> tuple[list[str], np.ndarray]:
    """Return the sorted presentation names, and each row's index into them."""
    identifiers = np.array([""], object)
    presentations = np.zeros(len(table.line_numbers), np.int64)
    for column in columns:
        cells, ranks = _rank_identifiers(table, column)
        keys, presentations = np.unique(presentations * len(cells) + ranks, return_inverse=True)
        identifiers = identifiers[keys // len(cells)] + "/" + cells[keys % len(cells)]
    return [identifier[1:] or "0" for identifier in identifiers], presentations


def _rank_identifiers(table: Table, column: int) -> tuple[np.ndarray, np.ndarray]:
    """As `Table.read_text`, but in numerical order if every identifier is a number."""
    cells, codes = table.read_text(column)
    if not all(np.isfinite(table.parse_number(cell)) for cell in cells):
        return cells, codes
    values = np.array([Decimal(cell.replace(",", ".")) for cell in cells])
    order = np.argsort(values, kind="stable")
    for index in np.flatnonzero(values[order][1:] == values[order][:-1])[:1]:
        first, second = cells[order[index : index + 2]]
        message = f"{first!r} and {second!r} in column {table.describe_column(column)} differ"
        warn_about(table.path, f"identifiers are text, so {message}")
    return cells[order], np.argsort(order)[codes]


def _require_ignorable(
    table: Table, column: int, key_columns: list[int], first_rows: np.ndarray
) -> None:
    """Reject an unused column that may hold a trace, or subdivide presentations or channels.

    `first_rows` has, for each row, the first row of its presentation.
    """
    name, (cells, codes) = table.get_selector(column), table.factorize(column)
    is_constant, is_unique = (codes == codes[first_rows]).all(), len(cells) == len(codes)
    if table.has_number(column):
        is_ignorable = table.is_row_number(column) or (is_unique and table.is_identifier(column))
    else:
        is_sparse = 2 * (cells == "")[codes].sum() >= len(codes)
        is_ignorable = is_constant or is_sparse or (is_unique and len(codes) > 2)
    is_ignorable = is_ignorable and not has_role(name, "channel")
    if is_ignorable or has_role(name, "notes") or (is_constant and key_columns):
        return
    keys = ",".join([name, *map(table.get_selector, key_columns)])
    raise InputError(
        f"column {table.describe_column(column)} {'is numeric' if is_constant else 'varies'}, so "
        "it may hold samples of a trace, or separate presentations or channels; give "
        f"{format_option('presentation_columns', keys)}, or if every row is a spike, "
        f"ignore_columns={name}"
    )
