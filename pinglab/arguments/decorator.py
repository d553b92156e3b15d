"""Check a public function's arguments against its annotations, and convert their units.

    @check_arguments
    def get_rate(spikes: Spikes, window_ms: float = 5.0, cells: Sequence[int] | None = None): ...

The decorator goes on a function or method (below `@classmethod` or `@staticmethod`), or on a class
(above `@dataclass`), whose `__init__` it then checks. `Frozen` models check their own fields.

A parameter whose name ends in a unit (`_ms`, `_hz`, `_mv`, `_na`, `_us`, `_nf`, `_s`) has its
quantities converted by `convert_quantities`, whatever its annotation. The annotation then decides:

- `float`, `int`: Python and NumPy numbers, and 0-d arrays and tensors; for `int`, also a float
  with an integral value. Not a bool, a quantity, or a tensor that requires a gradient.
- `bool`: also NumPy's, 0 and 1. `Literal[...]`: one of the values.
- `Path`: a `str` or `os.PathLike`, passed on as a `Path`.
- `np.ndarray`: any array, tensor or nested list, passed on as an array.
- `Iterable[X]`, `Sequence[X]`, `list[X]`, `tuple[X, ...]`, `tuple[X, Y]`: any iterable but a
  string or, except for `Iterable`, a mapping. An iterator given for `Iterable[X]` is not consumed;
  its elements are checked as they are read.
- `Mapping[K, V]`, `dict[K, V]`: anything with `keys`. Any other class: an instance. A union: any
  of its members.
- `Any`, a protocol, or a name imported only under `TYPE_CHECKING`: not checked. Read an array that
  is annotated `Any` with `to_real_array`, which refuses a quantity of the wrong unit.

Anything else raises an `InputError` that names the parameter, the value and the expected type.
A class can say how to obtain an instance, for that message, in an attribute `argument_hint`.
Defaults are not checked, nor are ranges. Annotations are read at the first call.
"""

import inspect
import numbers
import os
import reprlib
import typing
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from functools import cache, partial, wraps
from pathlib import Path
from types import NoneType, UnionType
from typing import Annotated, Any, ForwardRef, Literal, NamedTuple, TypeAliasType, Union

import numpy as np

from pinglab.arguments.arrays import require_constant, to_numpy, to_real_array
from pinglab.errors import InputError, format_choices
from pinglab.models.timesteps import to_decimal_float
from pinglab.models.units import convert_quantities, get_unit_suffix, is_quantity

# What a converter returns for a value of another type.
_MISMATCH: Any = object()
_ITERABLE_TYPES = (Iterable, Collection, Sequence, list, tuple)


class _Rule(NamedTuple):
    """How the values of one annotation are checked."""

    expected: str  # completes "must be ..."
    convert: Callable[[Any, str], Any]  # from (value, name), to the value to pass on or _MISMATCH
    exact_types: frozenset[type] = frozenset()  # passed on without calling `convert`
    literals: tuple[str, ...] = ()


_UNCHECKED = _Rule("any value", lambda value, name: value)


def check_arguments[Target: Callable[..., Any]](target: Target) -> Target:
    """Decorate a function or class as the module's docstring describes."""
    if isinstance(target, type):
        target.__init__ = check_arguments(target.__init__)  # type: ignore[misc]
        return target
    get_checkers = cache(partial(_build_checkers, target))

    @wraps(target)
    def call_checked(*args: Any, **kwargs: Any) -> Any:
        positional, variadic, by_keyword, variadic_keyword = get_checkers()
        checked = [check(value) for check, value in zip(positional, args, strict=False)]
        checked += map(variadic, args[len(positional) :])
        for name, value in kwargs.items():
            kwargs[name] = by_keyword.get(name, variadic_keyword)(value)
        return target(*checked, **kwargs)

    return typing.cast(Target, call_checked)


def check_argument(value: Any, name: str, annotation: Any) -> Any:
    """Check and convert one value, as `check_arguments` would for `name: annotation`."""
    return _build_checker(name, _build_rule(annotation, {}))(value)


def _build_checkers(function: Callable[..., Any]) -> tuple[Any, ...]:
    namespace = getattr(inspect.unwrap(function), "__globals__", {})
    positional, by_keyword = [], {}
    variadic = variadic_keyword = _build_checker("", _UNCHECKED)
    for name, parameter in inspect.signature(function).parameters.items():
        check = _build_checker(name, _build_rule(parameter.annotation, namespace))
        if parameter.kind is parameter.VAR_POSITIONAL:
            variadic = check
        elif parameter.kind is parameter.VAR_KEYWORD:
            variadic_keyword = check
        else:
            if parameter.kind is not parameter.KEYWORD_ONLY:
                positional.append(check)
            if parameter.kind is not parameter.POSITIONAL_ONLY:
                by_keyword[name] = check
    return positional, variadic, by_keyword, variadic_keyword


