import numpy as np
import pytest

from pinglab.experiments import trained
from pinglab.experiments.figures import (
    convergence,
    decoder,
    fig1,
    fig2,
    fig3,
    fig4,
    fig5,
    fig6,
    fig7,
    fig8,
    fig10,
    hidden_reset,
    operations,
)
from pinglab.experiments.inputs import UNTRAINED, CurrentInputs
from pinglab.experiments.networks import LOOP_OFF, LOOP_ON, QUICK, TR06, Network
from pinglab.experiments.records import digest_protocol

MODULES = (trained, decoder, convergence, hidden_reset, operations)
MODULES += (fig1, fig2, fig3, fig4, fig5, fig6, fig7, fig8, fig10)
# Constants that cannot change a measured value. Every other one must be in a protocol.
DRAWING_CONSTANTS = {"TITLE", "CAPTION", "SIZE_IN", "SCORES", "COUNT_BINS", "FLOOR_ACCURACY"}
UNMEASURED = {(trained, "BATCH_SIZE"), (fig8, "BATCH_SIZE")}


def perturb_value(value):
    """A different value of the same form, or None if `value` is not plain data."""
    match value:
        case str():
            return value + "x"
        case int():
            return value + 1
        case float() | np.ndarray():
            return value / 2 if np.any(value) else 1.0
        case dict() if value:
            items = {f"{key}x": perturb_value(element) for key, element in value.items()}
            return None if None in items.values() else items
        case list() | tuple() if value:
            last = perturb_value(value[-1])
            return None if last is None else [*value[:-1], last]
        case dict():
            return value
    return None


def describe_all_inputs(current):
    networks = [Network(condition, 42) for condition in (LOOP_ON, LOOP_OFF, *TR06)]
    return [
        current.describe_decoder(),
        *map(current.describe_untrained, UNTRAINED),
        *(current.describe_network(network, QUICK) for network in networks),
    ]


@pytest.mark.parametrize("module", MODULES, ids=lambda module: module.__name__.rpartition(".")[2])
def test_every_measurement_constant_changes_the_inputs(module, monkeypatch):
    current = CurrentInputs()
    original_inputs = describe_all_inputs(current)
    for name, value in list(vars(module).items()):
        if name.isupper() and name[0] != "_" and (changed := perturb_value(value)) is not None:
            with monkeypatch.context() as patch:
                patch.setattr(module, name, changed)
                is_unchanged = describe_all_inputs(current) == original_inputs
            assert is_unchanged == (name in DRAWING_CONSTANTS or (module, name) in UNMEASURED), name


def test_digest_depends_on_values_and_their_positions_but_not_on_types():
    expected = digest_protocol(([0.0, 0.3], 200.0, {"a": 1, "b": 2}))
    assert digest_protocol((np.array([0, 0.1 * 3]), np.int64(200), {"b": 2.0, "a": 1})) == expected
    assert digest_protocol(([0.3, 0.0], 200.0, {"a": 1, "b": 2})) != expected
    assert digest_protocol(([0.0, 0.3], 200.0, {"a": 2, "b": 1})) != expected
    assert digest_protocol(([0.0, 0.3], 200.001, {"a": 1, "b": 2})) != expected


def test_protocol_constants_set_the_input_spikes(monkeypatch):
    monkeypatch.setattr(trained, "INPUT_RATE_HZ", 100.0)
    monkeypatch.setattr(trained, "DURATION_MS", 50.0)
    scale = QUICK.replace(test_images=4)
    network = trained.TrainedNetwork(LOOP_ON, {}, scale=scale)
    (batch,) = network.test_batches
    assert batch.spikes.n_steps == network.encode_image(0).n_steps == 500
    expected_count = network.test_images.intensities(range(4)).sum() * 100.0 * 0.05
    assert batch.spikes.n_spikes == pytest.approx(expected_count, rel=0.1)
