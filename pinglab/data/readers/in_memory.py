"""In-memory data sets: torch's and tonic's (input, label) pairs, and Neo's spike trains."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any

import numpy as np

from pinglab.arguments.arrays import require_all, to_numpy, to_real_array
from pinglab.data.events import EventDataset
from pinglab.data.names import resolve_time_unit
from pinglab.data.options import TABLE_FIELDS, ReadOptions, format_list, format_option, warn_about
from pinglab.data.readers import fields
from pinglab.errors import InputError
from pinglab.io.memory import require_memory

# The list of items, their stack, and the data set's copy.
_COPY_COUNT = 3
# Subtracting `t_start` leaves a rounding error, which must not move a spike to an earlier step.
_TIME_DECIMALS_MS = 7


def read_items(
    source: Any, options: ReadOptions, need_labels: bool
) -> fields.RawImages | EventDataset:
    """Read every item once, so a random transform is drawn once."""
    options.require_unset(TABLE_FIELDS, "a data set in memory")
    inputs: list[Any] = []
    labels = []
    for row, item in enumerate(islice(_iterate_items(source), fields.MAX_PRESENTATIONS + 1)):
        values, label = _split_item(item, row, need_labels)
        if _get_spike_trains(values) is None:
            # Copied, because a data set may reuse one buffer.
            is_structured = _is_structured_array(values)
            values = (values if is_structured else to_real_array(values, f"data[{row}][0]")).copy()
            if row & (row - 1) == 0:  # At powers of 2, because a stream has no length.
                is_sized = isinstance(source, Sized) and item is not source
                item_count = len(source) if is_sized else 2 * row
                require_memory(_COPY_COUNT * item_count * values.nbytes, "the data", "use a subset")
        inputs.append(values)
        labels.append(label)
    fields.require_presentation_count(len(inputs))
    if 0 < labels.count(None) < len(labels):
        raise InputError(f"data[{labels.index(None)}] has no label; give every item one, or none")
    indices = None if None in labels else fields.to_class_indices(np.array(labels), options)
    if _is_structured_array(inputs[0]):
        return _read_structured_arrays(inputs, indices, options, source)
    if _get_spike_trains(inputs[0]) is not None:
        return _read_spike_trains(inputs, indices, options)
    for row, image in enumerate(inputs):
        if np.shape(image) != inputs[0].shape:
            raise InputError(
                f"data[{row}] has shape {list(np.shape(image))} and data[0] "
                f"{list(inputs[0].shape)}; resize them to one shape"
            )
    return fields.RawImages(np.stack(inputs), indices)


def _has_events(value: Any) -> bool:
    return _is_structured_array(value) or _get_spike_trains(value) is not None


def _iterate_items(source: Any) -> Iterator[Any]:
    if _has_events(source):
        return iter([source])
    source = getattr(source, "segments", source)  # of a Neo Block
    if isinstance(source, Iterable) and not isinstance(source, np.ndarray):
        return iter(source)
    is_scalar = getattr(source, "ndim", None) == 0
    if isinstance(source, Sized) and hasattr(source, "__getitem__") and not is_scalar:
        fields.require_presentation_count(len(source))
        return (source[row] for row in range(len(source)))
    raise InputError(
        f"data is a {type(source).__name__}; give a path, a torch Dataset, "
        "Dataset(images, labels) or an EventDataset"
    )


def _split_item(item: Any, row: int, need_labels: bool) -> tuple[Any, Any]:
    """Return the input and its label, which is None for unlabelled events."""
    if _has_events(item):
        label = getattr(item, "annotations", {}).get("label")  # of a Neo Segment
        if label is None:
            if need_labels:
                raise InputError(
                    f"data[{row}] has no label; give pairs (events, label), annotate each Neo "
                    "Segment with `label`, or pass need_labels=False"
                )
            return item, None
        item = item, label
    if not isinstance(item, tuple | list) or len(item) != 2:
        raise InputError(
            f"data[{row}] is a {type(item).__name__}, not a pair (intensities, label); "
            "for two arrays, use Dataset(images, labels)"
        )
    label = to_numpy(item[1], f"data[{row}][1]")
    if label.size != 1:
        raise InputError(
            f"data[{row}] has {label.size} labels; give one class, and not a DataLoader's batch"
        )
    if label.item() is None and need_labels:
        raise InputError(f"data[{row}][1] is None; give a class number")
    return item[0], label.item()


def _is_structured_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.names is not None


def _get_spike_trains(value: Any) -> list[Any] | None:
    """Return the trains of a Neo `Segment`, `SpikeTrain` or list of trains, or else None."""
    if _is_spike_train(value):
        return [value]
    trains = getattr(value, "spiketrains", value)
    is_list = isinstance(trains, list | tuple) or type(trains).__name__ == "SpikeTrainList"
    return list(trains) if is_list and len(trains) and all(map(_is_spike_train, trains)) else None


def _read_spike_trains(
    presentations: Sequence[Any], labels: np.ndarray | None, options: ReadOptions
) -> EventDataset:
    """Train k of each presentation is channel k. Times count from the earliest `t_start`."""
    times_ms, channels = [], []
    channel_count = len(_get_spike_trains(presentations[0]) or ())
    for row, presentation in enumerate(presentations):
        trains = _get_spike_trains(presentation) or []
        if len(trains) != channel_count:
            raise InputError(
                f"data[{row}] has {len(trains)} spike trains and data[0] {channel_count}; give "
                "one for each channel, in the same order, including the silent ones"
            )
        start_ms = min(float(to_real_array(train.t_start, "t_start", "ms")) for train in trains)
        trains_ms = [to_real_array(train, f"data[{row}]", "ms") for train in trains]
        joined_ms = np.concatenate(trains_ms)
        if start_ms:
            joined_ms = np.round(joined_ms - start_ms, _TIME_DECIMALS_MS)
        times_ms.append(joined_ms)
        channels.append(np.repeat(np.arange(channel_count), [len(train) for train in trains_ms]))
    options = options.replace(n_channels=options.n_channels or channel_count)
    return fields.build_events(times_ms, channels, labels, "ms", options)


def _read_structured_arrays(
    presentations: Sequence[Any], labels: np.ndarray | None, options: ReadOptions, source: Any
) -> EventDataset:
    """Each array has a time field, and a channel field or a sensor's `x`, `y` and `p`."""
    field_names = presentations[0].dtype.names
    for row, events in enumerate(presentations):
        if not _is_structured_array(events) or set(events.dtype.names) != set(field_names):
            raise InputError(
                f"data[{row}] must be a structured array with the fields {field_names}"
            )
    arrays = fields.ArraySelector({name: name for name in field_names}, options)
    time_field, channel_field = arrays.select_key("time"), arrays.select_key("channel")
    if time_field is None or (channel_field is None and "x" not in field_names):
        raise InputError(
            f"data[0] has the fields {field_names}; give t, and channel or a sensor's x, y and p"
        )
    if (key_field := arrays.select_key("presentation")) is not None:
        for row, events in enumerate(presentations):
            if len(np.unique(events[key_field])) > 1:
                raise InputError(
                    f"data[{row}][{key_field!r}] varies, so it may separate presentations; give an "
                    f"array for each, or pool them with ignore_columns={key_field!r}"
                )
    # torch's Subset and tonic's caches hold the data set that they wrap.
    while not hasattr(source, "sensor_size") and hasattr(source, "dataset"):
        source = source.dataset
    if (sensor_size := getattr(source, "sensor_size", None)) is not None:
        # tonic's data sets have their times in microseconds.
        options = options.replace(
            sensor_size=options.sensor_size or sensor_size, time_unit=options.time_unit or "us"
        )
    time_unit = resolve_time_unit(time_field, options)
    unused = arrays.unused_keys
    if channel_field is not None:
        channels = [events[channel_field] for events in presentations]
    else:
        channels = _index_pixels(presentations, options.sensor_size)
        unused = [name for name in unused if name not in ("x", "y", "p")]
        if options.sensor_size and not options.n_channels:
            options = options.replace(n_channels=int(np.prod(options.sensor_size)))
    if unused:
        warn_about("data", f"fields not read: {format_list(unused)}")
    times = [events[time_field] for events in presentations]
    return fields.build_events(times, channels, labels, time_unit, options)


