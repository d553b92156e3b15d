"""The GPU self-test detects injected faults. It runs here on the CPU kernels."""

from dataclasses import replace

import pytest
import torch
from injected_faults import LOWERING_FAULTS

from pinglab import PinglabError
from pinglab.backends.torch.fused import cpu, self_test
from pinglab.simulation.state import map_arrays


def run_self_test(monkeypatch, change_lowered=None, change_activity=None):
    run_kernels = self_test.run_kernels

    def run_with_fault(kernels, lowered, *arguments):
        lowered = change_lowered(lowered) if change_lowered else lowered
        activity = run_kernels(kernels, lowered, *arguments)
        return change_activity(activity) if change_activity else activity

    monkeypatch.setattr(self_test, "run_kernels", run_with_fault)
    self_test._check(cpu, torch.empty(0))


@pytest.mark.parametrize(
    ("fault", "message"),
    [("threshold + 0.1 mV", "spikes differ"), ("no damping", "gradient of w_in differs")],
)
def test_lowering_fault_is_detected(monkeypatch, fault, message):
    with pytest.raises(PinglabError, match=message):
        run_self_test(monkeypatch, change_lowered=LOWERING_FAULTS[fault])


@pytest.mark.parametrize(
    ("field", "message"),
    [("voltage", "voltage"), ("conductance", "conductance"), ("output_sums", "logits")],
)
def test_relative_error_just_above_the_tolerance_is_detected(monkeypatch, field, message):
    def scale_field(activity):
        scaled = map_arrays(lambda array: array * (1 + 2.5e-4), getattr(activity, field))
        return replace(activity, **{field: scaled})

    with pytest.raises(PinglabError, match=message):
        run_self_test(monkeypatch, change_activity=scale_field)


def test_gradient_error_within_the_validation_tolerance_is_detected(monkeypatch):
    compute = cpu.compute_weight_gradients
    monkeypatch.setattr(cpu, "compute_weight_gradients", lambda *args: compute(*args) * (1 + 3e-4))
    with pytest.raises(PinglabError, match="of its largest value"):
        run_self_test(monkeypatch)


@pytest.mark.parametrize("n_presentations", [1, 2])
def test_float32_allows_a_moved_spike_in_only_one_presentation(monkeypatch, n_presentations):
    def drop_first_spikes(activity):
        spikes = activity.spikes["e"].numpy()
        first = spikes.presentations.searchsorted(range(n_presentations))
        indices = [index for n, index in enumerate(spikes.indices) if n not in first]
        return replace(activity, spikes=activity.spikes | {"e": replace(spikes, indices=indices)})

    if n_presentations == 1:
        run_self_test(monkeypatch, change_activity=drop_first_spikes)
    else:
        with pytest.raises(PinglabError, match="in 2 of 7 presentations"):
            run_self_test(monkeypatch, change_activity=drop_first_spikes)
