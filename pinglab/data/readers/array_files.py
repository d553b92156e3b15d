"""Binary files of arrays: NumPy's .npz, the Heidelberg data sets' HDF5, and MNIST's IDX."""

import gzip
import math
import struct
import zlib
from collections.abc import Sequence
from itertools import product
from pathlib import Path

import numpy as np

from pinglab.data.events import EventDataset
from pinglab.data.images import PIXEL_SCALE, Dataset, has_pixel_range
from pinglab.data.names import parse_split_name, resolve_time_unit
from pinglab.data.options import ReadOptions, format_list, prefix_errors, warn_about
from pinglab.data.readers import fields
from pinglab.errors import InputError
from pinglab.io.memory import require_memory
from pinglab.io.npz_format import list_npz, read_arrays

# An HDF5 file's 16-bit numbers, and their 32-bit copies.
_HDF5_MEMORY_PER_BYTE = 3
MAX_IDX_BYTES = 2**31
# Flat, then torchvision's layout from its root and from its data set's directory.
_IDX_SUBDIRECTORIES = (".", "MNIST/raw", "raw", "*/raw")
# As MNIST names its splits, then as EMNIST does.
_IDX_PREFIXES = {"train": ("train", "[!.]*-train"), "t10k": ("t10k", "[!.]*-test")}
_GZIP_MAGIC = b"\x1f\x8b"
_UINT8_TYPE_CODE = 0x08


def read_npz_split(
    path: Path, split_names: Sequence[str | None], options: ReadOptions, need_labels: bool
) -> fields.RawImages | EventDataset:
    """Read the first of `split_names` that the file has."""
    parsed = {key: parse_split_name(key) for key in list_npz(path)}
    present = {split for split, _ in parsed.values()}
    selected = next((name for name in split_names if name in present), None)
    name_by_key = {key: name for key, (split, name) in parsed.items() if split == selected}
    arrays = fields.ArraySelector(name_by_key, options)

    def read_array(role: str, description: str | None) -> np.ndarray | None:
        """With a `description` for the error message, the array is required."""
        if (key := arrays.select_key(role)) is not None:
            return read_arrays(path, [key])[key]
        if description:
            available = ", ".join(parsed) or "no arrays"
            raise InputError(f"it needs an array called {description}, and has {available}")
        return None

    labels = read_array("label", "labels" if need_labels else None)
    if labels is not None:
        labels = fields.to_class_indices(np.atleast_1d(labels), options)
    dataset: fields.RawImages | EventDataset
    if (time_key := arrays.select_key("time")) is None:
        values = read_array("intensities", "intensities, or two called times_ms and channels")
        dataset = fields.RawImages(np.asarray(values), labels)
    else:
        time_unit = resolve_time_unit(time_key, options)
        times, channels = read_arrays(path, [time_key])[time_key], read_array("channel", "channels")
        label_count = 0 if labels is None else labels.size
        description = "presentations, with each event's row of labels"
        rows = read_array("presentation", description if label_count > 1 else None)
        rows = fields.to_indices(np.zeros(times.shape) if rows is None else rows, "presentations")
        count = int(rows.max(initial=0)) + 1 if labels is None else len(labels)
        events = fields.group_events(times, channels, rows, count, options)
        if label_count == rows.size > 1 and not len(events[0][-1]):
            raise InputError("labels has one for each event; give one for each presentation")
        dataset = fields.build_events(*events, labels, time_unit, options)
    if arrays.unused_keys:
        warn_about(path, f"arrays not read: {format_list(arrays.unused_keys)}")
    return dataset


