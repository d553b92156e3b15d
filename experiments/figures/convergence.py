"""A control for Fig 9: the timestep changes, and neither the weights nor the input spikes do."""

import numpy as np
from matplotlib.figure import Figure

from pinglab import Spikes
from pinglab.experiments.figures import panels
from pinglab.experiments.networks import LOOP_OFF, LOOP_ON
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, summarize
from pinglab.experiments.trained import SCORES, TrainedNetwork
from pinglab.models.timesteps import to_exact_steps

TITLE = "Control: timestep convergence with fixed weights"
CAPTION = (
    "The unpenalised classifiers, trained at 0.1 ms and tested at other timesteps with their final "
    "weights. Input spikes are drawn once, on the coarsest grid, so only the integration differs. "
    "A: change of the E rate from the finest timestep. B: test accuracy. C: images whose predicted "
    "class differs from that at the finest timestep. Mean and SEM over networks."
)
SIZE_IN = 10.0, 3.4
CONDITIONS = (LOOP_ON, LOOP_OFF)

CHECKPOINT = "final"
# Each divides the largest timestep, and both refractory periods.
TIMESTEPS_MS = 0.025, 0.05, 0.1, 0.2, 0.3, 0.6


def get_protocol() -> Protocol:
    return CHECKPOINT, TIMESTEPS_MS


def refine_time_grid(x: Spikes, dt_ms: float) -> Spikes:
    """Return the same spike times on a grid of `dt_ms`."""
    ratio = to_exact_steps(x.dt_ms, dt_ms, "the coarser dt_ms")
    shape = ratio * x.n_steps, x.batch, x.n_cells
    return Spikes.from_events(ratio * x.steps, x.presentations, x.cells, shape, dt_ms)


def measure(network: TrainedNetwork) -> Measurements:
    batches = network.encode_test_images(TIMESTEPS_MS[-1])
    rows: list[Row] = []
    classes = []
    for dt_ms in TIMESTEPS_MS:
        model = network.compile_model(CHECKPOINT, network.spec.replace(dt_ms=dt_ms))
        responses = [model(refine_time_grid(batch.spikes, dt_ms)).numpy() for batch in batches]
        classes.append(np.concatenate([result.logits.argmax(1) for result in responses]))
        rows.append(row := {"dt_ms": dt_ms, **network.score(responses)})
        row["reclassified"] = 100 * float(np.mean(classes[-1] != classes[0]))
        row["rate_e_change"] = 100 * (row["rate_e_hz"] / (rows[0]["rate_e_hz"] or np.nan) - 1)
    return {"convergence": rows}


def build_tables(study: Study) -> Tables:
    networks = study.table("convergence", CONDITIONS, "architecture")
    columns = [*SCORES, "rate_e_change", "reclassified"]
    return summarize("timestep", networks, ["architecture", "dt_ms"], columns)


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    axes = panels.create_panels(figure, "ABC", {"A": "E rate", "B": "Accuracy", "C": "Classes"})
    for letter, column in (("A", "rate_e_change"), ("B", "accuracy"), ("C", "reclassified")):
        panels.plot_means(axes[letter], tables["timestep"], "dt_ms", column, "sem", TIMESTEPS_MS)
