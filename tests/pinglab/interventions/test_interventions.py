import numpy as np
import pytest
import torch
from general_graph import RECORD_ALL, assert_same, build_varied_spec, make_input, make_projection
from hypothesis import given
from hypothesis import strategies as st

import pinglab
from pinglab import InputError, Spikes
from pinglab.interventions import (
    Delete,
    GroupJitter,
    IndependentJitter,
    Insert,
    InsertProjection,
    Replay,
    ScaleProjection,
    rewire,
    stream,
)
from pinglab.interventions.transmission import move_spikes, reflect_into_range

SPEC = build_varied_spec()
X = make_input(SPEC)
seeds = st.integers(0, 2**32)


@pytest.fixture(scope="module")
def model():
    return pinglab.compile(SPEC, dtype=torch.float64)


def replay_spikes(model, dense, *interventions):
    """The spikes that the I cells send when they replay `dense` under some interventions."""
    replay = Replay("i", spikes=Spikes.from_dense(dense, SPEC.dt_ms))
    x = pinglab.silence(len(dense) * SPEC.dt_ms, SPEC.dt_ms, SPEC.n_channels, dense.shape[1])
    return model(x, "spikes:i", interventions=[replay, *interventions]).numpy().spikes["i"]


def test_both_engines_agree_under_every_intervention(model):
    baseline = model(X, RECORD_ALL)
    interventions = [
        Delete("e", probability=0.3),
        Insert("e", rate_hz=50),
        Delete("e", probability=0.2),
        Replay("i", spikes=baseline.spikes["i"]),
        IndependentJitter("i", sigma_ms=1),
        GroupJitter("eye", sigma_ms=2, window_ms=5),
        Insert("passive", rate_hz=100),
    ]
    eager = pinglab.compile(SPEC, engine="eager", dtype=torch.float64)
    results = [
        engine(X, RECORD_ALL, interventions=interventions, first_presentation=7)
        for engine in (eager, model)
    ]
    assert_same(*results)
    assert results[0].spikes["e"] != baseline.spikes["e"]


def test_replaying_a_populations_own_spikes_changes_nothing(model):
    baseline = model(X, RECORD_ALL)
    assert_same(
        model(X, RECORD_ALL, interventions=Replay("i", spikes=baseline.spikes["i"])), baseline, 0
    )


@given(st.floats(0, 1), st.floats(0, 500), seeds)
def test_deletion_and_insertion_do_not_affect_resets(probability, rate_hz, seed):
    # Without a loop, the E cells' spikes do not affect their own voltage.
    spec = pinglab.ping_classifier(n_in=60, n_e=20, loop_strength=0)
    model, x = pinglab.compile(spec), make_input(spec, rate_hz=400)
    baseline = model(x, RECORD_ALL)
    deleted = model(x, RECORD_ALL, interventions=Delete("e", probability=probability, seed=seed))
    inserted = model(x, RECORD_ALL, interventions=Insert("e", rate_hz=rate_hz, seed=seed))
    fewer, original, more = (
        set(result.spikes["e"].indices) for result in (deleted, baseline, inserted)
    )
    assert original and fewer <= original <= more
    assert torch.equal(deleted.voltage["e"], baseline.voltage["e"])
    assert torch.equal(inserted.voltage["e"], baseline.voltage["e"])


def test_deletion_and_insertion_have_their_rates():
    cells = pinglab.ConductanceLIF(name="e", size=100, tonic_us={"ampa": 50}, refractory_ms=1)
    model = pinglab.compile(pinglab.Spec(receptors=SPEC.receptors, populations=[cells]))

    def measure_rate_hz(*interventions):
        return model(pinglab.silence(500, batch=2), interventions=interventions).rate_hz("e").mean()

    half = Delete("e", probability=0.5)
    assert measure_rate_hz(Delete("e", probability=0.8)) == pytest.approx(200, rel=0.03)
    assert measure_rate_hz(half, half) == pytest.approx(250, rel=0.03)
    assert measure_rate_hz(Insert("e", rate_hz=2000)) == pytest.approx(1000 + 0.9 * 2000, rel=0.01)
    assert measure_rate_hz(Insert("e", rate_hz=2000), Delete("e", probability=1)) == 0


def test_draws_do_not_depend_on_the_batch(model):
    interventions = [
        Delete("e", probability=0.5),
        Insert("i", rate_hz=80),
        IndependentJitter("eye", sigma_ms=2),
        GroupJitter("ear", sigma_ms=2),
    ]
    reference = model(X, interventions=interventions)
    last = model(X.take_presentations(2, 3), interventions=interventions, first_presentation=2)
    assert torch.equal(last.logits, reference.logits[2:])


