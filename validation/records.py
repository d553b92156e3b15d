"""The JSON schema of validation results: a run's `validation.json`, reference files and reports."""

import math
from pathlib import Path
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BaseModel, ConfigDict, TypeAdapter, ValidationError

from pinglab.errors import InputError
from pinglab.runs.run import VALIDATION_FILE

REFERENCE_HINT = "create one with `pinglab validate SPEC --record FILE` on a machine with Brian2"

# JSON has no NaN or infinity.
type _Measurement = Annotated[
    int | float | None, AfterValidator(lambda x: x if x is not None and math.isfinite(x) else None)
]


class _Record(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)

    def to_dict(self) -> dict[str, Any]:
        return self.model_dump(mode="json")


class DifferenceRecord(_Record):
    """The position of a `Difference`."""

    quantity: str
    population: str
    presentation: int
    step: int
    cell: int


class CheckRecord(_Record):
    """A stored `Check`."""

    name: str
    dtype: str
    passed: bool
    measured: dict[str, _Measurement]
    failure: str | None
    difference: DifferenceRecord | None
    notes: list[str]


class CaseRecord(_Record):
    """A stored `Case`."""

    name: str
    checks: list[CheckRecord]
    stimulus: dict[str, int | float]
    spikes: dict[str, int]
    silent: dict[str, str]
    notes: list[str]
    passed: bool

    @property
    def all_passed(self) -> bool:
        """Whether `passed` is true and is supported by at least one check, with no failure."""
        return self.passed and bool(self.checks) and all(check.passed for check in self.checks)


class ReportRecord(_Record):
    """A stored `Report`."""

    format_version: Literal[1] = 1
    passed: bool
    cases: list[CaseRecord]


class StageRecord(CaseRecord):
    """One stage of the gate. `key` has the digests and versions for which it is valid."""

    format_version: Literal[1]
    key: dict[str, str | dict[str, str]]
    checked_at: str
    caveats: list[str]
    origin: Literal["checked", "cache", "reference", "first link"]


class GateRecord(_Record):
    """The content of a run's `validation.json`. `links` has the gate's stages, by name."""

    format_version: Literal[1] = 1
    passed: bool = False
    links: dict[Literal["reference", "engine"], StageRecord] = {}

    @property
    def all_passed(self) -> bool:
        """Whether `passed` is true and is supported by at least one stage, with no failure."""
        stages = self.links.values()
        return self.passed and bool(stages) and all(stage.all_passed for stage in stages)


def is_reference(path: Path) -> bool:
    """Whether `save_reference` wrote the file at `path`, for any spec."""
    return _is_passed_reference(_parse_record(path.read_bytes()))


def read_reference(path: Path) -> StageRecord:
    """Read a passed reference stage from a reference file, a gate record or a run directory."""
    path = path / VALIDATION_FILE if path.is_dir() else path
    try:
        record = _parse_record(path.read_bytes())
    except OSError as error:
        raise InputError(
            f"cannot read reference {path}: {error.strerror}; {REFERENCE_HINT}"
        ) from None
    stage = record.links.get("reference") if isinstance(record, GateRecord) else record
    if stage is None or not _is_passed_reference(stage):
        raise InputError(
            f"reference {path} is not a record (format 1) of a passed comparison with Brian2; "
            f"{REFERENCE_HINT}"
        )
    return stage


def _parse_record(content: bytes) -> StageRecord | GateRecord | None:
    try:
        return TypeAdapter(StageRecord | GateRecord).validate_json(content, strict=True)
    except ValidationError:
        return None


def _is_passed_reference(record: StageRecord | GateRecord | None) -> bool:
    return isinstance(record, StageRecord) and record.all_passed and "engine" not in record.key
