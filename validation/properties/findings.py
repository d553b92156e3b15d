"""Check many properties on one subject."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from pinglab.arguments import check_arguments
from pinglab.validation.properties import equivalences, invariants, isolated
from pinglab.validation.properties.subject import Inapplicable, Subject
from pinglab.validation.report import Check, ValidationFailure

Property = Callable[[Subject], Check]

CHECKS: tuple[Property, ...] = (
    invariants.voltage_stays_within_reversals,
    invariants.intervals_respect_refractory_period,
    invariants.rest_stays_at_rest,
    invariants.conductances_equal_closed_form,
    invariants.conductances_superpose,
    isolated.tonic_rate_is_analytic,
    isolated.inhibition_never_advances_first_spike,
    isolated.error_falls_with_dt,
    equivalences.split_run_equals_whole,
    equivalences.batch_order_does_not_matter,
    equivalences.cell_order_does_not_matter,
    equivalences.backends_agree,
    equivalences.fused_gradients_equal_autograd,
)


@check_arguments
@dataclass(frozen=True)
class Findings:
    """The result of `check_all`. `str(findings)` lists every check.

    Attributes
    ----------
    checks, inapplicable
        By function name: the checks that ran, and the failed precondition of each other one.
    """

    checks: dict[str, Check]
    inapplicable: dict[str, str]

    @property
    def passed(self) -> bool:
        """Whether a check ran, and all that ran passed."""
        return bool(self.checks) and all(check.passed for check in self.checks.values())

    def require(self) -> None:
        """Raise `ValidationFailure` if a check failed, or `Inapplicable` if none could run."""
        if not self.passed:
            raise (ValidationFailure if self.checks else Inapplicable)(str(self))

    def __str__(self) -> str:
        lines = []
        for name, check in self.checks.items():
            lines.append(f"{name}: {'passed' if check.passed else f'FAILED, {check.failure}'}")
            lines += [f"  note: {note}" for note in dict.fromkeys(check.notes)]
        lines += [f"{name}: not checked, {reason}" for name, reason in self.inapplicable.items()]
        return "\n".join(lines)


@check_arguments
def check_all(subject: Subject, checks: Iterable[Property] = CHECKS) -> Findings:
    """Run each check whose preconditions hold. A failure is reported, not raised."""
    findings = Findings({}, {})
    for check in checks:
        try:
            findings.checks[check.__name__] = check(subject)
        except Inapplicable as reason:
            findings.inapplicable[check.__name__] = str(reason)
    return findings