@given(
    kind=st.sampled_from([IndependentJitter, GroupJitter]),
    sigma_ms=st.floats(0, 100),
    density=st.floats(0, 1),
    n_steps=st.integers(1, 300),
    seed=seeds,
)
def test_jitter_preserves_every_cells_count(model, kind, sigma_ms, density, n_steps, seed):
    dense = np.random.default_rng(seed).random((n_steps, 2, 13)) < density
    sent = replay_spikes(model, dense, kind("i", sigma_ms=sigma_ms, seed=seed))
    np.testing.assert_array_equal(sent.counts(), dense.sum(0))


@pytest.mark.parametrize("kind", [IndependentJitter, GroupJitter])
def test_jitter_has_its_spread_within_or_between_volleys(model, kind):
    dense = np.zeros((200, 1000, 13), bool)
    dense[100] = True
    times_ms = replay_spikes(model, dense, kind("i", sigma_ms=3)).times_ms.reshape(1000, 13)
    assert times_ms.mean() == pytest.approx(20, abs=0.3)
    assert times_ms.std() == pytest.approx(3, rel=0.07)
    assert np.ptp(times_ms, axis=1).any() == (kind is IndependentJitter)


def test_reflection_folds_at_both_ends():
    assert reflect_into_range(np.arange(-3, 9), 1, 4).tolist() == [
        3,
        4,
        3,
        2,
        1,
        2,
        3,
        4,
        3,
        2,
        1,
        2,
    ]
    assert reflect_into_range(np.array([-5, 9]), 2, 2).tolist() == [2, 2]


@pytest.mark.parametrize(
    ("proposed", "expected"),
    [([5, 5, 5, 5], [4, 5, 6, 7]), ([5, 5, 6, 0], [0, 4, 5, 6]), ([9, 9, 9, 1], [1, 7, 8, 9])],
)
def test_colliding_spikes_take_the_nearest_free_step_later_first(proposed, expected):
    spikes = Spikes(np.arange(4), 10, 1, 1, 0.1)
    assert move_spikes(spikes, np.array(proposed)).steps.tolist() == expected


def test_a_gradient_through_an_intervention_is_refused(model):
    result = model(X, interventions=Delete("e", probability=0.1))
    with pytest.raises(InputError, match="no gradient is defined"):
        (result.logits.sum() + model(X).logits.sum()).backward()


@pytest.mark.parametrize(
    ("make_intervention", "message"),
    [
        (lambda: Delete("e", probability=80), "probability = 80"),
        (lambda: Delete("votes", probability=0.1), "population = 'votes' is unknown"),
        (lambda: Insert("e", rate_hz=6000), "one spike per step"),
        (lambda: Replay("i", spikes=X), "where this call needs"),
        (lambda: IndependentJitter("i", sigma_ms=1), "put Replay"),
        (lambda: ScaleProjection("e_i", factor=2), "through `rewire`"),
    ],
)
def test_bad_interventions_are_refused(model, make_intervention, message):
    with pytest.raises(InputError, match=message):
        model(X, interventions=[make_intervention()])


def test_rewiring_keeps_the_other_weights_and_the_original():
    weights = pinglab.draw_weights(SPEC, seed=1)
    inserted = InsertProjection(make_projection("i", "passive", "gaba", 0.1), seed=5)
    spec, changed = rewire(SPEC, weights, inserted, ScaleProjection("e_i", factor=3))
    np.testing.assert_array_equal(
        changed.pop("i_passive"), pinglab.draw_weights(spec, 5)["i_passive"]
    )
    for name, original in pinglab.draw_weights(SPEC, seed=1).items():
        np.testing.assert_array_equal(weights[name], original)
        np.testing.assert_array_equal(changed[name], original * (3 if name == "e_i" else 1))


def test_a_stream_preserves_hidden_state_and_clears_outputs(model):
    reference = model(X, RECORD_ALL)
    segments = X.take_steps(0, 60), X.take_steps(60, 150)
    first, second = stream(model, segments, RECORD_ALL)
    assert torch.equal(second.voltage["e"], reference.voltage["e"][60:])
    # Outputs start from 0, so their first step lacks only the decayed state.
    decayed_state = first.state.output["votes"] * np.exp(-0.2 / 3)
    assert decayed_state.all()
    torch.testing.assert_close(
        second.voltage["votes"][0] + decayed_state, reference.voltage["votes"][60]
    )
    assert_same(
        stream(model, segments, RECORD_ALL, reset_hidden=True)[1], model(segments[1], RECORD_ALL)
    )


def test_each_input_of_a_stream_gets_new_draws(model):
    results = stream(model, [X, X], "spikes", [Insert("passive", rate_hz=100)])
    assert results[0].spikes["passive"] != results[1].spikes["passive"]


def test_iterator_arguments_apply_to_every_input_of_a_stream(model):
    silenced = (Delete(name, probability=1) for name in ["e"])
    _, later = stream(model, [X, X], iter(["spikes"]), silenced)
    assert later.spikes["e"].n_spikes == 0 < model(X).counts["e"].sum()
