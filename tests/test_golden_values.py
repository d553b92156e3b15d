"""Seeded draws, digests, traces and gradients equal those of release 1."""

import pytest
from golden_values import EXACT_GROUPS, SIMULATED_GROUPS
from release_fixtures import assert_arrays_match, load_expected

# Relative to each array's largest magnitude. Spike times are compared exactly.
FLOAT64_TOLERANCE = 1e-10


@pytest.mark.parametrize("group", EXACT_GROUPS)
def test_digests_and_draws_are_identical(group):
    assert_arrays_match(EXACT_GROUPS[group](), load_expected("golden.npz", group))


@pytest.mark.parametrize("group", SIMULATED_GROUPS)
def test_simulation_matches_to_float64_rounding(group):
    expected = load_expected("golden.npz", group)
    assert_arrays_match(SIMULATED_GROUPS[group](), expected, FLOAT64_TOLERANCE)
