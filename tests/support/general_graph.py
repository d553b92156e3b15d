"""A small network that uses every feature of the spec, with sizes that need padding."""

import numpy as np
import torch

import pinglab
from pinglab import ConductanceLIF, Input, Normal, OutputLIF, Projection, Receptor, Uniform

RECORD_ALL = ("spikes", "voltage", "conductance")
# Keywords for `pinglab.compile`.
FLOAT64_BACKENDS = {
    "eager": {"engine": "eager", "dtype": torch.float64},
    "fused": {"engine": "fused", "dtype": torch.float64},
    "brian2": {"backend": "brian2"},
}


def make_projection(source, target, receptor, high, **fields):
    fields = {"name": f"{source}_{target}", "trainable": True, **fields}
    return Projection(
        source=source, target=target, receptor=receptor, init=Uniform(high=high), **fields
    )


def build_general_spec(n_e=67, n_i=13):
    return pinglab.Spec(
        dt_ms=0.2,
        damping=50,
        surrogate_slope=2,
        receptors=[
            Receptor(name="ampa", tau_ms=2, reversal_mv=0),
            Receptor(name="nmda", tau_ms=20, reversal_mv=5),
            Receptor(name="gaba", tau_ms=4, reversal_mv=-80),
        ],
        populations=[
            Input(name="eye", size=9),
            OutputLIF(name="votes", size=3, readout="count", tau_ms=3, threshold=0.7),
            ConductanceLIF(
                name="e",
                size=n_e,
                refractory_ms=1.2,
                reset_mv=-60,
                initial_mv=np.linspace(-70, -51, n_e).tolist(),
                tonic_us={"ampa": 0.01, "gaba": 0.004},
            ),
            ConductanceLIF(name="i", size=n_i, capacitance_nf=0.2, leak_us=0.1, refractory_ms=0.4),
            ConductanceLIF(name="passive", size=n_i, threshold_mv=None, leak_reversal_mv=-70),
            Input(name="ear", size=n_i),
            OutputLIF(name="level", size=n_i),
        ],
        projections=[
            make_projection("eye", "e", "ampa", 0.5),
            make_projection("ear", "e", "ampa", 0.05, delay_ms=0.6),
            make_projection("ear", "i", "ampa", 0.1, connectivity="one_to_one", delay_ms=0.2),
            make_projection("e", "e", "nmda", 0.1 / n_e, delay_ms=1),
            make_projection("e", "i", "ampa", 2 / n_e),
            make_projection("i", "e", "gaba", 0.6 / n_i),
            make_projection("i", "i", "gaba", 0.5 / n_i, delay_ms=0.4),
            make_projection("i", "i", "gaba", 2, name="autapse", connectivity="one_to_one"),
            make_projection("e", "passive", "ampa", 0.01),
            make_projection("e", "votes", None, 60 / n_e),
            make_projection("eye", "votes", None, 0.5, delay_ms=0.4),
            make_projection("i", "level", None, 9, connectivity="one_to_one", delay_ms=0.2),
        ],
    )


def build_varied_spec(n_e=67, n_i=13):
    """The general spec with sparse synapses, adaptation and heterogeneous cells."""
    spec = build_general_spec(n_e, n_i)
    ahp = Receptor(name="ahp", tau_ms=15, reversal_mv=-90)
    spec = spec.replace(receptors=[*spec.receptors, ahp], structure_seed=3)
    spec = spec.with_population(
        "e",
        capacitance_nf=Uniform(low=0.7, high=1.3),
        leak_us=Normal(mean=0.05, sd=0.005),
        leak_reversal_mv=np.linspace(-68, -62, n_e),
        threshold_mv=Normal(mean=-50, sd=1),
        reset_mv=Uniform(low=-66, high=-58),
        refractory_ms=Uniform(high=2),
        current_na=Normal(mean=0.1, sd=0.2),
        tonic_us={"ampa": Uniform(high=0.02)},
        adaptation_us={"ahp": Uniform(high=0.1)},
        initial_us={"nmda": Uniform(high=0.01)},
    )
    spec = spec.with_population("i", refractory_ms=0, current_na=0.5, adaptation_us={"gaba": 0.3})
    # Edges out of order, as a user may list them.
    pairs = np.random.default_rng(0).permutation(n_e * 3)[: 2 * n_e]
    for name, connectivity in {
        "eye_e": pinglab.FixedInDegree(in_degree=6),
        "e_e": pinglab.FixedProbability(probability=0.3),
        "e_i": pinglab.FixedProbability(probability=0.8),
        "i_i": pinglab.FixedInDegree(in_degree=n_i - 1),
        "e_votes": pinglab.Edges(sources=pairs // 3, targets=pairs % 3),
    }.items():
        spec = spec.with_projection(name, connectivity=connectivity)
    return spec


def make_input(spec, batch=3, duration_ms=30, rate_hz=150, seed=0):
    intensities = np.random.default_rng(seed).random((batch, spec.n_channels))
    return pinglab.poisson(intensities, rate_hz, duration_ms, spec.dt_ms, seed)


def collect_arrays(result):
    """Every recorded array, and the logits, by name."""
    arrays = {"logits": result.logits}
    arrays |= {f"spikes {name}": spikes.dense() for name, spikes in result.spikes.items()}
    arrays |= {f"counts {name}": counts for name, counts in result.counts.items()}
    arrays |= {f"voltage {name}": trace for name, trace in result.voltage.items()}
    for name, by_receptor in result.conductance.items():
        arrays |= {f"{receptor} {name}": trace for receptor, trace in by_receptor.items()}
    return arrays


def assert_same(first, second, atol=1e-9):
    first, second = (
        collect_arrays(result.numpy()) | result.numpy().state.arrays() for result in (first, second)
    )
    assert first.keys() == second.keys()
    for name in first:
        np.testing.assert_allclose(1.0 * first[name], second[name], 0, atol, err_msg=name)
