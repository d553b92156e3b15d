"""Seeded computations whose release 1 results are stored in tests/fixtures/release-1/golden.npz.

Only documented names are used, so that this module runs on release 1 and on every later version.
Changing an input here invalidates the stored values.
"""

from functools import partial

import numpy as np
import torch

import pinglab
from pinglab import (
    ConductanceLIF,
    Constant,
    Edges,
    FixedInDegree,
    FixedProbability,
    Given,
    Input,
    Normal,
    OutputLIF,
    Projection,
    Receptor,
    Uniform,
)
from pinglab.data import Dataset, Encoded, collate
from pinglab.interventions import Delete, GroupJitter, IndependentJitter, Insert, Replay, stream

ENGINES = ("eager", "fused")
RECORD_ALL = ("spikes", "voltage", "conductance")
TRACE_STRIDE = 12
SPARSE_PROJECTIONS = ("eye_e", "e_e", "e_i", "i_i", "e_votes")
SCALAR_CELL_FIELDS = (
    "capacitance_nf",
    "leak_us",
    "leak_reversal_mv",
    "threshold_mv",
    "reset_mv",
    "refractory_steps",
    "initial_mv",
    "current_na",
)
BY_RECEPTOR_CELL_FIELDS = ("tonic_us", "adaptation_us", "initial_us")


def build_projection(source, target, receptor, init, **fields):
    fields = {"name": f"{source}_{target}", "trainable": True, **fields}
    return Projection(source=source, target=target, receptor=receptor, init=init, **fields)


