"""Read users' arrays, whichever library they come from."""

from typing import Any

import numpy as np

from pinglab.errors import InputError
from pinglab.models.units import convert_quantities, iterate_objects


class ElementError(InputError):
    """An invalid array element. A file reader uses `index` to report its line number."""

    index: tuple[int, ...] = ()
    message_without_index = ""


def to_numpy(values: Any, field: str = "the array", unit: str | None = None) -> np.ndarray:
    """An array's or a tensor's values, without importing torch.

    Quantities are converted to `unit` or to the unit that `field` ends in, and otherwise refused.
    """
    if hasattr(values, "detach"):
        return values.detach().cpu().numpy()
    return np.asarray(convert_quantities(values, field, unit))


def to_real_array(values: Any, field: str, unit: str | None = None) -> np.ndarray:
    """`values` as an array of real numbers, with quantities converted as by `to_numpy`."""
    try:
        array = to_numpy(values, field, unit)
    except InputError:
        raise
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"{field} must be a rectangular array of numbers: {error}") from None
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{field} must be an array of real numbers, not {type(values).__name__} "
            f"of {array.dtype}"
        )
    return array


def require_constant(value: Any, field: str) -> None:
    """Refuse a tensor that requires a gradient, or a container of one, where constants are read."""
    if any(getattr(leaf, "requires_grad", False) for leaf in iterate_objects(value)):
        raise InputError(
            f"{field} is a tensor that requires a gradient, but it is read as a constant and "
            "would get none; pass its .detach(). Only a projection's weights are trainable"
        )


def require_all(valid: np.ndarray, values: np.ndarray, field: str, hint: str) -> None:
    """Refuse the first element of `values` that is not `valid`."""
    if not valid.all():
        index = np.unravel_index(np.argmin(valid), valid.shape)
        subscript = f"[{', '.join(map(str, index))}]" if index else ""
        error = ElementError(f"{field}{subscript} = {values[index]}: {hint}")
        error.index = tuple(map(int, index))
        error.message_without_index = f"{field} = {values[index]}: {hint}"
        raise error


def get_dtype_name(dtype: object) -> str:
    """The same name for `torch.float32` and for "float32"."""
    return str(dtype).removeprefix("torch.")


def require_device_type(device: object) -> None:
    """Refuse a value that cannot name a device. torch checks whether the device exists."""
    if not isinstance(device, str | int | None) and type(device).__name__ != "device":
        raise InputError(f"device = {device!r}: must be a torch.device or a string, such as 'cpu'")
