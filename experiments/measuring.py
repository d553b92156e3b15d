"""Produce the measurement file of an untrained circuit, a network or a decoder."""

import time
from pathlib import Path
from typing import Any

import pinglab
from pinglab.experiments import trained
from pinglab.experiments.figures import FIGURES, decoder, fig1
from pinglab.experiments.inputs import UNTRAINED, CurrentInputs
from pinglab.experiments.networks import CONDITIONS, Network, Scale, require_mnist
from pinglab.experiments.records import Measurements, collect_provenance, write_record
from pinglab.experiments.superseded import move_to_superseded
from pinglab.io.locks import lock_directory
from pinglab.runs.run import CHECKPOINTS, SETTINGS_FILE


def get_run_directory(output_directory: Path, network: Network) -> Path:
    return output_directory / "runs" / network.name


def get_decoder_name(seed: int) -> str:
    return f"decoder-seed{seed}"


def measure_untrained(output_directory: Path, name: str, engine: str) -> None:
    start_s, inputs = time.perf_counter(), CurrentInputs().describe_untrained(name)
    measurements = UNTRAINED[name].measure(engine)
    metadata = _build_metadata(name, fig1.SEED, None, start_s, "cpu")
    write_record(output_directory, metadata | {"inputs": inputs}, measurements)


def measure_network(network: trained.TrainedNetwork) -> Measurements:
    """Take every measurement that any figure needs of `network`."""
    model = network.compile_model(trained.TEST_CHECKPOINT)
    measurements: Measurements = {"test": [network.score(network.simulate_batches(model))]}
    for figure in FIGURES.values():
        if figure.measure and network.condition in figure.conditions:
            measurements |= figure.measure(network)
    return measurements


def run_network_job(
    output_directory: str,
    condition: str,
    seed: int,
    gradient: str,
    scale_fields: dict[str, Any],
    data_source: str,
    engine: str,
    device: str,
) -> None:
    """Validate a network, train it or resume its training, then measure it."""
    scale, network = Scale(**scale_fields), Network(CONDITIONS[condition], seed, gradient)
    if network.condition.uses_all_mnist(scale):
        require_mnist(data_source)
    current, directory = CurrentInputs(), get_run_directory(Path(output_directory), network)
    inputs = current.describe_network(network, scale)
    has_run = (directory / SETTINGS_FILE).exists()
    if has_run and current.list_run_changes(pinglab.load_run(directory), network, scale):
        with lock_directory(directory, f"another process is training in {directory}; wait for it"):
            move_to_superseded(directory, Path(output_directory))
    spec, recipe = network.condition.build_spec(scale), network.build_recipe(scale)
    splits = network.condition.load_images(scale, data_source)
    run = pinglab.train(spec, directory, recipe, splits, engine=engine, device=device)
    start_s = time.perf_counter()
    weights = {checkpoint: run.weights(checkpoint) for checkpoint in CHECKPOINTS}
    classifier = trained.TrainedNetwork(network.condition, weights, seed, scale, engine, device)
    measurements = measure_network(classifier) | {"history": list(run.rows)}
    metadata = _build_metadata(network.name, seed, scale, start_s, device)
    # The sum over epochs includes those from before a resumption.
    training_s = float(run.history["seconds"].sum())
    metadata["seconds"] += training_s
    excluded_fields = {"data_source", "versions", "device"}
    metadata["provenance"] |= {
        **run.provenance.model_dump(exclude=excluded_fields, exclude_none=True),
        "training_versions": run.provenance.versions,
        "training_seconds": training_s,
        "epochs": run.epochs_done,
        "best_epoch": run.epoch_of("best"),
        "spec_digest": run.spec.digest(),
    }
    metadata |= {"condition": condition, "asked_gradient": gradient, "gradient": run.gradient}
    metadata |= {"validation": run.validation, "inputs": inputs}
    write_record(Path(output_directory), metadata, measurements)


def run_decoder_job(
    output_directory: str, seed: int, scale_fields: dict[str, Any], data_source: str, device: str
) -> None:
    start_s, scale = time.perf_counter(), Scale(**scale_fields)
    if scale.needs_all_mnist:
        require_mnist(data_source)
    inputs = CurrentInputs().describe_decoder()
    measurements = decoder.calibrate(seed, scale, data_source, device)
    metadata = _build_metadata(get_decoder_name(seed), seed, scale, start_s, device)
    metadata |= {"condition": "decoder", "inputs": inputs}
    write_record(Path(output_directory), metadata, measurements)


def _build_metadata(
    name: str, seed: int, scale: Scale | None, start_s: float, device: str
) -> dict[str, Any]:
    from pinglab.backends.torch.devices import describe_device

    return {
        "name": name,
        "seed": seed,
        "scale": scale and scale.model_dump(mode="json"),
        "gradient": None,
        "seconds": time.perf_counter() - start_s,
        "provenance": collect_provenance(describe_device(device)),
    }
