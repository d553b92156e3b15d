"""Long arrays as fields of a frozen model: hashable, compact and fast to serialise."""

import base64
from dataclasses import dataclass, field
from functools import partial
from typing import Annotated, Any

import numpy as np
from pydantic import PlainSerializer, PlainValidator

from pinglab.arguments.arrays import require_all, to_real_array

MAX_LENGTH = 5_000_000
_MAX_LIST_LENGTH = 1_000


@dataclass(frozen=True, repr=False)
class PackedArray:
    content: bytes
    dtype: str
    original_shape: tuple[int, ...] = field(default=(), compare=False)  # before it was flattened

    @property
    def array(self) -> np.ndarray:
        """The values, read-only."""
        return np.frombuffer(self.content, self.dtype)

    def __len__(self) -> int:
        return len(self.array)

    def __repr__(self) -> str:
        return np.array2string(self.array, threshold=6, separator=", ")


def _pack_array(value: Any, dtype: str) -> PackedArray:
    if isinstance(value, str):
        try:
            value = np.frombuffer(base64.b64decode(value, validate=True), dtype)
        except ValueError:
            raise ValueError("must be a list of numbers, or the base64 of a saved spec") from None
    array = value.array if isinstance(value, PackedArray) else to_real_array(value, "the list")
    values = array.ravel()
    if len(values) > MAX_LENGTH:
        raise ValueError(f"must have at most {MAX_LENGTH:,} entries")
    require_all(np.isfinite(values) & (values >= 0), values, "entry ", "must be finite, 0 or more")
    packed = values.astype(dtype)
    require_all(packed == values, values, "entry ", "must be a cell index")
    return PackedArray(packed.tobytes(), dtype, array.shape)


def _serialise_array(packed: PackedArray) -> list[Any] | str:
    is_short = len(packed) <= _MAX_LIST_LENGTH
    return packed.array.tolist() if is_short else base64.b64encode(packed.content).decode()


# Serialised as a list of numbers, or their little-endian bytes in base64.
_SERIALISER = PlainSerializer(_serialise_array)
Indices = Annotated[PackedArray, PlainValidator(partial(_pack_array, dtype="<i4")), _SERIALISER]
Reals = Annotated[PackedArray, PlainValidator(partial(_pack_array, dtype="<f8")), _SERIALISER]
