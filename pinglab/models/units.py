"""Convert Brian2 and Neo (`quantities`) values to plain numbers in the unit that a name states.

    convert_quantities(6 * ms, "tau_ms")                # 6.0
    convert_quantities(monitor.t, "times_ms")           # a float64 array in ms
    convert_quantities(matrix * nS, "weights", "us")    # for a name that states no unit
    convert_quantities(6 * ms, "damping")               # InputError: damping is dimensionless

Neither library is imported unless a value belongs to it. `check_arguments`, `to_real_array` and
`Frozen` all convert through this module.
"""

import re
import reprlib
from collections.abc import Hashable, Iterator, Mapping, ValuesView
from functools import cache, lru_cache
from typing import Any, NamedTuple, cast

import numpy as np

from pinglab.errors import InputError


class Unit(NamedTuple):
    symbol: str
    si_name: str  # of the SI unit, as both Brian2 and `quantities` name it
    exponent: int  # the unit is 10**exponent of the SI unit


# By name suffix. `us` is microsiemens, not microseconds.
UNITS = {
    "ms": Unit("ms", "second", -3),
    "s": Unit("s", "second", 0),
    "hz": Unit("Hz", "hertz", 0),
    "mv": Unit("mV", "volt", -3),
    "na": Unit("nA", "amp", -9),
    "us": Unit("µS", "siemens", -6),
    "nf": Unit("nF", "farad", -9),
}
_SUFFIX = re.compile(rf"\w+(?<!_per)_({'|'.join(UNITS)})(?:[.\[].*)?")
_SCALAR_TYPES = frozenset({float, int, bool, str, type(None), np.float64, np.float32, np.int64})
# By (package, class name), so that a type is classified without importing its package.
_QUANTITY_LIBRARIES = {
    ("brian2", "Quantity"): "brian2",
    ("brian2", "VariableView"): "brian2",
    ("quantities", "Quantity"): "quantities",
    ("pint", "PlainQuantity"): "pint",
    ("astropy", "Quantity"): "astropy",
    ("unyt", "unyt_array"): "unyt",
}


@lru_cache(maxsize=1024)
def get_unit_suffix(name: str) -> str | None:
    """The key of `UNITS` that `name` ends in, ignoring any index: "ms" for "trains_ms[3]"."""
    match = _SUFFIX.fullmatch(name)
    return match[1] if match else None


def is_quantity(value: Any) -> bool:
    """Whether `value` is a scalar or array of a units library, such as Brian2 or Neo."""
    return _get_library(value) is not None


def contains_quantity(value: Any) -> bool:
    """Whether `value` is a quantity, or a nested list, tuple or mapping that holds one."""
    return any(map(is_quantity, iterate_objects(value)))


def iterate_objects(value: Any) -> Iterator[Any]:
    """The leaves of nested lists, tuples and mappings, other than plain numbers and strings."""
    elements = None if is_quantity(value) else _get_elements(value)
    if elements is None:
        if type(value) not in _SCALAR_TYPES:
            yield value
    elif not _SCALAR_TYPES.issuperset(map(type, elements)):
        for element in elements:
            yield from iterate_objects(element)


def infer_unit_suffix(value: Any) -> str | None:
    """The key of `UNITS` for the first quantity in `value` that has one. Times give "ms"."""
    for quantity in iterate_objects(value):
        read = _READERS.get(_get_library(quantity))
        if read and read(quantity, None)[1] is None:
            for suffix, unit in UNITS.items():
                if read(quantity, unit)[1] is not None:
                    return suffix
    return None


def convert_quantities(value: Any, name: str, unit: str | None = None) -> Any:
    """Replace each quantity in `value` with its magnitude in the unit of `name`.

    The unit is `unit` (a key of `UNITS`), else the suffix of `name`, else dimensionless. Another
    dimension or units library raises `InputError`. Plain numbers and dimensionless quantities are
    taken to be in that unit already.

    Lists, tuples and mappings keep their nesting, and an iterator is converted lazily. Magnitudes
    are float64, except for dimensionless integers, and `0.1 * ms` gives exactly 0.1.
    """
    if type(value) in _SCALAR_TYPES:
        return value
    unit = unit or get_unit_suffix(name)
    if is_quantity(value):
        return _convert_quantity(value, name, UNITS[unit] if unit else None)
    if isinstance(value, Iterator):
        return _convert_elements(value, name, unit)
    if not contains_quantity(value):
        return value
    if isinstance(value, Mapping):
        return {
            key: convert_quantities(element, f"{name}[{key!r}]", unit)
            for key, element in value.items()
        }
    elements = _convert_elements(value, name, unit)
    return tuple(elements) if isinstance(value, tuple) else list(elements)