def _build_checker(name: str, rule: _Rule) -> Callable[[Any], Any]:
    has_unit, exact_types = get_unit_suffix(name) is not None, rule.exact_types

    def check(value: Any) -> Any:
        if type(value) in exact_types:
            return value
        return _apply_rule(rule, convert_quantities(value, name) if has_unit else value, name)

    return check


def _apply_rule(rule: _Rule, value: Any, name: str) -> Any:
    converted = rule.convert(value, name)
    if converted is not _MISMATCH:
        return converted
    if rule.literals and isinstance(value, str):
        raise InputError(f"{name} = {value!r} is unknown; {format_choices(value, rule.literals)}")
    value_text = " ".join(reprlib.repr(value).split())
    raise InputError(f"{name} = {value_text} ({type(value).__name__}): must be {rule.expected}")


def _build_rule(annotation: Any, namespace: dict[str, Any]) -> _Rule:
    build = partial(_build_rule, namespace=namespace)
    if isinstance(annotation, str | ForwardRef):
        source = annotation if isinstance(annotation, str) else annotation.__forward_arg__
        try:
            return build(eval(source, namespace))
        except NameError:
            return _UNCHECKED
    if isinstance(annotation, TypeAliasType):
        return build(annotation.__value__)
    origin, arguments = typing.get_origin(annotation) or annotation, typing.get_args(annotation)
    if origin is Annotated:
        return build(arguments[0])
    if origin is Literal:
        return _build_literal_rule(arguments)
    if origin in (Union, UnionType):
        return _build_union_rule([build(member) for member in arguments])
    if origin in _SCALAR_RULES:
        return _SCALAR_RULES[origin]
    if origin is tuple and arguments and arguments[-1] is not ...:
        return _build_tuple_rule([build(element) for element in arguments])
    if origin in _ITERABLE_TYPES:
        return _build_iterable_rule(origin, build(arguments[0]) if arguments else _UNCHECKED)
    if origin in (Mapping, dict):
        return _build_mapping_rule(*map(build, arguments or (Any, Any)))
    is_class = isinstance(origin, type) and origin not in (Any, object, inspect.Parameter.empty)
    if not is_class or getattr(origin, "_is_protocol", False):
        return _UNCHECKED
    article = "an" if origin.__name__[0] in "AEIO" else "a"
    hint = getattr(origin, "argument_hint", "")
    return _build_instance_rule(origin, f"{article} {origin.__name__}" + (hint and f" ({hint})"))


def _build_instance_rule(expected_type: type, expected: str) -> _Rule:
    def convert(value: Any, name: str) -> Any:
        return value if isinstance(value, expected_type) else _MISMATCH

    return _Rule(expected, convert, frozenset({expected_type}))


def _build_literal_rule(values: tuple[Any, ...]) -> _Rule:
    value_types = tuple(map(type, values))

    def convert(value: Any, name: str) -> Any:
        return value if isinstance(value, value_types) and value in values else _MISMATCH

    literals = tuple(value for value in values if isinstance(value, str))
    return _Rule(" or ".join(map(repr, values)), convert, literals=literals)


def _build_union_rule(members: list[_Rule]) -> _Rule:
    if _UNCHECKED in members:
        return _UNCHECKED
    exact_types = frozenset[type]().union(*(member.exact_types for member in members))

    def convert(value: Any, name: str) -> Any:
        if type(value) in exact_types:
            return value
        results = (member.convert(value, name) for member in members)
        return next((result for result in results if result is not _MISMATCH), _MISMATCH)

    expected = " or ".join(member.expected for member in members)
    return _Rule(expected, convert, exact_types, sum((member.literals for member in members), ()))


def _is_iterable(value: Any) -> bool:
    if isinstance(value, str | bytes) or getattr(value, "ndim", None) == 0:
        return False
    return isinstance(value, Iterable) or hasattr(type(value), "__getitem__")


