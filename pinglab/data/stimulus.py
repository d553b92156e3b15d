"""The input of one simulation."""

from typing import Annotated

import numpy as np
from pydantic import Field

from pinglab.arguments.frozen import NOT_BOOL, Frozen, NonNegative, Positive, Seed
from pinglab.data.labelled import DEFAULT_DURATION_MS, DEFAULT_RATE_HZ, Labelled
from pinglab.data.mnist import mnist_test
from pinglab.errors import InputError
from pinglab.io.memory import require_memory
from pinglab.simulation.spikes import Spikes
from pinglab.spec import Spec

MAX_PRESENTATIONS = 100_000


class Stimulus(Frozen):
    """Every channel at `input_rate_hz`, or a data set's first rows, or its row `image` repeated.

    `image` without a data set is one of MNIST's test images. `seed` also seeds drawn weights.
    """

    duration_ms: Positive = DEFAULT_DURATION_MS
    input_rate_hz: NonNegative = DEFAULT_RATE_HZ
    presentations: Annotated[int, Field(ge=1, le=MAX_PRESENTATIONS), NOT_BOOL] = 1
    image: Annotated[int, NOT_BOOL] | None = None
    seed: Seed = 42

    def select(self, spec: Spec, dataset: Labelled | None) -> tuple[Labelled | None, str | None]:
        """Return the rows to present, if any, and a note of what their encoding changes."""
        value_count = self.presentations * spec.n_channels
        require_memory(16 * value_count, "the input", "use fewer presentations")
        if self.image is not None:
            dataset = mnist_test() if dataset is None else dataset
            if not 0 <= self.image < len(dataset):
                raise InputError(f"image = {self.image}: must lie between 0 and {len(dataset) - 1}")
            dataset = dataset.take([self.image] * self.presentations)
        if dataset is None:
            return None, None
        dataset.require_channels(spec.n_channels)
        selected = dataset.first(self.presentations, "presentations")
        return selected, selected.check_encoding(self.input_rate_hz, self.duration_ms, spec.dt_ms)

    def spikes(self, spec: Spec, selected: Labelled | None) -> Spikes:
        """Encode the rows that `select` returned."""
        from pinglab.simulation.stimuli import poisson

        settings = self.input_rate_hz, self.duration_ms, spec.dt_ms, self.seed
        if selected is None:
            return poisson(np.ones((self.presentations, spec.n_channels)), *settings)
        return selected.encode(slice(None), *settings)
