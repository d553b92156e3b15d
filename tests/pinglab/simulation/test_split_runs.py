"""Interventions in a run that is continued with `state=`."""

from dataclasses import replace
from itertools import pairwise

import numpy as np
import pytest
from general_graph import FLOAT64_BACKENDS, build_varied_spec, make_input

import pinglab
from pinglab import InputError, Spikes, State
from pinglab.interventions import Delete, GroupJitter, IndependentJitter, Insert, Replay, stream
from pinglab.spec.random_streams import derive_stream_key
from pinglab.spec.sampling import sample_trains

SPEC = build_varied_spec(21, 5)
X = make_input(SPEC, batch=2, duration_ms=12)
SEGMENTS = [X.take_steps(start, stop) for start, stop in pairwise([0, 23, 24, 60])]
INTERVENTIONS = [
    Insert("e", rate_hz=200),
    Delete("e", probability=0.4),
    Insert("e", rate_hz=20),
    Delete("eye", probability=0.5),
    Insert("ear", rate_hz=300),
]


@pytest.fixture(scope="module")
def model():
    return pinglab.compile(SPEC, dtype="float64")


def join_spikes(results, population):
    return Spikes.join_in_time([result.numpy().spikes[population] for result in results])


def sample_passive_spikes(model, state, rate_hz=500, **options):
    """The passive cells never fire, so they send only inserted spikes."""
    insertion = Insert("passive", rate_hz=rate_hz)
    return model(X, "spikes", state, interventions=insertion, **options).numpy()


@pytest.mark.parametrize("backend", FLOAT64_BACKENDS)
def test_a_split_run_equals_the_unsplit_run_under_interventions(model, backend):
    options = {"interventions": INTERVENTIONS, "first_presentation": 7}
    unsplit = model(X, "spikes", **options).numpy()
    split_model, results = pinglab.compile(SPEC, **FLOAT64_BACKENDS[backend]), []
    for segment in SEGMENTS:
        results.append(
            split_model(segment, "spikes", results[-1].state if results else None, **options)
        )
    for population, expected in unsplit.spikes.items():
        assert join_spikes(results, population) == expected
    assert [result.state.elapsed_steps for result in results] == [23, 24, 60]
    assert results[-1].state.insertion_cursors == unsplit.state.insertion_cursors


def test_a_stream_equals_the_unsplit_run_under_interventions(model):
    unsplit = model(X, "spikes", interventions=INTERVENTIONS)
    assert join_spikes(stream(model, SEGMENTS, "spikes", INTERVENTIONS), "e") == unsplit.spikes["e"]


def test_reset_hidden_gives_each_input_new_presentation_indices(model):
    _, second = stream(model, [X, X], "spikes", INTERVENTIONS, reset_hidden=True)
    expected = model(X, "spikes", interventions=INTERVENTIONS, first_presentation=X.batch)
    assert second.spikes["e"] == expected.spikes["e"]


@pytest.mark.parametrize(
    "jitter", [IndependentJitter("i", sigma_ms=0.4), GroupJitter("i", sigma_ms=0.4, window_ms=1.4)]
)
def test_jitter_far_from_a_boundary_equals_that_of_the_unsplit_run(model, jitter):
    dense = np.zeros((60, 2, 5), bool)
    dense[[12, 14, 17, 42, 44, 47]] = True
    spikes = Spikes.from_dense(dense, SPEC.dt_ms)

    def run_steps(start, stop, state=None):
        replay = Replay("i", spikes=spikes.take_steps(start, stop))
        return model(X.take_steps(start, stop), "spikes", state, interventions=[replay, jitter])

    first = run_steps(0, 30)
    second = run_steps(30, 60, first.state)
    assert join_spikes([first, second], "i") == run_steps(0, 60).spikes["i"] != spikes


@pytest.mark.parametrize("rate_hz", [0, 1e-300, 30, 5000])
def test_inserted_spikes_are_one_bernoulli_train_over_time_and_cells(model, rate_hz):
    probability = np.full((2, 1), rate_hz * SPEC.dt_ms / 1000)
    key = np.uint64(derive_stream_key(0, "Insert/passive/1"))
    expected = sample_trains(probability, X.n_steps * 5, key, np.arange(2))
    actual = sample_passive_spikes(model, None, rate_hz).spikes["passive"]
    np.testing.assert_array_equal(actual.indices, expected)


def test_an_insertion_that_starts_late_draws_new_spikes_at_its_rate(model):
    first = sample_passive_spikes(model, None)
    # Drawing the train up to this step would take minutes.
    late = sample_passive_spikes(model, replace(first.state, elapsed_steps=2**32 - X.n_steps))
    assert late.spikes["passive"] != first.spikes["passive"]
    assert late.spikes["passive"].n_spikes == pytest.approx(60, abs=4 * 60**0.5)
    with pytest.raises(InputError, match="elapsed_steps = 4,294,967,296"):
        sample_passive_spikes(model, late.state)
    assert model(X, state=late.state).state.elapsed_steps == 2**32 + X.n_steps


def test_a_state_built_from_arrays_starts_at_step_zero(model):
    first = sample_passive_spikes(model, None)
    *arrays, _, _ = vars(first.state).values()
    for state in State(*arrays), replace(first.state, elapsed_steps=0):
        assert sample_passive_spikes(model, state).spikes["passive"] == first.spikes["passive"]


@pytest.mark.parametrize("elapsed_steps", [-1, 0.5, None])
def test_an_invalid_clock_is_refused(model, elapsed_steps):
    with pytest.raises(InputError, match=r"state\.elapsed_steps"):
        model(X, state=replace(State.initial(SPEC, 2), elapsed_steps=elapsed_steps))
