"""MNIST as the study used it: the bundled sample, the full download, or IDX files."""

import errno
import socket
from dataclasses import replace
from http.client import HTTPException
from pathlib import Path
from tempfile import TemporaryDirectory

from filelock import FileLock

from pinglab.arguments import check_arguments
from pinglab.data.images import Dataset
from pinglab.data.options import ReadOptions
from pinglab.data.readers.array_files import find_idx_file, read_idx_split
from pinglab.data.splits import Splits, sample_dataset, split
from pinglab.errors import InputError, PinglabError, format_choices
from pinglab.io.cache import get_cache_directory
from pinglab.io.npz_format import read_npz

FORMAT_VERSION = 1
POOL_SIZE = 7000
TEST_SUBSET_SIZE = 1000
BUNDLED_PATH = Path(__file__).with_name("mnist.npz")
NAMED_SOURCES = ("pool", "all")
_DOWNLOAD_TIMEOUT_S = 30.0


@check_arguments
def mnist_training(source: str | Path = "pool") -> Dataset:
    """Load MNIST's training images, before any split.

    Parameters
    ----------
    source
        "pool" (the 7,000 bundled), "all" (60,000, downloaded once) or a directory of IDX files.

    Raises
    ------
    PinglabError
        If the download fails, or as `InputError` if a file is missing or corrupt.
    """
    return _read_training_split(source, ReadOptions())[0]


@check_arguments
def mnist_test(source: str | Path = "pool") -> Dataset:
    """Load the test images in their stored order. `source` is as in `mnist_training`."""
    return read_test_split(source, ReadOptions())


@check_arguments
def mnist_test_subset(source: str | Path = "pool", n_images: int | None = None) -> Dataset:
    """Load a fixed sample of `mnist_test(source)`: by default the study's 1,000 at most."""
    test = mnist_test(source)
    return sample_dataset(test, min(TEST_SUBSET_SIZE, len(test)) if n_images is None else n_images)


@check_arguments
def mnist_splits(source: str | Path = "pool") -> Splits:
    """Split `mnist_training(source)` as the study did. The reference is the first test zero."""
    return read_splits(source, ReadOptions())


def read_test_split(source: str | Path, options: ReadOptions) -> Dataset:
    if source in NAMED_SOURCES:
        return _read_bundled("test")
    return read_idx_split(_resolve_directory(source), "t10k", options)[0]


def read_splits(source: str | Path, options: ReadOptions) -> Splits:
    training, options = _read_training_split(source, options)
    splits = split(training)
    if source in NAMED_SOURCES:
        splits = replace(splits, source=str(source))
    else:
        directory = _resolve_directory(source)
        splits = replace(splits, source=str(directory.resolve()), options=options)
        if not find_idx_file(directory, "t10k"):
            return splits
    test = read_test_split(source, options)
    return replace(splits, reference=test.take([test.labels.argmin()]))


def _read_training_split(source: str | Path, options: ReadOptions) -> tuple[Dataset, ReadOptions]:
    if source == "pool":
        return _read_bundled("pool"), options
    directory = _download_mnist() if source == "all" else _resolve_directory(source)
    return read_idx_split(directory, "train", options)


def _read_bundled(name: str) -> Dataset:
    arrays = read_npz(BUNDLED_PATH, FORMAT_VERSION)
    return Dataset(arrays[f"{name}_images"], arrays[f"{name}_labels"])


def _resolve_directory(source: str | Path) -> Path:
    directory = Path(source).expanduser()
    if not directory.is_dir():
        raise InputError(
            f"data = {str(source)!r} is not a directory of IDX files; "
            f"{format_choices(source, NAMED_SOURCES)}, or a directory"
        )
    return directory


def _download_mnist() -> Path:
    """Return the directory of IDX files. It exists only once every file has passed its checksum."""
    directory = get_cache_directory() / "mnist"
    if not directory.is_dir():
        directory.parent.mkdir(parents=True, exist_ok=True)
        with (
            FileLock(directory.with_suffix(".lock")),
            TemporaryDirectory(prefix=".mnist-", dir=directory.parent) as temporary_directory,
        ):
            if not directory.is_dir():  # Another process may have finished during the wait.
                _download_files(Path(temporary_directory, "raw")).rename(directory)
    return directory


def _download_files(directory: Path) -> Path:
    from torchvision.datasets import MNIST

    # torchvision sets no timeout, and would block indefinitely on a stalled mirror.
    previous_timeout_s = socket.getdefaulttimeout()
    socket.setdefaulttimeout(_DOWNLOAD_TIMEOUT_S)
    try:
        mirrors = list(MNIST.mirrors)
        for filename, md5 in MNIST.resources:
            mirror = _download_file(mirrors, filename, md5, directory)
            # A mirror that failed goes last, so that its timeout is not repeated for every file.
            mirrors.sort(key=mirror.__ne__)
    finally:
        socket.setdefaulttimeout(previous_timeout_s)
    return directory


def _download_file(mirrors: list[str], filename: str, md5: str, directory: Path) -> str:
    """Download and extract one file, and return the first mirror that delivered it."""
    from torchvision.datasets.utils import download_and_extract_archive

    failures = []
    for mirror in mirrors:
        try:
            download_and_extract_archive(mirror + filename, directory, filename=filename, md5=md5)
        except (EOFError, HTTPException, OSError, RuntimeError) as error:
            if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
                raise OSError(error.errno, error.strerror, str(get_cache_directory())) from None
            failures.append(f"{mirror}{filename}: {' '.join(str(error).split())}")
        else:
            return mirror
    raise PinglabError(
        f"MNIST could not be downloaded, and no file was kept: {'; '.join(failures)}\n"
        "Try again, or give a directory of its IDX files with --data DIR"
    )
