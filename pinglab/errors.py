"""pinglab's exception types. The command line prints them without a traceback."""

import math
from collections.abc import Hashable, Iterable
from difflib import get_close_matches


class PinglabError(Exception):
    """The base of pinglab's exceptions. The message states the cause and how to correct it."""


class InputError(PinglabError, ValueError):
    """An invalid spec, array, file or option. The message names the field and its value."""


def make_non_finite_error(quantity: str) -> PinglabError:
    return PinglabError(
        f"the simulation's {quantity} is no longer finite; check for NaN, very large or negative "
        "weights, and call model.clamp_weights() after each optimiser step"
    )


def format_choices(value: object, valid: Iterable[str]) -> str:
    """The hint for an unknown name: the closest valid name, then all valid names."""
    names = list(valid)
    if not names:
        return "there are none"
    nearest = get_close_matches(str(value).lower(), names, n=1)
    hint = f"did you mean {nearest[0]!r}? " if nearest else ""
    return f"{hint}Choose from: {', '.join(names)}"


def require_choice(field: str, value: object, valid: Iterable[str]) -> None:
    names = list(valid)
    if not isinstance(value, Hashable) or value not in names:
        raise InputError(f"{field} = {value!r} is unknown; {format_choices(value, names)}")


def require_positive(field: str, value: float) -> None:
    if not 0 < value < math.inf:
        raise InputError(f"{field} = {value}: must be a finite number above 0")
