import inspect
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pytest
import torch
from brian2 import ms, mV

from pinglab import InputError, Spec
from pinglab.arguments import check_argument, check_arguments


@check_arguments
def echo_arguments(count: int, /, window_ms: float = 1.0, *names: str, rate_hz: Any = 0, **rest):
    return count, window_ms, names, rate_hz, rest


def test_decorator_converts_every_kind_of_parameter():
    result = echo_arguments(2.0, 6 * ms, "e", rate_hz=[1 / ms], count="other")
    assert result == (2, 6.0, ("e",), [1000.0], {"count": "other"})
    assert list(inspect.signature(echo_arguments).parameters)[:2] == ["count", "window_ms"]
    with pytest.raises(InputError, match=r"names = 3 \(int\): must be a string"):
        echo_arguments(1, 1.0, 3)
    with pytest.raises(InputError, match=r"window_ms = 6.* mV has the unit V, but must be in ms"):
        echo_arguments(1, window_ms=6 * mV)


def test_decorator_checks_a_dataclass():
    @check_arguments
    @dataclass(frozen=True)
    class Window:
        duration_ms: float

    assert Window(6 * ms).duration_ms == 6
    with pytest.raises(InputError, match="duration_ms = None"):
        Window(None)


@pytest.mark.parametrize(
    ("annotation", "value", "expected"),
    [
        (float, np.float32(0.5), 0.5),
        (float, torch.tensor(0.5), 0.5),
        (int, np.array(3), 3),
        (int, 1e3, 1000),
        (bool, np.True_, True),
        (Path, "a", Path("a")),
        (str | Path, "a", "a"),
        (Literal["a", "b"] | None, None, None),
        (Sequence[int], torch.tensor([1, 2]), [1, 2]),
        (Sequence[int], iter([1, 2]), [1, 2]),
        (Sequence[int], range(2), range(2)),
        (tuple[float, float], [1, 2], (1, 2)),
        (str | Iterable[str], ("a",), ("a",)),
        (Mapping[str, float], {"a": np.array(1.0)}, {"a": 1}),
        (Callable[[], int], int, int),
        ("NotImported | None", 3, 3),
    ],
)
def test_compatible_values_are_accepted(annotation, value, expected):
    assert check_argument(value, "x", annotation) == expected


@pytest.mark.parametrize(
    ("annotation", "value"),
    [
        *((float, value) for value in ("1", None, True, [1.0], np.ones(2), 1j, 1 * ms)),
        *((int, value) for value in (1.5, np.nan, np.inf, True)),
        (float, torch.nn.Parameter(torch.tensor(1.0))),
        (Sequence[float], torch.ones(2, requires_grad=True)),
        (Sequence[float], [1, 2] * ms),
        (np.ndarray, [1, 2] * ms),
        (bool, "no"),
        (Path, 3),
        (Literal["a", "b"], "c"),
        (Literal["a", "b"], np.ones(2)),
        *((Iterable[str], value) for value in ("ab", None, [1], np.float64(1))),
        (tuple[float, float], (1, 2, 3)),
        (Mapping[str, Any], [1]),
        (Mapping[str, Any], {1: 1}),
        (Spec | None, "spec.toml"),
    ],
)
def test_wrong_types_are_refused(annotation, value):
    with pytest.raises(InputError, match=r"^argument\b"):
        check_argument(value, "argument", annotation)


def test_iterator_is_checked_as_it_is_read():
    source = iter([1, "2"])
    checked = check_argument(source, "cells", Iterable[int])
    assert source.__length_hint__() == 2
    assert next(checked) == 1
    with pytest.raises(InputError, match=r"cells\[1\] = '2'"):
        next(checked)