def _convert_elements(elements: Any, name: str, unit: str | None) -> Iterator[Any]:
    for index, element in enumerate(elements):
        yield convert_quantities(element, f"{name}[{index}]", unit)


def _get_library(value: Any) -> str | None:
    return _classify_type(cast(Hashable, type(value)))


@cache
def _classify_type(value_type: type) -> str | None:
    keys = ((base.__module__.partition(".")[0], base.__name__) for base in value_type.__mro__)
    return next((_QUANTITY_LIBRARIES[key] for key in keys if key in _QUANTITY_LIBRARIES), None)


def _get_elements(value: Any) -> Any:
    """The elements of a container that can hold quantities, or None for any other value."""
    if isinstance(value, list | tuple | ValuesView) or type(value).__name__ == "SpikeTrainList":
        return value
    if isinstance(value, np.ndarray):
        return value.ravel() if value.dtype == object and value.ndim else None
    return value.values() if isinstance(value, Mapping) else None


def _convert_quantity(quantity: Any, name: str, unit: Unit | None) -> Any:
    expected = f"in {unit.symbol}" if unit else "dimensionless"
    library = _get_library(quantity)
    if library not in _READERS:
        raise InputError(
            f"{name} is a {library} quantity, and only Brian2's and Neo's are converted; "
            f"give its magnitude ({name} is {expected})"
        )
    magnitude, factor, actual_symbol = _READERS[library](quantity, unit)
    if factor is None:
        value_text = f" = {reprlib.repr(str(quantity))[1:-1]}" if magnitude.ndim == 0 else ""
        hint = f", or a quantity that converts to {unit.symbol}" if unit else ""
        raise InputError(
            f"{name}{value_text} has the unit {actual_symbol}, but must be {expected}; "
            f"give a plain number{hint}"
        )
    if magnitude.dtype.kind not in "biuf":
        raise InputError(f"{name} must hold real numbers, not {magnitude.dtype}")
    is_index = unit is None and factor == 1 and magnitude.dtype.kind != "f"
    converted = magnitude if is_index else _scale(magnitude, factor)
    return converted if converted.ndim else converted.item()


def _read_brian2(quantity: Any, unit: Unit | None) -> tuple[np.ndarray, float | None, str]:
    """The magnitude, its factor to `unit` (None for another dimension), and its unit's symbol."""
    from brian2 import units

    magnitude = np.asarray(quantity if isinstance(quantity, np.ndarray) else quantity[:])
    if quantity.dim.is_dimensionless:
        return magnitude, 1.0, ""
    if unit and quantity.dim == getattr(units, unit.si_name).dim:
        return magnitude, 10.0**-unit.exponent, ""
    return magnitude, None, str(units.get_unit(quantity.dim))


def _read_quantities(quantity: Any, unit: Unit | None) -> tuple[np.ndarray, float | None, str]:
    """As `_read_brian2`, for the `quantities` package, on which Neo is built."""
    symbol = quantity.dimensionality.string
    return np.asarray(quantity), _get_quantities_factor(symbol, unit), symbol


_READERS: dict[str | None, Any] = {"brian2": _read_brian2, "quantities": _read_quantities}


@lru_cache(maxsize=256)
def _get_quantities_factor(symbol: str, unit: Unit | None) -> float | None:
    import quantities

    source = quantities.Quantity(1.0, symbol).simplified
    if not source.dimensionality:
        return float(_scale(source.magnitude, 1.0))
    if unit is None:
        return None
    ratio = (source / getattr(quantities, unit.si_name)).simplified
    return None if ratio.dimensionality else float(_scale(ratio.magnitude, 10.0**-unit.exponent))


def _scale(magnitude: np.ndarray, factor: float) -> np.ndarray:
    """`magnitude * factor`, as a short decimal wherever it is one to within rounding error."""
    is_single = magnitude.dtype == np.float32
    digit_count, tolerance = (6, 2.0**-24) if is_single else (14, 2.0**-50)
    scaled = magnitude.astype(np.float64) * factor
    with np.errstate(all="ignore"):
        # 10**22 is the largest power of ten that float64 holds exactly.
        decimals = np.clip(digit_count - 1 - np.floor(np.log10(np.abs(scaled))), 0, 22)
        power = 10.0**decimals
        rounded = np.rint(scaled * power) / power
        return np.where(np.abs(rounded - scaled) <= tolerance * np.abs(scaled), rounded, scaled)
