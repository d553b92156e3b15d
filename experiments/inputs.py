"""Describe the inputs of each measurement, and detect stale measurement files and runs."""

import tomllib
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from pinglab import ping_classifier
from pinglab.data import mnist_test, mnist_training
from pinglab.experiments.figures import FIG1_ON_BRIAN2, FIGURES, decoder, fig1, fig2
from pinglab.experiments.networks import CONDITIONS, Condition, Network, Scale
from pinglab.experiments.records import Measurements, Protocol, Record, digest_protocol
from pinglab.experiments.study import Study
from pinglab.experiments.trained import get_test_protocol
from pinglab.io.safetensors_format import digest_arrays
from pinglab.runs import Run

# JSON values, by the input name that messages use.
Inputs = dict[str, Any]
# The inputs of release 1, whose files record only two of them.
RELEASE_1_INPUTS = Path(__file__).with_name("release_1_inputs.toml")


class Circuit(NamedTuple):
    """An untrained circuit's measurement file, and its figure. `measure` takes the torch engine."""

    figure: str
    measure: Callable[[str], Measurements]
    get_protocol: Callable[[], Protocol]


UNTRAINED = {
    "fig1": Circuit("fig1", lambda engine: fig1.simulate("torch", engine), fig1.get_protocol),
    FIG1_ON_BRIAN2: Circuit(FIG1_ON_BRIAN2, lambda _: fig1.simulate("brian2"), fig1.get_protocol),
    "fig2-grid": Circuit("fig2", fig2.simulate_grid, fig2.get_grid_protocol),
    "fig2-mean-field": Circuit(
        "fig2", lambda _: fig2.analyse_mean_field(), fig2.get_mean_field_protocol
    ),
}


class CurrentInputs:
    """The inputs that the loaded code and data would use. Data are digested only once."""

    def __init__(self) -> None:
        self._training_digests: dict[tuple[bool, bool, Scale], str] = {}

    def describe_untrained(self, name: str) -> Inputs:
        # Every untrained circuit is derived from this spec, by the values in its protocol.
        protocol = digest_protocol(UNTRAINED[name].get_protocol())
        return {"spec": ping_classifier().digest(), "protocol": protocol}

    def describe_decoder(self) -> Inputs:
        spec, protocol = decoder.build_membrane_spec(), digest_protocol(decoder.get_protocol())
        return {"spec": spec.digest(), "images": self._images_digest, "protocol": protocol}

    def describe_network(self, network: Network, scale: Scale) -> Inputs:
        condition = network.condition
        # A file records its scale, seed and gradient already.
        common = scale.recipe.replace(seed=network.seed, loop_gradient=network.gradient)
        common_fields = common.model_dump(mode="json").items()
        fields = network.build_recipe(scale).model_dump(mode="json").items()
        inputs = {
            "spec": condition.build_spec(scale).digest(),
            "recipe": dict(field for field in fields if field not in common_fields),
            "images": self._images_digest,
            "test protocol": digest_protocol(get_test_protocol()),
        }
        # All of MNIST may need a download, and `require_mnist` accepts only one content.
        if not condition.uses_all_mnist(scale):
            inputs["training data"] = self._digest_training_data(condition, scale)
        for name, figure in FIGURES.items():
            if figure.measure and condition in figure.conditions:
                inputs[f"{name} protocol"] = digest_protocol(figure.get_protocol())
        return inputs

    def list_record_changes(self, record: Record) -> list[str]:
        """List the names of the inputs that have changed since `record` was measured."""
        metadata = record.metadata
        condition = metadata.get("condition")
        if metadata["name"] in UNTRAINED:
            current = self.describe_untrained(metadata["name"])
        elif condition == "decoder":
            current = self.describe_decoder()
        elif condition in CONDITIONS:
            network = Network(CONDITIONS[condition], metadata["seed"], metadata["asked_gradient"])
            current = self.describe_network(network, Scale(**metadata["scale"]))
        else:
            return []  # No figure reads it.
        stored = metadata.get("inputs") or _migrate_inputs(metadata, current)
        return [name for name, value in current.items() if stored.get(name) != value]

    def list_run_changes(self, run: Run, network: Network, scale: Scale) -> list[str]:
        """List the names of the inputs in which `run` differs from the training of `network`."""
        current = self.describe_network(network, scale)
        data_digest = run.provenance.data_digest
        matches = {
            "spec": run.spec.digest() == current["spec"],
            "recipe": run.recipe == network.build_recipe(scale),
            "training data": data_digest == current.get("training data", data_digest),
        }
        return [name for name, is_match in matches.items() if not is_match]

    @cached_property
    def _images_digest(self) -> str:
        """The digest of the bundled images, which include every test image."""
        datasets = mnist_training("pool"), mnist_test()
        arrays = [array for dataset in datasets for array in (dataset.images, dataset.labels)]
        return digest_arrays({str(index): array for index, array in enumerate(arrays)})[:16]

    def _digest_training_data(self, condition: Condition, scale: Scale) -> str:
        key = condition.all_mnist, condition.variable_rate, scale
        if key not in self._training_digests:
            self._training_digests[key] = condition.load_images(scale, "pool").digest()
        return self._training_digests[key]


def remove_stale_records(study: Study, current: CurrentInputs) -> dict[str, list[str]]:
    """Drop the stale records from `study`, but not from disk, and return their changed inputs."""
    changes = {name: current.list_record_changes(study.records[name]) for name in study.records}
    study.records = {name: record for name, record in study.records.items() if not changes[name]}
    return {name: names for name, names in changes.items() if names}


def _migrate_inputs(metadata: Mapping[str, Any], current: Inputs) -> Inputs:
    """Reconstruct the inputs of a file that release 1 wrote."""
    inputs: Inputs = {}
    key = metadata.get("condition", metadata["name"])
    for group in tomllib.loads(RELEASE_1_INPUTS.read_text("utf-8"))["groups"]:
        if any(fnmatchcase(key, pattern) for pattern in group["match"]):
            inputs |= group["inputs"]
    # These two depend on the scale, so they are in the file's provenance and not in the table.
    recorded = metadata.get("provenance", {})
    for name, field in (("spec", "spec_digest"), ("training data", "data_digest")):
        inputs.setdefault(name, recorded.get(field, current.get(name)))
    return inputs
