"""Build a data set from named arrays or columns, whatever the source's format."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np

from pinglab.arguments.arrays import ElementError, require_all, to_real_array
from pinglab.data import images, names
from pinglab.data.events import EventDataset, validate_events
from pinglab.data.images import PIXEL_SCALE, Dataset
from pinglab.data.labelled import Labelled, copy_dataset, index_classes
from pinglab.data.options import ReadOptions, TimeUnit, format_list, format_option
from pinglab.errors import InputError

MAX_PRESENTATIONS = 1_000_000


class RawImages(NamedTuple):
    """Images as a source stores them, before they have a scale and a channel order."""

    values: np.ndarray
    labels: np.ndarray | None  # class indices
    channel_names: tuple[str, ...] | None = None
    line_numbers: Sequence[int] = ()  # of each image, in a text file


class ArraySelector:
    """Selects the array for each role among those of an .npz file or a structured array."""

    def __init__(self, name_by_key: Mapping[str, str], options: ReadOptions) -> None:
        ignored = set(map(names.normalize_name, options.ignore_columns or ()))
        self._name_by_key = {
            key: name
            for key, name in name_by_key.items()
            if ignored.isdisjoint(map(names.normalize_name, [key, name]))
        }
        self._options = options
        self.unused_keys = list(self._name_by_key)

    def select_key(self, role: str) -> str | None:
        """Return the key that an option gives for `role`, or else the one named for it."""
        keys, array_names = list(self._name_by_key), list(self._name_by_key.values())
        requested = getattr(self._options, names.OPTION_BY_ROLE.get(role, ""), None)
        selectors = [requested] if isinstance(requested, str) else requested or ()
        # A run's options may name the columns of a file in another format.
        matches = [names.find_name(selector, array_names) for selector in selectors]
        indices = [index for index in matches if index is not None]
        if requested not in ((), "none"):
            indices = indices or names.find_candidates(role, array_names)
        names.require_unambiguous(role, [array_names[index] for index in indices])
        selected = keys[indices[0]] if indices else None
        self.unused_keys = [key for key in self.unused_keys if key != selected]
        return selected


@contextmanager
def report_line_numbers(line_numbers: Sequence[int]) -> Iterator[None]:
    """Replace the array index in an error by that row's line number, if there are any."""
    try:
        yield
    except ElementError as error:
        if not line_numbers:
            raise
        line_number = line_numbers[error.index[0]]
        raise InputError(f"line {line_number}: {error.message_without_index}") from None


def to_class_indices(labels: np.ndarray, options: ReadOptions) -> np.ndarray:
    """Convert a source's labels, which are numbers or names, to output indices."""
    if labels.ndim == 2 and labels.shape[1] == 1:
        labels = labels[:, 0]
    if options.classes is None and labels.dtype.kind not in "SU":
        return to_indices(labels, "labels")
    if labels.dtype.kind == "f":
        labels = np.strings.mod("%.15g", labels)
    elif labels.dtype.kind == "S":
        labels = np.strings.decode(labels, errors="replace")
    if options.classes is None:
        # Numbering them here could give a test file other indices than the training file.
        classes = format_list(np.unique(labels), limit=30, separator=",")
        raise InputError(f"the labels are names; give {format_option('classes', classes)}")
    return index_classes(labels, options.classes)


def to_indices(values: Any, field: str) -> np.ndarray:
    numbers = to_real_array(values, field).astype(np.float64)
    is_valid = (numbers >= 0) & (numbers < 2**31) & (numbers == np.floor(numbers))
    require_all(is_valid, np.asarray(values), field, "must be an integer, from 0")
    return numbers.astype(np.int64)


def build_images(raw: RawImages, options: ReadOptions) -> tuple[Dataset, ReadOptions]:
    """Return the data set, and `options` with its scale and channel names for the other splits."""
    options.require_unset(["time_unit", "repeats", "late", "sensor_size"], "intensities")
    values = to_real_array(raw.values, "intensities")
    known_scale = options.full_scale or options.training_scale
    with report_line_numbers(raw.line_numbers):
        is_valid = np.isfinite(values) & (values >= 0)
        require_all(is_valid, values, "intensities", "must be finite, and 0 or more")
        source_scale = known_scale or images.infer_scale(values, "intensities")
        rescale = images.divide_by_scale if options.full_scale else images.apply_training_scale
        values = rescale(values, source_scale, "intensities")
    options = options.replace(training_scale=source_scale)
    if options.channel_names is None:
        options = options.replace(channel_names=raw.channel_names)
    dataset = Dataset(
        values,
        np.zeros(values.shape[:1], np.int64) if raw.labels is None else raw.labels,
        full_scale=PIXEL_SCALE if values.dtype == np.uint8 else None,
        channel_names=raw.channel_names if options.channel_names else None,
    )
    dataset = copy_dataset(
        dataset,
        classes=None if raw.labels is None else options.classes or (),
        _source_scale=source_scale,
        _is_scale_inferred=not known_scale,
    )
    return dataset.conform_to(options), options


def build_dataset(raw: RawImages | Labelled, options: ReadOptions) -> tuple[Labelled, ReadOptions]:
    return build_images(raw, options) if isinstance(raw, RawImages) else (raw, options)


def build_events(
    times: Any,
    channels: Any,
    labels: np.ndarray | None,
    time_unit: TimeUnit,
    options: ReadOptions,
    presentation_names: Sequence[str] | None = None,
) -> EventDataset:
    """Build a data set from an array of times and one of channels for each presentation."""
    options.require_unset(["full_scale"], "spike events")
    dataset = EventDataset(
        times,
        channels,
        np.zeros(len(times), np.int64) if labels is None else labels,
        time_unit=time_unit,
        n_channels=options.n_channels or 0,
        repeats=options.repeats,
        late=options.late,
        names=presentation_names,
    )
    return dataset if labels is None else copy_dataset(dataset, classes=options.classes or ())


def group_events(
    times: Any, channels: Any, rows: np.ndarray, presentation_count: int, options: ReadOptions
) -> tuple[list[np.ndarray], list[np.ndarray]]:
    """Group flat arrays of events by `rows`, which holds each event's presentation index."""
    require_presentation_count(presentation_count)
    times, channels = validate_events(times, channels, options.n_channels or 0)
    if rows.shape != times.shape:
        raise InputError(
            f"presentations has shape {list(rows.shape)}; give one for each of {len(times)} times"
        )
    hint = f"must be a row of the {presentation_count} labels, from 0"
    require_all(rows < presentation_count, rows, "presentations", hint)
    order = np.argsort(rows, kind="stable")
    stops = np.cumsum(np.bincount(rows, minlength=presentation_count))[:-1]
    return np.split(times[order], stops), np.split(channels[order], stops)


def require_presentation_count(count: int) -> None:
    if not 1 <= count <= MAX_PRESENTATIONS:
        raise InputError(f"it has {count:,} presentations; give from 1 to {MAX_PRESENTATIONS:,}")