def _index_pixels(
    presentations: Sequence[np.ndarray], sensor_size: tuple[int, int, int] | None
) -> list[np.ndarray]:
    """Return each event's channel: its flat index into [polarity, y, x]."""
    width, height, polarity_count = sensor_size or (None, 1, 1)
    channels, polarities = [], set()
    for row, events in enumerate(presentations):
        x, y, p = (
            to_real_array(events[name], f"data[{row}][{name!r}]")
            if name in (events.dtype.names or ())
            else np.zeros(events.shape, np.int64)
            for name in "xyp"
        )
        hint = (
            "lies outside the sensor; give its width, height and number of polarities, as in "
            f"{format_option('sensor_size', '34,34,2')}"
        )
        require_all((x >= 0) & (x < (width or np.inf)), x, f"data[{row}]['x']", hint)
        require_all((y >= 0) & (y < height), y, f"data[{row}]['y']", hint)
        if polarity_count == 1:
            polarities.update(np.unique(p).tolist())
            if len(polarities) > 1:
                raise InputError(f"p takes the values {sorted(polarities)}, so one {hint}")
            p = np.zeros(p.shape, np.int64)
        # Some sensors write the off polarity as -1.
        p = np.where(p == -1, 0, p.astype(np.int64))
        require_all((p >= 0) & (p < polarity_count), p, f"data[{row}]['p']", hint)
        channels.append((p * height + y) * (width or 0) + x)
    return channels


def _is_spike_train(value: Any) -> bool:
    return any(base.__name__ == "SpikeTrain" for base in type(value).__mro__)
