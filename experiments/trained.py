"""The test protocol for trained networks, which the figures' measurements share."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any

import numpy as np

from pinglab import Result, Spec, Spikes, compile, poisson
from pinglab.data import Batch, Dataset, encode_batches, mnist_test, mnist_test_subset
from pinglab.experiments.networks import PAPER, Condition, Scale
from pinglab.experiments.records import Protocol, Raster, Row
from pinglab.interventions.transmission import Intervention
from pinglab.simulation.model import CompiledModel

SCORES = ("accuracy", "rate_e_hz", "rate_i_hz")
# Small enough that a batch of inserted spikes stays within a few tens of megabytes.
BATCH_SIZE = 100

INPUT_RATE_HZ, DURATION_MS = 25.0, 200.0
ENCODING_SEED, ENCODING_PURPOSE = 0, "test/0"
TEST_CHECKPOINT = "final"


def get_test_protocol() -> Protocol:
    return INPUT_RATE_HZ, DURATION_MS, ENCODING_SEED, ENCODING_PURPOSE, TEST_CHECKPOINT


@dataclass(frozen=True)
class TrainedNetwork:
    """`weights` has a "best" and a "final" set. `seed` keys the perturbations' draws."""

    condition: Condition
    weights: Mapping[str, Mapping[str, np.ndarray]]
    seed: int = 42
    scale: Scale = PAPER
    engine: str = "auto"
    device: str = "cpu"

    @cached_property
    def spec(self) -> Spec:
        return self.condition.build_spec(self.scale)

    @cached_property
    def test_images(self) -> Dataset:
        return mnist_test_subset(n_images=self.scale.test_images)

    @cached_property
    def test_batches(self) -> list[Batch]:
        return self.encode_test_images(self.spec.dt_ms)

    def encode_test_images(self, dt_ms: float) -> list[Batch]:
        """Encode the test images as `pinglab.evaluate` does, identically for every network."""
        encode = partial(encode_batches, input_rates_hz=INPUT_RATE_HZ, duration_ms=DURATION_MS)
        draw: dict[str, Any] = {"seed": ENCODING_SEED, "purpose": ENCODING_PURPOSE}
        return list(encode(self.test_images, dt_ms, batch_size=BATCH_SIZE, **draw))

    def compile_model(self, checkpoint: str, spec: Spec | None = None) -> CompiledModel:
        """Compile a frozen checkpoint. Projections that only `spec` has are drawn from the seed."""
        spec, weights = spec or self.spec, self.weights[checkpoint]
        model = compile(spec, "torch", self.engine, self.seed, weights=weights, device=self.device)
        return model.requires_grad_(False)

    def simulate_batches(
        self,
        model: CompiledModel,
        interventions: Callable[[int], Sequence[Intervention]] = lambda index: (),
        record: Sequence[str] = (),
    ) -> Iterator[Result[np.ndarray]]:
        """Yield the response to each test batch, under the interventions for its index."""
        for index, batch in enumerate(self.test_batches):
            chain, offset = interventions(index), index * BATCH_SIZE
            result = model(batch.spikes, record, interventions=chain, first_presentation=offset)
            yield result.numpy()

    def score(self, responses: Iterable[Result[np.ndarray]]) -> Row:
        """Compute the `SCORES` of the responses to all of the test images."""
        predicted, rates_hz = [], []
        for result in responses:
            predicted.append(result.logits.argmax(1))
            rates_hz.append(np.column_stack([result.rate_hz("e"), result.rate_hz("i")]))
        accuracy = 100 * np.mean(np.concatenate(predicted) == self.test_images.labels)
        means_hz = np.concatenate(rates_hz).mean(0, dtype=np.float64)
        return dict(zip(SCORES, map(float, (accuracy, *means_hz)), strict=True))

    def encode_image(self, index: int, duration_ms: float | None = None) -> Spikes:
        """Encode one image of MNIST's test set with a fixed seed, by default for `DURATION_MS`."""
        intensities, duration_ms = mnist_test().intensities([index]), duration_ms or DURATION_MS
        return poisson(intensities, INPUT_RATE_HZ, duration_ms, self.spec.dt_ms, ENCODING_SEED)


def record_raster(model: CompiledModel, x: Spikes, *interventions: Intervention) -> Raster:
    return dict(model(x, ("spikes:e", "spikes:i"), interventions=interventions).numpy().spikes)
