"""Resolve a data source (a name, a file, a directory or an in-memory data set) and read it."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from pinglab.arguments import check_arguments
from pinglab.data import mnist
from pinglab.data.labelled import Labelled
from pinglab.data.names import parse_split_name
from pinglab.data.options import PARSING_FIELDS, ReadOptions, format_list, prefix_errors, warn_about
from pinglab.data.readers.array_files import find_idx_file, read_hdf5, read_npz_split
from pinglab.data.readers.fields import RawImages, build_dataset
from pinglab.data.readers.in_memory import read_items
from pinglab.data.readers.tables.layouts import read_table
from pinglab.data.splits import Splits, sample_dataset, split
from pinglab.errors import InputError, format_choices
from pinglab.io.npz_format import list_npz

_TEXT_SUFFIXES, _HDF5_SUFFIXES = (".csv", ".tsv", ".txt", ".dat", ".gdf"), (".h5", ".hdf5")
# By suffix. The limit of an .npz file applies to its uncompressed size.
MAX_BYTES = dict.fromkeys(_TEXT_SUFFIXES, 2**30) | dict.fromkeys((".npz", *_HDF5_SUFFIXES), 2**33)


class _SplitFile(NamedTuple):
    path: Path
    npz_splits: Sequence[str | None]  # in an .npz file, the first of these that is present


@check_arguments
def load_splits(source: object = "pool", **options: Any) -> Splits:
    """Load training and validation data. A tenth validates, unless the source has that split.

    Parameters
    ----------
    source
        "pool", "all", a file, a directory, an in-memory data set, or `Splits`.
    **options
        Fields of `ReadOptions`.

    Returns
    -------
    Splits
        Its `options` also hold the training split's scale and channel names. Pass them to
        `load_dataset` to read a separate test file in the same way.

    Raises
    ------
    InputError
        If the source is missing, malformed or ambiguous.
    """
    read_options = ReadOptions(**options)
    if isinstance(source, Labelled):
        source = split(load_dataset(source, **options))
        read_options = ReadOptions(n_channels=read_options.n_channels)
    if isinstance(source, Splits):
        read_options.require_unset(PARSING_FIELDS | {"classes"}, "data that are already read")
        inferred = source.training.infer_options()
        if source.options is None and source.source is None and inferred != ReadOptions():
            source = replace(source, options=inferred)
        return source.widened(read_options.n_channels)
    if not isinstance(source, str | os.PathLike):
        training, read_options = build_dataset(read_items(source, read_options, True), read_options)
        return replace(split(training), options=read_options)
    source = source if isinstance(source, str) else Path(source)
    if is_idx(source):
        return mnist.read_splits(source, _validate_idx_options(source, read_options))
    files = _find_files(source, "training")
    training, read_options = _load_file(files["training"], read_options, True)
    if "validation" in files:
        splits = Splits(training, _load_file(files["validation"], read_options, True)[0])
    else:
        splits = split(training)
    path = Path(source).expanduser().resolve()
    # A .txt file without a split in its name is usually documentation.
    if unused := [file.name for file in _list_directory(path, None) if file.suffix != ".txt"]:
        warn_about(path, f"files not read (no train, valid or test in name): {format_list(unused)}")
    return replace(splits, source=str(path), options=read_options)


@check_arguments
def load_dataset(
    source: object, n_images: int | None = None, *, need_labels: bool = True, **options: Any
) -> Labelled:
    """Load a source's test split, or all of a source that has no splits.

    Parameters
    ----------
    source
        As for `load_splits`, except `Splits`. A test split gets the scale and the channel order
        of the source's training split.
    n_images
        The size of a fixed random sample. By default there is no sampling.
    need_labels
        If False, a source without labels is accepted, and each label is 0.
    **options
        Fields of `ReadOptions`.

    Raises
    ------
    InputError
        If the source is missing, malformed or ambiguous.
    """
    read_options = ReadOptions(**options)
    if isinstance(source, Labelled):
        read_options.require_unset(PARSING_FIELDS, "data that are already read")
        dataset = source.widened(read_options.n_channels).conform_to(read_options)
    elif not isinstance(source, str | os.PathLike):
        dataset, _ = build_dataset(read_items(source, read_options, need_labels), read_options)
    elif is_idx(path := source if isinstance(source, str) else Path(source)):
        dataset = mnist.read_test_split(path, _validate_idx_options(path, read_options))
    else:
        files = _find_files(path, "test")
        dataset, _ = _load_file(files["test"], read_options, need_labels, files.get("training"))
    return dataset if n_images is None else sample_dataset(dataset, n_images)


def has_test_split(source: str | Path) -> bool:
    return is_idx(source) or "test" in _find_files(source)


def is_hdf5(source: str | Path) -> bool:
    """Whether `source` is an HDF5 file, or a directory of them."""
    return any(file.path.suffix.lower() in _HDF5_SUFFIXES for file in _find_files(source).values())


def is_idx(source: str | Path) -> bool:
    """Whether `source` is MNIST by name, or a directory of IDX files."""
    path = Path(source).expanduser()
    return source in mnist.NAMED_SOURCES or (
        path.is_dir() and any(find_idx_file(path, prefix) for prefix in ("train", "t10k"))
    )


def _validate_idx_options(source: str | Path, options: ReadOptions) -> ReadOptions:
    allowed = set() if source in mnist.NAMED_SOURCES else {"full_scale"}
    options.require_unset((PARSING_FIELDS | {"classes"}) - allowed, "MNIST and IDX files")
    return options


def _find_files(
    source: str | Path, required_split: str | None = None
) -> dict[str | None, _SplitFile]:
    """Return the file of each split. A file without splits serves as the `required_split`."""
    path = Path(source).expanduser()
    files: dict[str | None, _SplitFile] = {}
    if path.is_dir():
        for name in ("training", "validation", "test"):
            for file in _list_directory(path, name):
                if name in files:
                    other = files[name].path
                    raise InputError(f"{other} and {file.name} are both {name} data; give one file")
                # The arrays of train.npz may be called x and y, or x_train and y_train.
                files[name] = _SplitFile(file, [None, name])
        if not files:
            raise InputError(
                f"{path} needs train-images-idx3-ubyte and the other IDX files, or files with "
                f"train and test in their names that end in one of {', '.join(MAX_BYTES)}"
            )
    elif not path.is_file():
        raise InputError(
            f"data = {str(source)!r} is not a directory or a file; "
            f"{format_choices(source, mnist.NAMED_SOURCES)}, or a path"
        )
    elif path.suffix.lower() not in MAX_BYTES:
        raise InputError(
            f"{path} must end in one of {', '.join(MAX_BYTES)}; extract or convert it, or for IDX "
            "files give their directory"
        )
    else:
        array_names = list_npz(path) if path.suffix.lower() == ".npz" else ()
        names = {parse_split_name(name)[0] for name in array_names} - {None}
        files = {name: _SplitFile(path, [name]) for name in names or [required_split]}
    if required_split and required_split not in files:
        raise InputError(
            f"{source} has no {required_split} split, only {' and '.join(sorted(map(str, files)))}"
            "; add one, or give a file without splits"
        )
    return files


def _list_directory(path: Path, split_name: str | None) -> list[Path]:
    """List the data files of one split. Hidden files and spreadsheets' lock files are not data."""
    return [
        file
        for file in sorted(path.glob("[!.~]*"))
        if file.suffix.lower() in MAX_BYTES and parse_split_name(file.stem)[0] == split_name
    ]


