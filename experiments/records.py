"""Measurement files: the results of one network, decoder or untrained circuit, and protocols."""

import hashlib
import json
import platform
from dataclasses import dataclass
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import numpy as np

from pinglab import InputError, Spikes, __version__
from pinglab.experiments.superseded import move_to_superseded
from pinglab.io.npz_format import read_npz, write_npz

FORMAT_VERSION = 1
Row = dict[str, Any]
Raster = dict[str, Spikes]  # one presentation, by population
Measurements = dict[str, list[Row] | Raster]  # tables and rasters, by name
# The parameter values of a measurement, which determine whether its result is stale: numbers,
# strings, NumPy arrays, and sequences and dicts of them. A value is identified by its position.
# Measuring code keeps its parameters in module constants, passes them to the library explicitly,
# and lists them in a `get_protocol` function, which also sees a constant reassigned at run time.
Protocol = tuple[Any, ...]
_LIBRARIES = ("brian2", "numba", "numpy", "scipy", "snntorch", "torch")


@dataclass(frozen=True)
class Record:
    """The content of a measurement file.

    `metadata` has `name`, `seed`, `scale`, `gradient`, `seconds`, `provenance` and, after release
    1, `inputs`. A network's also has `condition`, `asked_gradient` and the gate's `validation`.
    """

    metadata: dict[str, Any]
    tables: dict[str, list[Row]]
    rasters: dict[str, Raster]


def get_record_path(output_directory: Path, name: str) -> Path:
    return output_directory / "measurements" / f"{name}.npz"


def write_record(output_directory: Path, metadata: Row, measurements: Measurements) -> None:
    """Archive any existing file, then write a JSON header and delta-encoded spike indices."""
    header: dict[str, Any] = {"about": metadata, "tables": {}, "rasters": {}}
    arrays = {}
    for name, content in measurements.items():
        if isinstance(content, list):
            header["tables"][name] = content
            continue
        header["rasters"][name] = {}
        for population, spikes in content.items():
            header["rasters"][name][population] = [*spikes.shape, spikes.dt_ms]
            deltas = np.diff(spikes.indices, prepend=0)
            dtype = np.min_scalar_type(deltas.max(initial=0))
            arrays[f"{name}/{population}"] = deltas.astype(dtype)
    arrays["header"] = np.frombuffer(json.dumps(header).encode(), np.uint8)
    path = get_record_path(output_directory, metadata["name"])
    path.parent.mkdir(parents=True, exist_ok=True)
    if path.exists():
        move_to_superseded(path, output_directory)
    write_npz(path, arrays, FORMAT_VERSION)


def read_record(path: Path) -> Record:
    try:
        arrays = read_npz(path, FORMAT_VERSION)
        header = json.loads(arrays["header"].tobytes())
        rasters = {
            name: {
                population: Spikes(np.cumsum(arrays[f"{name}/{population}"], dtype=np.int64), *grid)
                for population, grid in grids.items()
            }
            for name, grids in header["rasters"].items()
        }
        record = Record(header["about"], header["tables"], rasters)
        name = record.metadata["name"]
    except InputError as error:
        raise InputError(f"{error}. Remove the file to have it measured again") from None
    except (KeyError, TypeError, ValueError):
        raise InputError(f"{path} is not a measurement file; move it elsewhere") from None
    if name != path.stem:
        raise InputError(
            f"{path} contains the measurements of {name!r}; rename it, or move it elsewhere"
        )
    return record


def digest_protocol(protocol: Protocol) -> str:
    """Digest the values to 12 significant digits, whatever their numeric or sequence type."""
    text = json.dumps(protocol, default=lambda array: array.tolist())
    values = json.loads(text, parse_int=float, parse_float=lambda x: float(f"{float(x):.12g}"))
    return hashlib.sha256(json.dumps(values, sort_keys=True).encode()).hexdigest()[:16]


def collect_provenance(device: str = "cpu") -> dict[str, Any]:
    """Collect the date, system and versions, but no path or host name: the files are published."""
    return {
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "system": f"{platform.system()} {platform.machine()}",
        "device": device,
        "versions": {
            "pinglab": __version__,
            "python": platform.python_version(),
            **{library: version(library) for library in _LIBRARIES},
        },
    }
