"""The study's untrained figures, its test-time sweeps, and the measurements on spikes."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from itertools import chain

from metrics import Metric, measure_min_time_s
from pinglab import Spikes, measure, poisson
from pinglab.data import mnist_training
from pinglab.experiments.figures import fig1, fig2, fig7, fig8
from pinglab.experiments.networks import CONDITIONS, PAPER
from pinglab.experiments.trained import TrainedNetwork
from settings import Settings

WARM_UP_IMAGES = 2
_TRACED_IMAGES = 16
TimedCall = tuple[str, Callable[[], object]]


def run_sweeps(network: TrainedNetwork) -> None:
    """Only a network with a loop has inhibition to jitter."""
    fig7.sweep_deletion(network)
    fig7.sweep_insertion(network)
    if network.condition.has_frozen_loop:
        fig8.sweep_jitter(network)


def iter_untrained_calls() -> Iterator[TimedCall]:
    fig1.simulate()  # Compiles the kernels.
    yield "Fig 1", fig1.simulate
    yield "Fig 2, the 121-point grid", fig2.simulate_grid
    yield "The whole mean-field analysis", fig2.analyse_mean_field


def iter_network_calls(network: TrainedNetwork) -> Iterator[TimedCall]:
    name = network.condition.name
    run_sweeps(replace(network, scale=network.scale.replace(test_images=WARM_UP_IMAGES)))
    yield f"{name}: test-time sweeps", partial(run_sweeps, network)

    model, record = network.compile_model("final"), ("spikes:e", "spikes:i")
    responses = list(network.simulate_batches(model, record=record))
    e, i = (
        Spikes.join_presentations([response.spikes[key] for response in responses]) for key in "ei"
    )
    calls = {
        measure.rates_hz: [e, "cell"],
        measure.population_rate_hz: [e],
        measure.spectrum: [e],
        measure.rhythmicity: [e],
        measure.rhythmicity_null: [e],
        measure.bursts: [e, 60.0],
        measure.spikes_per_cycle: [e, i],
        measure.interval_statistics: [e],
        measure.pairwise_correlation: [e],
        **({measure.lag_ms: [e, i]} if i.n_spikes else {}),
    }
    for function, arguments in calls.items():
        yield f"{name}: {function.__name__}", partial(function, *arguments)

    x = poisson(mnist_training().first(_TRACED_IMAGES).intensities())
    traced = model(x, ("voltage:e", "conductance:e")).numpy()
    for function, arguments in {
        measure.field_potential_na: [model.spec, traced],
        measure.synaptic_operations: [model.spec, x, traced],
    }.items():
        label = f"{name}: {function.__name__}, on {_TRACED_IMAGES} presentations"
        yield label, partial(function, *arguments)


def collect_metrics(settings: Settings) -> Iterator[Metric]:
    scale = PAPER.replace(test_images=settings.get_size(PAPER.test_images))
    networks = [
        TrainedNetwork(CONDITIONS[name], {"best": arrays, "final": arrays}, scale=scale)
        for name, arrays in settings.weights.items()
    ]
    for name, function in chain(iter_untrained_calls(), *map(iter_network_calls, networks)):
        if settings.is_selected(name):
            yield Metric(name, measure_min_time_s(function, settings.get_min_seconds(0.2)), "s")