def _load_file(
    file: _SplitFile, options: ReadOptions, need_labels: bool, training: _SplitFile | None = None
) -> tuple[Labelled, ReadOptions]:
    """Load one split, and the `training` split only if `options` lack something from it."""
    if training and options.label_column in ("first", "last") and options.channel_names is None:
        # A position refers to the training split, whose channel names then identify the labels.
        _, options = _load_file(training, options, need_labels)
    content = _read_file(file, options, need_labels)
    if training and isinstance(content, RawImages):
        lacks_scale = not (options.full_scale or options.training_scale)
        if lacks_scale or (content.channel_names and options.channel_names is None):
            _, options = _load_file(training, options, need_labels)
    with prefix_errors(file.path):
        return build_dataset(content, options)


def _read_file(file: _SplitFile, options: ReadOptions, need_labels: bool) -> RawImages | Labelled:
    path, suffix = file.path, file.path.suffix.lower()
    byte_count = sum(list_npz(path).values()) if suffix == ".npz" else path.stat().st_size
    with prefix_errors(path):
        if byte_count > MAX_BYTES[suffix]:
            raise InputError(
                f"it holds {byte_count / 2**30:,.1f} GiB, and the limit for {suffix} is "
                f"{MAX_BYTES[suffix] >> 30} GiB; use a subset"
            )
        if suffix == ".npz":
            return read_npz_split(path, file.npz_splits, options, need_labels)
        return (read_table if suffix in _TEXT_SUFFIXES else read_hdf5)(path, options, need_labels)
