"""The results of validation: checks, grouped into cases, grouped into a report."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pinglab.arguments import check_arguments
from pinglab.backends.comparison import Difference as Difference
from pinglab.errors import PinglabError
from pinglab.io.html_tables import format_html_tables
from pinglab.validation.records import CaseRecord, CheckRecord, ReportRecord


class ValidationFailure(PinglabError):
    """An engine disagrees with its reference. `report` has the checks, if there is a report."""

    def __init__(self, message: str, report: "Report | None" = None) -> None:
        super().__init__(message)
        self.report = report


@dataclass(frozen=True)
class Check:
    """The outcome of one comparison.

    Attributes
    ----------
    measured
        The largest errors, with their unit in the key, and how much was compared.
    failure, difference
        The description of the first mismatch, and its position if it is in a trace; else None.
    notes
        What the comparison could not exercise.
    dtype
        The dtype whose tolerances were applied.
    """

    name: str
    measured: dict[str, float]
    failure: str | None = None
    difference: Difference | None = None
    notes: tuple[str, ...] = ()
    dtype: str = "float64"

    @property
    def passed(self) -> bool:
        """Whether there is no failure."""
        return self.failure is None

    def require(self) -> None:
        """Raise `ValidationFailure` unless the check passed."""
        if not self.passed:
            raise ValidationFailure(f"{self.name}: {self.failure}")

    def to_dict(self) -> dict[str, Any]:
        """The check as JSON values, with None for a measurement that is not finite."""
        return CheckRecord.model_validate(self).to_dict()


@dataclass(frozen=True)
class Case:
    """The checks of one network on one stimulus.

    Attributes
    ----------
    stimulus
        Its `rate_hz`, `duration_ms`, `presentations` and `seed`.
    spikes, silent
        By population: the spike count, and for those that never fired, the reason.
    notes
        How the weights were changed, and which projections delivered no spike.
    """

    name: str
    checks: tuple[Check, ...]
    stimulus: dict[str, float]
    spikes: dict[str, int]
    silent: dict[str, str]
    notes: tuple[str, ...]

    @property
    def passed(self) -> bool:
        """Whether there is a check, and all passed."""
        return bool(self.checks) and all(check.passed for check in self.checks)

    @property
    def caveats(self) -> list[str]:
        """What was changed for the checks, and what they left untested."""
        silent = [f"{name!r} stayed silent: {reason}" for name, reason in self.silent.items()]
        check_notes = (note for check in self.checks for note in check.notes)
        return list(dict.fromkeys([*silent, *self.notes, *check_notes]))

    def to_dict(self) -> dict[str, Any]:
        """The case as JSON values."""
        return CaseRecord.model_validate(self).to_dict()


@dataclass(frozen=True, repr=False)
class Report:
    """The `cases` that `validate` ran. `str(report)` lists the failures."""

    cases: tuple[Case, ...]

    @property
    def passed(self) -> bool:
        """Whether there is a case, and all passed."""
        return bool(self.cases) and all(case.passed for case in self.cases)

    @property
    def failures(self) -> list[tuple[Case, Check]]:
        """Each failed check, with its case."""
        return [(case, check) for case in self.cases for check in case.checks if not check.passed]

    def require(self) -> None:
        """Raise `ValidationFailure` unless the report passed."""
        if not self.passed:
            raise ValidationFailure(str(self), self)

    @check_arguments
    def save_plots(self, directory: str | Path) -> list[Path]:
        """Plot the traces of each failure that has a `difference`, and return the PNG paths."""
        from pinglab.validation.figures import save_plots

        return save_plots(self, Path(directory))

    def to_dict(self) -> dict[str, Any]:
        """The report as JSON values."""
        return ReportRecord.model_validate(self).to_dict()

    def __repr__(self) -> str:
        n_checks = sum(len(case.checks) for case in self.cases)
        return f"<Report: {len(self.failures)} of {n_checks} checks failed>"

    def _repr_html_(self) -> str:
        rows = [
            {"case": case.name, "check": check.name, "result": check.failure or "passed"}
            | check.measured
            for case in self.cases
            for check in case.checks
        ]
        return format_html_tables(str(self).splitlines()[0], {"Checks": rows})

    def __str__(self) -> str:
        n_checks = sum(len(case.checks) for case in self.cases)
        if self.passed:
            return f"Validation passed all {n_checks} checks."
        lines = [f"  {case.name}, {check.name}: {check.failure}" for case, check in self.failures]
        return "\n".join([f"Validation failed {len(lines)} of {n_checks} checks:", *lines])
