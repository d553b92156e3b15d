"""The base of every description: immutable, validated, and with errors that name the field."""

import reprlib
from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from pinglab.arguments.arrays import require_constant
from pinglab.errors import InputError, format_choices
from pinglab.models.units import convert_quantities, get_unit_suffix

_MAX_REPORTED_ERRORS = 5


def _refuse_bool(value: Any) -> Any:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


NOT_BOOL = BeforeValidator(_refuse_bool)
Finite = Annotated[float, Field(allow_inf_nan=False), NOT_BOOL]
Positive = Annotated[float, Field(gt=0, allow_inf_nan=False), NOT_BOOL]
NonNegative = Annotated[float, Field(ge=0, allow_inf_nan=False), NOT_BOOL]
Seed = Annotated[int, Field(ge=0), NOT_BOOL]


def convert_field(value: Any, name: str, unit: str | None = None) -> Any:
    """Convert a field's quantities and refuse its gradients. pydantic would drop both."""
    if type(value) in (float, int, str):
        return value
    unit = unit or get_unit_suffix(name)
    elements = value if isinstance(value, list | tuple) else [value]
    if unit is None and any(issubclass(kind, Mapping) for kind in set(map(type, elements))):
        return value  # Nested models convert their own fields.
    require_constant(value, name)
    return convert_quantities(value, name, unit)


class Frozen(BaseModel):
    """Brian2 and Neo quantities are converted to the unit that a field's name ends in."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    def __init__(self, /, **fields: Any) -> None:
        owner = type(self).__name__ + (f" {fields['name']!r}" if "name" in fields else "")
        try:
            super().__init__(**self._convert_fields(fields))
        except InputError as error:
            raise InputError(f"{owner}: {error}") from None
        except ValidationError as error:
            # A misspelt key explains the missing one, so it goes first.
            details = sorted(error.errors(), key=lambda detail: detail["type"] != "extra_forbidden")
            lines = (self._format_error(owner, detail) for detail in details[:_MAX_REPORTED_ERRORS])
            raise InputError("\n".join(dict.fromkeys(lines))) from None

    def replace(self, **changes: Any) -> Self:
        """Return a validated copy with some fields changed.

        Parameters
        ----------
        **changes
            New values by field name, in the unit that the name ends in, or as quantities.

        Raises
        ------
        InputError
            If a name is not a field, or the copy is invalid.
        """
        copy = type(self)(**{**dict(self), **changes})
        # Callers read `model_fields_set` to tell the user's settings from defaults.
        copy.model_fields_set.intersection_update(self.model_fields_set | changes.keys())
        return copy

    def model_copy(self, *, update: Mapping[str, Any] | None = None, deep: bool = False) -> Self:
        """Return `replace(**update)`. pydantic's implementation would skip validation."""
        return self.replace(**(update or {}))

    @classmethod
    def _convert_fields(cls, fields: dict[str, Any]) -> dict[str, Any]:
        """`fields` with quantities converted to the unit that each field's name states."""
        return {
            name: convert_field(value, name) if name in cls.__pydantic_fields__ else value
            for name, value in fields.items()
        }

    @classmethod
    def _format_error(cls, owner: str, detail: Mapping[str, Any]) -> str:
        # Tags in parentheses only discriminate between a field's forms.
        field = ".".join(str(key) for key in detail["loc"] if not str(key).startswith("("))
        context = detail.get("ctx", {})
        cause = context.get("error")
        if isinstance(cause, InputError):
            # A list element's error names it; a single model, such as an initialiser, has no name.
            is_list_element = any(isinstance(key, int) for key in detail["loc"][:2])
            if is_list_element and "name" not in cls.model_fields:
                return str(cause)
            return f"{owner}: {detail['loc'][0]}: {cause}" if field else f"{owner}: {cause}"
        match detail["type"]:
            case "extra_forbidden":
                return f"{owner}: {field} is not a field; {format_choices(field, cls.model_fields)}"
            case "missing":
                return f"{owner}: {field} is missing; give it a value"
            case "union_tag_not_found":
                return f"{owner}: {field} needs a `kind`; add one"
            case "union_tag_invalid":
                kinds = context["expected_tags"].replace("'", "").split(", ")
                tag = context["tag"]
                return f"{owner}: {field}.kind = {tag!r} is unknown; {format_choices(tag, kinds)}"
        reason = cause or detail["msg"].replace("Input should", "must")
        return f"{owner}: {field} = {reprlib.repr(detail['input'])}: {reason}"
