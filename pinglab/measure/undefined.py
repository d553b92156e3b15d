"""The value of an undefined measurement."""

import math
from typing import Self


class Undefined(float):
    """A NaN subclass whose `reason` records why a measurement is undefined."""

    reason: str

    def __new__(cls, reason: str) -> Self:
        value = super().__new__(cls, math.nan)
        value.reason = reason
        return value

    def __reduce__(self) -> tuple[type[Self], tuple[str]]:
        return type(self), (self.reason,)

    def __repr__(self) -> str:
        return f"undefined ({self.reason})"
