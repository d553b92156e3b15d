"""Each figure's measurement, compared with an independently derived value."""

import numpy as np
import pytest
from tiny_study import TINY, make_untrained_network

import pinglab
from pinglab.experiments import measuring, trained
from pinglab.experiments.figures import (
    FIGURES,
    convergence,
    decoder,
    fig4,
    fig7,
    fig8,
    fig10,
    operations,
)
from pinglab.experiments.networks import LOOP_OFF, LOOP_ON, TR04, TR06


@pytest.fixture(scope="module")
def network():
    return make_untrained_network(LOOP_ON)


def score_unperturbed(network):
    return network.score(network.simulate_batches(network.compile_model("final")))


def test_scores_match_evaluate(network):
    expected = pinglab.evaluate(network.compile_model("final"), network.test_images)
    assert expected.rates_hz["i"] > 0
    values = [expected.accuracy, *expected.rates_hz.values()]
    assert list(score_unperturbed(network).values()) == pytest.approx(values)


def test_each_figure_uses_the_studys_checkpoint():
    loop_off, loop_on = make_untrained_network(LOOP_OFF), make_untrained_network(LOOP_ON)
    del loop_off.weights["final"], loop_on.weights["best"]
    unperturbed = loop_off.score(loop_off.simulate_batches(loop_off.compile_model("best")))
    without_loop, *_, with_loop = fig4.measure(loop_off)["added-loop"]
    assert without_loop == {"loop_strength": 0, **unperturbed}
    assert with_loop["rate_e_hz"] < without_loop["rate_e_hz"] / 2 and with_loop["rate_i_hz"] > 0
    deleted, inserted = fig7.measure(loop_off).values()
    assert deleted[0]["accuracy"] == inserted[0]["accuracy"] == unperturbed["accuracy"]
    # With every spike deleted, class 0 is predicted for every image.
    assert deleted[-1]["accuracy"] == pytest.approx(100 * np.mean(loop_off.test_images.labels == 0))
    assert fig8.measure(loop_on)


@pytest.mark.parametrize(
    ("name", "unused_checkpoint"),
    [
        *((name, "best") for name in ("fig3", "fig5", "fig6", "convergence", "operations")),
        *((name, "final") for name in ("fig10", "hidden-reset")),
    ],
)
def test_other_figures_need_only_one_checkpoint(name, unused_checkpoint):
    network = make_untrained_network(FIGURES[name].conditions[0])
    del network.weights[unused_checkpoint]
    assert FIGURES[name].measure(network)


def test_shared_scores_use_the_final_weights():
    network = make_untrained_network(TR04[-1])
    del network.weights["best"]
    assert measuring.measure_network(network) == {"test": [score_unperturbed(network)]}


def test_replay_keeps_the_inhibitory_count_at_any_batch_size(network, monkeypatch):
    rows, unperturbed = fig8.sweep_jitter(network), score_unperturbed(network)
    assert {key: rows[0][key] for key in unperturbed} == pytest.approx(unperturbed)
    assert [row["rate_i_hz"] for row in rows] == pytest.approx([unperturbed["rate_i_hz"]] * 12)
    assert len({row["rate_e_hz"] for row in rows}) == 11
    monkeypatch.setattr(trained, "BATCH_SIZE", 4)
    monkeypatch.setattr(fig8, "BATCH_SIZE", 4)
    assert fig8.sweep_jitter(make_untrained_network(LOOP_ON)) == rows


def test_stream_bank_matches_the_study_and_example_has_five_classes():
    assert fig10.draw_stream_bank(10_000, 40)[0].tolist() == [8500, 7102, 4643, 4708, 1613]
    measurements = fig10.measure(make_untrained_network(*TR06))
    assert len(measurements["streams"]) == 44
    assert len({digit["label"] for digit in measurements["example"]}) == 5
    counts = measurements["example-spikes"]["out"].take_steps(1000, 3000).counts()[0]
    assert measurements["example"][1]["predicted"] == counts.argmax()


def test_finer_grid_preserves_the_spike_times():
    x = pinglab.poisson(np.ones((2, 5)), 50, dt_ms=0.6)
    for dt_ms in convergence.TIMESTEPS_MS:
        finer = convergence.refine_time_grid(x, dt_ms)
        np.testing.assert_allclose(finer.times_ms, x.times_ms)
        assert finer.duration_ms == pytest.approx(x.duration_ms)


def test_operations_count_the_inhibitory_cells(network):
    (row,) = operations.measure(network)["operations"]
    i_spikes = score_unperturbed(network)["rate_i_hz"] * 0.2 * TINY.n_i
    assert 1e6 * row["w_ie_millions"] == pytest.approx(i_spikes * TINY.n_e)


def test_decoder_feature_is_the_mean_depolarisation_of_its_pixel():
    model = pinglab.compile(decoder.build_membrane_spec(), dtype="float64")
    x = pinglab.poisson(np.ones((4, 784)), 10)
    features = decoder.compute_features_mv(model, x)
    expected = model(x.take_cells(100, 356), "voltage").voltage["e"].mean(0).numpy() + 65
    np.testing.assert_allclose(features[:, 100:356], expected, atol=1e-5)
    single_spike = pinglab.Spikes.from_events([200], [1], [7], (2000, 2, 784), 0.1)
    features = decoder.compute_features_mv(model, single_spike)
    assert features[1, 7] == features.sum() == pytest.approx(6.5706076, rel=1e-6)
    assert not decoder.compute_features_mv(model, pinglab.silence(200, n_channels=784)).any()