def build_general_spec():
    """Build a spec with every population kind, connectivity, initialiser and cell value form."""
    excitatory = ConductanceLIF(
        name="e",
        size=17,
        capacitance_nf=Uniform(low=0.7, high=1.3),
        leak_us=Normal(mean=0.05, sd=0.005),
        leak_reversal_mv=[-68 + index / 4 for index in range(17)],
        threshold_mv=Normal(mean=-50, sd=1),
        reset_mv=Uniform(low=-66, high=-58),
        refractory_ms=Uniform(high=2),
        initial_mv=Uniform(low=-70, high=-55),
        current_na=Normal(mean=0.1, sd=0.2),
        # The keys are neither in alphabetical order nor in the order of the receptors.
        tonic_us={"nmda": 0.002, "ampa": Uniform(high=0.02), "gaba": Uniform(high=0.004)},
        adaptation_us={"gaba": 0.01, "ahp": Uniform(high=0.1)},
        initial_us={"nmda": Uniform(high=0.01), "ampa": [index / 512 for index in range(17)]},
    )
    # Unsorted edges, and a weight list that is long enough to be saved as base64.
    edge_indices = [index * 7 % 51 for index in range(34)]
    edges = Edges(
        sources=[index // 3 for index in edge_indices],
        targets=[index % 3 for index in edge_indices],
        shape=(17, 3),
    )
    given_matrix = Given(values=(np.arange(60 * 17) * 5 % 11).reshape(60, 17) / 1024)
    sparse_normal = Normal(mean=0.8, sd=0.4, zero_fraction=0.3, divide_by_fan_in=True)
    return pinglab.Spec(
        dt_ms=0.2,
        damping=50,
        surrogate_slope=2,
        structure_seed=3,
        receptors=[
            Receptor(name="gaba", tau_ms=4, reversal_mv=-80),
            Receptor(name="ampa", tau_ms=2, reversal_mv=0),
            Receptor(name="nmda", tau_ms=20, reversal_mv=5),
            Receptor(name="ahp", tau_ms=15, reversal_mv=-90),
        ],
        populations=[
            Input(name="eye", size=60),
            OutputLIF(name="votes", size=3, readout="count", tau_ms=3, threshold=0.7),
            excitatory,
            ConductanceLIF(name="i", size=5, capacitance_nf=0.2, leak_us=0.1, refractory_ms=0.4),
            ConductanceLIF(name="passive", size=2, threshold_mv=None, leak_reversal_mv=-70),
            Input(name="ear", size=5),
            OutputLIF(name="level", size=5),
        ],
        projections=[
            build_projection(
                "eye", "e", "ampa", Uniform(high=0.4), connectivity=FixedInDegree(in_degree=6)
            ),
            build_projection("eye", "e", "ampa", given_matrix, name="given", delay_ms=0.6),
            build_projection(
                "ear", "i", "ampa", Constant(value=0.1), connectivity="one_to_one", delay_ms=0.2
            ),
            build_projection(
                "e",
                "e",
                "nmda",
                Uniform(low=0.001, high=0.006),
                connectivity=FixedProbability(probability=0.3, self_connections=True),
                delay_ms=1,
            ),
            build_projection(
                "e",
                "i",
                "ampa",
                Normal(mean=0.08, sd=0.04),
                connectivity=FixedProbability(probability=0.8),
            ),
            build_projection("i", "e", "gaba", sparse_normal),
            build_projection(
                "i",
                "i",
                "gaba",
                Uniform(high=0.1),
                connectivity=FixedInDegree(in_degree=3),
                delay_ms=0.4,
            ),
            build_projection("e", "passive", "ampa", Constant(value=0.01), trainable=False),
            build_projection("e", "votes", None, Uniform(high=4), connectivity=edges),
            build_projection(
                "i", "level", None, Given(values=[9, 3, 5, 1, 7]), connectivity="one_to_one"
            ),
        ],
    )


def build_intensities(row_count, channel_count):
    return (np.arange(row_count * channel_count) * 7 % 17).reshape(row_count, -1) / 16


def build_input(seed=5):
    return pinglab.poisson(build_intensities(2, 65), 150, duration_ms=30, dt_ms=0.2, seed=seed)


def stack_events(spikes):
    return np.stack([spikes.steps, spikes.presentations, spikes.cells]).astype(np.int32)


def flatten_activity(activity):
    """Return the logits, spikes and subsampled traces of a NumPy result or a recording, by key."""
    arrays = {"logits": activity.logits}
    arrays |= {f"spikes/{name}": stack_events(spikes) for name, spikes in activity.spikes.items()}
    arrays |= {f"voltage/{name}": trace[::TRACE_STRIDE] for name, trace in activity.voltage.items()}
    for name, traces in activity.conductance.items():
        for receptor, trace in traces.items():
            arrays[f"conductance/{name}/{receptor}"] = trace[::TRACE_STRIDE]
    return arrays


def compute_digests():
    specs = {
        "general": build_general_spec(),
        "loop-on": pinglab.ping_classifier(),
        "loop-off": pinglab.ping_classifier(loop_strength=0),
        "trained-loop": pinglab.ping_classifier(dt_ms=0.6, train_loop=True, readout="count"),
    }
    return {name: np.array(spec.digest()) for name, spec in specs.items()}


def compute_weights():
    general, classifier = build_general_spec(), pinglab.ping_classifier(n_in=12, n_e=16, n_i=4)
    draws = {
        "general": pinglab.draw_weights(general),
        "general-seed-7": pinglab.draw_weights(general, seed=7),
        "classifier": pinglab.draw_weights(classifier),
    }
    arrays = {
        f"{label}/{name}": values
        for label, weights in draws.items()
        for name, values in weights.items()
    }
    for name, values in pinglab.draw_weights(pinglab.ping_classifier()).items():
        arrays[f"loop-on/{name}"] = values.ravel()[:: values.size // 200 + 1]
    return arrays


def compute_patterns():
    spec = build_general_spec()
    patterns = {name: spec.pattern(spec.projection(name)) for name in SPARSE_PROJECTIONS}
    return {name: np.stack([edges.sources, edges.targets]) for name, edges in patterns.items()}


def compute_cell_values():
    cells = build_general_spec().cells("e")
    arrays = {field: np.asarray(getattr(cells, field)) for field in SCALAR_CELL_FIELDS}
    for field in BY_RECEPTOR_CELL_FIELDS:
        for receptor, values in dict(getattr(cells, field)).items():
            arrays[f"{field}/{receptor}"] = np.asarray(values)
    return arrays


def compute_input_spikes():
    dataset = Dataset(build_intensities(4, 12), [0, 1, 2, 0])
    encoded = Encoded(dataset, 0.6, duration_ms=200, purpose="training/1")
    inputs = {
        "defaults": pinglab.poisson(build_intensities(2, 12)),
        "seeded": build_input(),
        "encoded": collate([encoded[3], encoded[1]])[0],
    }
    return {name: stack_events(spikes) for name, spikes in inputs.items()}


def compute_interventions(engine):
    """Return the spikes that each intervention's population sends, and the resulting logits."""
    model = pinglab.compile(build_general_spec(), engine=engine, dtype=torch.float64)
    x, arrays = build_input(), {}
    with torch.no_grad():
        recorded = model(build_input(seed=6), record="spikes").numpy().spikes["i"]
        replay = Replay("i", spikes=recorded)
        input_spikes = pinglab.poisson(build_intensities(2, 5), 300, 30, 0.2, seed=8)
        cases = {
            "delete-input": [Delete("eye", probability=0.4)],
            "delete-hidden": [Delete("e", probability=0.4, seed=2)],
            "insert-input": [Insert("ear", rate_hz=200, seed=3)],
            "insert-hidden": [Insert("i", rate_hz=200)],
            "replay-input": [Replay("ear", spikes=input_spikes)],
            "replay-hidden": [replay],
            "independent-jitter-input": [IndependentJitter("eye", sigma_ms=2)],
            "independent-jitter-hidden": [replay, IndependentJitter("i", sigma_ms=2, seed=4)],
            "group-jitter-input": [GroupJitter("eye", sigma_ms=3, window_ms=6, seed=5)],
            "group-jitter-hidden": [replay, GroupJitter("i", sigma_ms=3)],
            "composed": [Insert("e", rate_hz=100), Delete("e", probability=0.5)],
        }
        results = {
            name: model(x, record="spikes", interventions=interventions)
            for name, interventions in cases.items()
        }
        offset_interventions = [*cases["composed"], *cases["independent-jitter-input"]]
        results["offset"] = model(
            x, record="spikes", interventions=offset_interventions, first_presentation=7
        )
        for name, result in results.items():
            for key, values in flatten_activity(result.numpy()).items():
                if key in ("logits", "spikes/e", "spikes/i"):
                    arrays[f"{name}/{key}"] = values
        for index, result in enumerate(stream(model, [x, build_input(seed=6)])):
            arrays[f"stream/{index}/logits"] = result.numpy().logits
    return arrays


def compute_simulation(spec, x, engine):
    """Return the activity, and the gradients of a loss on the logits and on the E rate."""
    model = pinglab.compile(spec, engine=engine, dtype=torch.float64)
    result = model(x, record=RECORD_ALL)
    loss = torch.nn.functional.cross_entropy(result.logits, torch.tensor([1, 0]))
    (loss + 0.01 * result.rate_hz("e").mean()).backward()
    gradients = {
        f"gradient/{projection.name}": model.weights[projection.name].grad.numpy()
        for projection in spec.projections
        if projection.trainable
    }
    return flatten_activity(result.numpy()) | gradients


def compute_general_simulation(engine):
    return compute_simulation(build_general_spec(), build_input(), engine)


def compute_classifier_simulation(engine):
    spec = pinglab.ping_classifier(12, 16, 4, 3, dt_ms=0.6, damping=1000, train_loop=True)
    spec = spec.with_projection("w_in", init=Uniform(high=0.3))
    x = pinglab.poisson(build_intensities(2, 12), 200, duration_ms=60, dt_ms=0.6, seed=1)
    return compute_simulation(spec, x, engine)


# Groups that must match bit for bit.
EXACT_GROUPS = {
    "digests": compute_digests,
    "weights": compute_weights,
    "patterns": compute_patterns,
    "cell-values": compute_cell_values,
    "input-spikes": compute_input_spikes,
}
# Groups whose floating-point values depend on the processor's rounding.
SIMULATED_GROUPS = {
    f"{name}-{engine}": partial(compute, engine)
    for name, compute in {
        "general": compute_general_simulation,
        "classifier": compute_classifier_simulation,
        "interventions": compute_interventions,
    }.items()
    for engine in ENGINES
}