def _build_iterable_rule(origin: type, element_rule: _Rule) -> _Rule:
    def convert(value: Any, name: str) -> Any:
        if not _is_iterable(value) or (origin is not Iterable and isinstance(value, Mapping)):
            return _MISMATCH
        if isinstance(value, Iterator):
            checked = (
                _apply_rule(element_rule, element, f"{name}[{index}]")
                for index, element in enumerate(value)
            )
            if origin is Iterable:
                return value if element_rule is _UNCHECKED else checked
            value = list(checked)
        # Reading the elements of any other iterable, such as a DataLoader, may be costly.
        in_memory = isinstance(value, list | tuple | set | dict) or hasattr(value, "ndim")
        if element_rule is _UNCHECKED or not in_memory:
            return value
        if element_rule.exact_types.issuperset(map(type, value)):
            return value
        elements = list(value)
        converted = [element_rule.convert(element, name) for element in elements]
        if any(element is _MISMATCH for element in converted):
            return _MISMATCH
        if all(new is old for new, old in zip(converted, elements, strict=True)):
            return value
        return tuple(converted) if origin is tuple else converted

    detail = "" if element_rule is _UNCHECKED else f" (each element {element_rule.expected})"
    return _Rule(f"a list{detail}", convert)


def _build_tuple_rule(element_rules: list[_Rule]) -> _Rule:
    def convert(value: Any, name: str) -> Any:
        if not _is_iterable(value) or isinstance(value, Mapping):
            return _MISMATCH
        elements = tuple(value)
        if len(elements) != len(element_rules):
            return _MISMATCH
        pairs = zip(element_rules, elements, strict=True)
        converted = tuple(rule.convert(element, name) for rule, element in pairs)
        return _MISMATCH if any(element is _MISMATCH for element in converted) else converted

    return _Rule(f"a tuple ({', '.join(rule.expected for rule in element_rules)})", convert)


def _build_mapping_rule(key_rule: _Rule, value_rule: _Rule) -> _Rule:
    def convert(value: Any, name: str) -> Any:
        # A torch ParameterDict has `keys`, but is not a Mapping.
        if not hasattr(value, "keys"):
            return _MISMATCH
        if any(key_rule.convert(key, name) is _MISMATCH for key in value.keys()):  # noqa: SIM118
            return _MISMATCH
        if value_rule is _UNCHECKED or not isinstance(value, dict):
            return value
        converted = {key: _apply_rule(value_rule, value[key], f"{name}[{key!r}]") for key in value}
        return value if all(converted[key] is value[key] for key in value) else converted

    detail = "" if key_rule is _UNCHECKED else f" (each key {key_rule.expected})"
    return _Rule(f"a mapping{detail}", convert)


def _convert_float(value: Any, name: str) -> Any:
    if getattr(value, "ndim", None) == 0 and not isinstance(value, np.generic):
        require_constant(value, name)
        value = convert_quantities(value, name) if is_quantity(value) else to_numpy(value)[()]
        value = to_decimal_float(value) if isinstance(value, np.floating) else value
    if isinstance(value, bool | np.timedelta64) or not isinstance(value, numbers.Real):
        return _MISMATCH
    return value if isinstance(value, int | float | np.generic) else float(value)


def _convert_int(value: Any, name: str) -> Any:
    number = _convert_float(value, name)
    if number is _MISMATCH or isinstance(number, numbers.Integral):
        return number
    return int(number) if number.is_integer() else _MISMATCH


def _convert_bool(value: Any, name: str) -> Any:
    if getattr(value, "ndim", None) == 0:
        value = value.item()
    return bool(value) if isinstance(value, int) and value in (0, 1) else _MISMATCH


def _convert_path(value: Any, name: str) -> Any:
    return Path(value) if isinstance(value, str | os.PathLike) else _MISMATCH


def _convert_array(value: Any, name: str) -> Any:
    if isinstance(value, np.ndarray) and not is_quantity(value):
        return value
    is_array = isinstance(value, list | tuple | range) or hasattr(value, "__array__")
    return to_real_array(value, name) if is_array else _MISMATCH


_SCALAR_RULES: dict[Any, _Rule] = {
    **dict.fromkeys([None, NoneType], _build_instance_rule(NoneType, "None")),
    str: _build_instance_rule(str, "a string"),
    float: _Rule("a number", _convert_float, frozenset({float, int})),
    int: _Rule("an integer", _convert_int, frozenset({int})),
    bool: _Rule("True or False", _convert_bool, frozenset({bool})),
    Path: _Rule("a path", _convert_path, frozenset({type(Path())})),
    np.ndarray: _Rule("an array", _convert_array),
}
