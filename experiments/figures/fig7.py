"""Fig 7: accuracy when transmitted spikes are deleted or inserted."""

from functools import partial

from matplotlib.figure import Figure

from pinglab.experiments.figures import panels
from pinglab.experiments.networks import LOOP_OFF, LOOP_ON
from pinglab.experiments.records import Measurements, Protocol, Row
from pinglab.experiments.study import Study, Tables, summarize
from pinglab.experiments.trained import TrainedNetwork
from pinglab.interventions import Delete, Insert
from pinglab.simulation.model import CompiledModel

TITLE = "Fig 7. Deleting and inserting spikes"
CAPTION = (
    "The unpenalised classifiers at their best validation loss, with the transmitted E and I "
    "spikes perturbed. A: each spike is deleted with a probability. B: Poisson spikes are inserted "
    "at a multiple of the network's unperturbed E rate. Mean and SD over networks."
)
SIZE_IN = 8.0, 3.4
CONDITIONS = (LOOP_ON, LOOP_OFF)

CHECKPOINT = "best"
POPULATIONS = "e", "i"
PROBABILITIES = [k / 10 for k in range(11)]
DOSES = [k / 10 for k in range(21)]


def get_protocol() -> Protocol:
    return CHECKPOINT, POPULATIONS, PROBABILITIES, DOSES


def sweep_deletion(network: TrainedNetwork) -> list[Row]:
    model = network.compile_model(CHECKPOINT)
    measure_deletion = partial(_measure_accuracy, network, model, Delete)
    return [{"probability": p, "accuracy": measure_deletion(probability=p)} for p in PROBABILITIES]


def sweep_insertion(network: TrainedNetwork) -> list[Row]:
    model = network.compile_model(CHECKPOINT)
    baseline_hz = network.score(network.simulate_batches(model))["rate_e_hz"]
    measure_insertion = partial(_measure_accuracy, network, model, Insert)
    return [{"dose": x, "accuracy": measure_insertion(rate_hz=x * baseline_hz)} for x in DOSES]


def _measure_accuracy(
    network: TrainedNetwork, model: CompiledModel, kind: type[Delete | Insert], **level: float
) -> float:
    interventions = [kind(population=name, seed=network.seed, **level) for name in POPULATIONS]
    return network.score(network.simulate_batches(model, lambda index: interventions))["accuracy"]


def measure(network: TrainedNetwork) -> Measurements:
    return {"deletion": sweep_deletion(network), "insertion": sweep_insertion(network)}


def build_tables(study: Study) -> Tables:
    tables: Tables = {}
    for name, x in (("deletion", "probability"), ("insertion", "dose")):
        networks = study.table(name, CONDITIONS, "architecture")
        tables |= summarize(name, networks, ["architecture", x], ["accuracy"])
    return tables


def draw(figure: Figure, tables: Tables, study: Study) -> None:
    axes = panels.create_panels(figure, "AB", {"A": "Deletion", "B": "Insertion"})
    for letter, name, x in (("A", "deletion", "probability"), ("B", "insertion", "dose")):
        panels.plot_means(axes[letter], tables[name], x, "accuracy", "sd")
        axes[letter].set_ylim(0, 100)
