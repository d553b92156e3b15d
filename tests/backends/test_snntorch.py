import math

import numpy as np
import pytest
import snntorch
import torch
from snnlab_cases import CASES, load_case

import pinglab
from pinglab.backends.snntorch import Readout


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_readout_and_its_gradient_match_snnlab(path):
    spec, weights, case = load_case(path)
    readout = Readout(spec, weights)
    result = readout({"e": pinglab.Spikes.from_dense(case["spikes_e"], spec.dt_ms)})
    torch.nn.functional.cross_entropy(result.logits, torch.from_numpy(case["labels"])).backward()

    assert result.logits.dtype == torch.float64
    np.testing.assert_array_equal(result.spikes["out"].detach(), case["spikes_out"])
    error = np.linalg.norm(readout.weights["w_out"].grad.numpy() - case["grad_w_out"])
    assert error <= 1e-9 * np.linalg.norm(case["grad_w_out"])


def test_threshold_is_subtracted_once_per_step_and_no_layer_leaks():
    spec = pinglab.Spec(
        dt_ms=1.0,
        populations=[
            pinglab.Input(name="in", size=1),
            pinglab.OutputLIF(name="out", size=1, tau_ms=-1 / math.log(0.9)),
        ],
        projections=[
            pinglab.Projection(name="w", source="in", target="out", init=pinglab.Constant(value=25))
        ],
    )
    instances = list(snntorch.SpikingNeuron.instances)
    x = pinglab.Spikes.from_dense(np.reshape([1, 0, 0], (3, 1, 1)), 1.0)
    result = Readout(spec, pinglab.draw_weights(spec))({"in": x})
    assert result.spikes["out"].ravel().tolist() == [1, 1, 0]
    np.testing.assert_allclose(result.voltage["out"].ravel(), [2.5, 1.35, 0.315])
    assert snntorch.SpikingNeuron.instances == instances


@pytest.mark.parametrize(
    ("name", "dt_ms", "cell_count", "message"),
    [("i", 0.1, 8, "add the source 'e'"), ("e", 0.2, 8, "dt_ms = 0.2"), ("e", 0.1, 7, "has 7")],
)
def test_spikes_that_do_not_match_the_spec_are_refused(name, dt_ms, cell_count, message):
    spec = pinglab.ping_classifier(n_e=8, n_i=2)
    readout = Readout(spec, pinglab.draw_weights(spec))
    with pytest.raises(pinglab.InputError, match=message):
        readout({name: pinglab.silence(2, dt_ms, cell_count)})
