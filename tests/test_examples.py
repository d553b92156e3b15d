import re
import runpy
from pathlib import Path

import numpy as np
import pytest
from idx_files import write_idx_directory

import pinglab
from pinglab import measure

EXAMPLES = Path(__file__).parents[1] / "examples"


def load_example(name):
    return runpy.run_path(str(EXAMPLES / name))["main"]


def test_fashion_mnist_runs_on_any_idx_directory(tmp_path, capsys):
    write_idx_directory(tmp_path / "idx", suffix=".gz")
    load_example("fashion_mnist.py")(
        tmp_path / "idx", tmp_path / "run", epochs=1, images=36, e_cells=16, duration_ms=40
    )
    assert "of 12 test images" in capsys.readouterr().out
    assert pinglab.load_run(tmp_path / "run").finished


def test_custom_loss_controls_the_rate(capsys):
    rates_hz = []
    for target_hz in (2, 40):
        load_example("custom_loss.py")(
            epochs=2, images=64, e_cells=32, target_hz=target_hz, workers=0
        )
        rates_hz.append(float(re.findall(r"E at (\S+) Hz", capsys.readouterr().out)[-1]))
    assert rates_hz[0] < rates_hz[1]


def simulate_spikes(spec, duration_ms, **options):
    return pinglab.compile(spec, **options)(pinglab.silence(duration_ms), "spikes").numpy().spikes


def test_coba_matches_brian2_and_sustains_irregular_firing():
    spec = pinglab.Spec.load(EXAMPLES / "coba.toml")
    spikes = simulate_spikes(spec, 2000, dtype="float64")
    for name, expected in simulate_spikes(spec, 200, backend="brian2").items():
        assert spikes[name].take_steps(0, 2000) == expected
    late_spikes = spikes["e"].take_steps(10_000, 20_000)
    assert 10 < measure.rate_hz(late_spikes) < 30
    assert measure.interval_statistics(late_spikes).cv > 1


def test_coba_sustains_its_activity_at_19_of_20_structure_seeds():
    spec = pinglab.Spec.load(EXAMPLES / "coba.toml")
    late_rates_hz = [
        measure.rate_hz(
            simulate_spikes(spec.replace(structure_seed=seed), 1000)["e"].take_steps(8000, 10_000)
        )
        for seed in range(20)
    ]
    assert sum(10 < rate_hz < 30 for rate_hz in late_rates_hz) >= 19


def test_interneurons_generate_gamma_only_when_coupled():
    spec = pinglab.Spec.load(EXAMPLES / "interneuron_gamma.toml")
    coupled, uncoupled = (
        simulate_spikes(variant, 1200)["i"].take_steps(2000, 12_000)
        for variant in (spec, spec.replace(projections=[]))
    )
    assert 30 < measure.spectrum(coupled).peak_hz() < 90
    assert measure.rhythmicity(coupled) > 0.8
    assert measure.pairwise_correlation(coupled) > 0.8
    assert measure.pairwise_correlation(uncoupled) < 0.1


@pytest.mark.parametrize("current_na", [2.6, 2.8, 3.0, 3.25, 3.5, 4.0])
def test_interneuron_gamma_peaks_at_the_inverse_of_the_interspike_interval(current_na):
    spec = pinglab.Spec.load(EXAMPLES / "interneuron_gamma.toml")
    cells = spec.hidden[0].replace(current_na=pinglab.Normal(mean=current_na, sd=0.03))
    spikes = simulate_spikes(spec.replace(populations=[cells]), 1000)["i"]
    expected_hz = 1000 / np.median(measure.intervals_ms(spikes))
    assert measure.spectrum(spikes).peak_hz() == pytest.approx(expected_hz, abs=0.5)


def test_two_ping_circuits_lock_only_when_coupled():
    spec = pinglab.Spec.load(EXAMPLES / "coupled_ping.toml")
    uncoupled = spec.replace(projections=[p for p in spec.projections if not p.delay_ms])

    def compute_detuning_hz(spikes):
        first, second = (measure.spectrum(spikes[name]).peak_hz(20, 70) for name in ("i_a", "i_b"))
        return abs(first - second)

    assert compute_detuning_hz(simulate_spikes(spec, 2000)) < 0.2
    assert compute_detuning_hz(simulate_spikes(uncoupled, 2000)) > 2
