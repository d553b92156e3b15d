"""Small data sets as IDX files."""

import gzip
import struct

import numpy as np

from pinglab.data import mnist_test


def encode_idx(values):
    header = struct.pack(f">4B{values.ndim}I", 0, 0, 8, values.ndim, *values.shape)
    return header + values.astype(np.uint8).tobytes()


def build_idx_files(n_training=40, n_test=12, suffix=""):
    """Return each file's content by name, and the source images."""
    digits = mnist_test().first(n_training + n_test)
    compress = gzip.compress if suffix else bytes
    files = {}
    for prefix, rows in {"train": slice(n_training), "t10k": slice(n_training, None)}.items():
        images = digits.images[rows].reshape(-1, 28, 28)
        files[f"{prefix}-images-idx3-ubyte{suffix}"] = compress(encode_idx(images))
        files[f"{prefix}-labels-idx1-ubyte{suffix}"] = compress(encode_idx(digits.labels[rows]))
    return files, digits


def write_idx_directory(directory, **options):
    files, digits = build_idx_files(**options)
    directory.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (directory / name).write_bytes(content)
    return digits