def read_hdf5(path: Path, options: ReadOptions, need_labels: bool) -> EventDataset:
    """Read the layout of the Heidelberg spiking data sets (SHD and SSC)."""
    import h5py

    require_memory(_HDF5_MEMORY_PER_BYTE * path.stat().st_size, "reading it", "use a subset")
    try:
        with h5py.File(path, "r") as file:
            keys = ["spikes/times", "spikes/units"]
            if need_labels or "labels" in file:
                keys.append("labels")
            for key in keys:
                if not isinstance(file.get(key), h5py.Dataset) or file[key].ndim != 1:
                    raise InputError(
                        f"it has no list called {key}; give {', '.join(keys)}, each with an "
                        "entry for every presentation"
                    )
                fields.require_presentation_count(len(file[key]))
            times, channels = (file[key][:] for key in keys[:2])
            labels = file["labels"][:] if "labels" in keys else None
    except OSError as error:
        raise InputError(f"it is corrupt or not an HDF5 file ({error}); replace it") from None
    if labels is not None:
        labels = labels.astype("S") if labels.dtype == object else labels
        labels = fields.to_class_indices(labels, options)
    return fields.build_events(times, channels, labels, options.time_unit or "s", options)


def find_idx_file(directory: Path, split: str, content: str = "images") -> Path | None:
    """Find the "images" or "labels" file of the split "train" or "t10k"."""
    file_type = "idx3" if content == "images" else "idx1"
    for subdirectory, prefix in product(_IDX_SUBDIRECTORIES, _IDX_PREFIXES[split]):
        pattern = f"{subdirectory}/{prefix}-{content}[-.]{file_type}-ubyte"
        matches = [*directory.glob(pattern), *directory.glob(f"{pattern}.gz")]
        paths = sorted(filter(Path.is_file, matches))
        if len({(path.parent, path.name.rpartition(content)[0]) for path in paths}) > 1:
            raise InputError(
                f"{directory} holds several data sets, such as {paths[0]} and {paths[-1]}; "
                "give a directory with one"
            )
        if paths:
            return paths[0]
    return None


def read_idx_split(
    directory: Path, split: str, options: ReadOptions
) -> tuple[Dataset, ReadOptions]:
    """As `fields.build_images`. The test split gets the scale of the training split."""
    images_path = find_idx_file(directory, split)
    labels_path = find_idx_file(directory, split, "labels")
    if images_path is None or labels_path is None:
        raise InputError(
            f"{directory} needs {split}-images-idx3-ubyte and {split}-labels-idx1-ubyte, "
            "gzipped or not, in it or in MNIST/raw below it"
        )
    images, labels = _read_idx_file(images_path, 3), _read_idx_file(labels_path, 1)
    if len(images) != len(labels):
        raise InputError(
            f"{images_path} has {len(images)} images, but {labels_path} has {len(labels)} labels; "
            "use a matching pair"
        )
    has_scale = options.full_scale or options.training_scale or has_pixel_range(images)
    if split != "train" and not has_scale and find_idx_file(directory, "train"):
        _, options = read_idx_split(directory, "train", options)
    with prefix_errors(images_path):
        if options.full_scale == PIXEL_SCALE:  # uint8 takes an eighth of float64's memory.
            options = options.replace(training_scale=PIXEL_SCALE)
            return Dataset(images, labels, full_scale=PIXEL_SCALE), options
        return fields.build_images(fields.RawImages(images, labels), options)


def _read_idx_file(path: Path, axis_count: int) -> np.ndarray:
    # Browsers decompress downloads without renaming them, so the suffix is unreliable.
    with path.open("rb") as raw:
        opener = gzip.open if raw.read(2) == _GZIP_MAGIC else open
    try:
        with opener(path, "rb") as file:
            if file.read(4) != bytes([0, 0, _UINT8_TYPE_CODE, axis_count]):
                raise InputError(f"{path} is not an IDX file of {axis_count}-axis uint8 data")
            shape = struct.unpack(f">{axis_count}I", file.read(4 * axis_count))
            if not 0 < math.prod(shape) <= MAX_IDX_BYTES:
                raise InputError(
                    f"{path} has shape {list(shape)}; it must hold from 1 byte to "
                    f"{MAX_IDX_BYTES >> 30} GiB"
                )
            content = file.read(math.prod(shape) + 1)
            if len(content) != math.prod(shape):
                raise EOFError(f"its header declares the shape {list(shape)}")
    except (EOFError, gzip.BadGzipFile, struct.error, zlib.error) as error:
        raise InputError(f"{path} is truncated or corrupt ({error}); replace it") from None
    return np.frombuffer(content, np.uint8).reshape(shape)
