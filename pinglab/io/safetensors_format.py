"""Named arrays and a JSON header in a safetensors file, with a checksum over both."""

import hashlib
import json
from collections.abc import Mapping
from operator import itemgetter
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from pinglab.errors import InputError
from pinglab.io.files import write_atomically
from pinglab.io.npz_format import require_version

FORMAT_VERSION = 1


def digest_arrays(arrays: Mapping[str, np.ndarray], context: str = "") -> str:
    """The SHA-256 of `context` and of the arrays' names, dtypes, shapes and values."""
    digest = hashlib.sha256(context.encode())
    for name, values in sorted(arrays.items()):
        digest.update(f"{name} {values.dtype.str} {values.shape}".encode())
        digest.update(values.tobytes())
    return digest.hexdigest()


def write_checkpoint(path: Path, arrays: Mapping[str, np.ndarray], header: Any) -> None:
    checksum = digest_arrays(arrays, json.dumps(header))
    metadata = {"format_version": FORMAT_VERSION, "checksum": checksum, "header": header}
    # One metadata key, because safetensors orders several at random, and files must repeat.
    write_atomically(path, save(dict(arrays), {"pinglab": json.dumps(metadata)}))


def read_checkpoint(path: Path) -> tuple[dict[str, np.ndarray], Any]:
    """The arrays and the header."""
    hint = "restore it from a copy, or train again in another directory"
    if not path.is_file():
        raise InputError(f"the checkpoint {path} is missing; {hint}")
    corrupt = InputError(f"the checkpoint {path} is truncated or corrupt; {hint}")
    try:
        with safe_open(path, "numpy") as file:
            metadata = json.loads(file.metadata()["pinglab"])
            arrays = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        version, checksum, header = itemgetter("format_version", "checksum", "header")(metadata)
    except (KeyError, SafetensorError, TypeError, ValueError):
        raise corrupt from None
    require_version(path, version, FORMAT_VERSION)
    if checksum != digest_arrays(arrays, json.dumps(header)):
        raise corrupt
    return arrays, header
