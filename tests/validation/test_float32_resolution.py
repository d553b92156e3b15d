"""Validation of a spec that float32 cannot resolve."""

import pytest

import pinglab
from pinglab.validation import validate

SPEC = pinglab.ping_classifier(n_in=40, n_e=16, n_i=4, n_out=3).replace(dt_ms=0.002)


def test_only_float64_is_compared_and_a_caveat_says_why():
    for case in validate(SPEC, duration_ms=0.5).cases:
        assert {check.dtype for check in case.checks} == {"float64"}
        assert any("dt_ms = 0.002 is too small for float32" in caveat for caveat in case.caveats)


def test_float32_alone_is_refused():
    with pytest.raises(pinglab.InputError, match="too small for float32"):
        validate(SPEC, dtypes=["float32"], duration_ms=0.5)
