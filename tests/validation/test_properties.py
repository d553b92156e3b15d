"""Every property on random graphs. `--hypothesis-profile=deep` tries many more."""

from collections import Counter

import pytest
from hypothesis import HealthCheck, given, settings

from pinglab.validation import properties
from pinglab.validation.properties import CHECKS, backends_agree, check_all, subjects

WITHOUT_BRIAN2 = [check for check in CHECKS if check is not backends_agree]
WITHOUT_GRADIENTS = [
    c for c in WITHOUT_BRIAN2 if c is not properties.fused_gradients_equal_autograd
]


def count_labels(strategy, fraction, label_example):
    """Count the labels that `label_example` returns, on a fraction of the profile's examples."""
    label_counts = Counter()

    @settings(
        max_examples=max(1, round(fraction * settings.default.max_examples)),
        suppress_health_check=[HealthCheck.too_slow],
    )
    @given(strategy)
    def run_example(example):
        label_counts.update(["examples", *label_example(example)])

    run_example()
    print(dict(label_counts))
    return label_counts


@pytest.mark.parametrize(
    ("fields", "checks", "fraction"),
    [
        pytest.param({"engine": "fused"}, WITHOUT_BRIAN2, 1, id="fused"),
        pytest.param({"engine": "fused"}, [backends_agree], 0.4, id="agreement"),
        pytest.param({"dtype": "float32"}, WITHOUT_GRADIENTS, 0.6, id="float32"),
        pytest.param({"engine": "eager"}, WITHOUT_GRADIENTS, 0.2, id="eager"),
        pytest.param({"backend": "brian2"}, WITHOUT_GRADIENTS, 0.02, id="brian2"),
    ],
)
def test_properties_hold_on_random_graphs(fields, checks, fraction):
    def label_example(subject):
        findings = check_all(subject, checks)
        assert all(check.passed for check in findings.checks.values()), str(findings)
        return findings.checks

    label_counts = count_labels(subjects(**fields), fraction, label_example)
    rare = [
        check.__name__
        for check in checks
        if label_counts[check.__name__] < label_counts["examples"] // 4
    ]
    assert not rare, "their preconditions were rarely met"


def test_random_graphs_mostly_fire_and_use_every_feature():
    def label_example(subject):
        spec, counts = subject.spec, subject.result.counts
        can_fire = [cells for cells in spec.hidden if cells.has_threshold] + list(spec.outputs)
        features = {
            "all fire": all(counts[cells.name].any() for cells in can_fire),
            "delay": any(p.delay_ms for p in spec.projections),
            "one-to-one": any(p.connectivity == "one_to_one" for p in spec.projections),
            "several inputs": len(spec.inputs) > 1,
            "several outputs": len(spec.outputs) > 1,
            "odd size above 64": any(cells.size > 64 and cells.size % 2 for cells in spec.hidden),
            "state": subject.state is not None,
        }
        kinds = {type(intervention).__name__ for intervention in subject.interventions}
        return [*(name for name, present in features.items() if present), *kinds]

    label_counts = count_labels(subjects(), 150 / settings.default.max_examples, label_example)
    assert label_counts["all fire"] > 0.7 * label_counts["examples"]
    assert label_counts.keys() >= {
        *("delay", "one-to-one", "several inputs", "several outputs", "odd size above 64", "state"),
        *("Delete", "Insert", "Replay", "IndependentJitter", "GroupJitter"),
    }
