"""Encode a data set as batches of input spikes."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import to_real_array
from pinglab.data.labelled import DEFAULT_RATE_HZ, Labelled, Rows
from pinglab.errors import InputError
from pinglab.simulation.spikes import Spikes
from pinglab.spec.random_streams import make_generator

if TYPE_CHECKING:  # DataLoader's annotation requires this base, and its code does not.
    from torch.utils.data import Dataset as _TorchDataset
else:
    _TorchDataset = object


class Batch(NamedTuple):
    """Input `spikes` [step, presentation, channel], and their `labels` [presentation]."""

    spikes: Spikes
    labels: np.ndarray


@check_arguments
class Encoded(_TorchDataset):
    """A data set whose items are spikes, for a DataLoader with `collate_fn=collate`.

    Parameters
    ----------
    dataset, dt_ms
        The data, and the model's timestep.
    input_rates_hz
        The rate at an intensity of 1. Each image draws uniformly from a list of rates.
    duration_ms
        By default 200 ms. It is required if that would drop an event.
    seed, purpose
        With the row, they determine an image's rate and spikes, in any batch or worker.

    Raises
    ------
    InputError
        If the encoding would change events in a way that the data set does not allow.
    """

    def __init__(
        self,
        dataset: Labelled,
        dt_ms: float,
        *,
        input_rates_hz: float | Sequence[float] = DEFAULT_RATE_HZ,
        duration_ms: float | None = None,
        seed: int = 0,
        purpose: str = "test",
    ) -> None:
        duration_ms = dataset.resolve_duration_ms(duration_ms, dt_ms)
        rates_hz = to_real_array(input_rates_hz, "input_rates_hz").reshape(-1)
        if rates_hz.size == 0:
            raise InputError("input_rates_hz is empty; give at least one rate")
        dataset.check_encoding(input_rates_hz, duration_ms, dt_ms)
        self._rates_hz = make_generator(seed, f"{purpose}/rates").choice(rates_hz, len(dataset))
        self._dataset, self._purpose = dataset, purpose
        self._settings = duration_ms, dt_ms, seed

    def __len__(self) -> int:
        return len(self._dataset)

    def __getitem__(self, rows: Rows) -> Batch:
        """Encode one row, or several, as a batch."""
        rows = np.atleast_1d(np.arange(len(self))[rows])  # type: ignore[index]
        spikes = self._dataset.encode(
            rows, self._rates_hz[rows], *self._settings, purpose=self._purpose, presentations=rows
        )
        return Batch(spikes, self._dataset.labels[rows])


@check_arguments
def collate(items: Sequence[tuple[Spikes, ArrayLike]]) -> Batch:
    """Join pairs of spikes and labels into one batch. Raises `InputError` if there are none."""
    if not items:
        raise InputError("items is empty; give at least one pair of spikes and labels")
    spikes, labels = zip(*items, strict=True)
    return Batch(Spikes.join_presentations(spikes), np.hstack(labels))


@check_arguments
def encode_batches(
    dataset: Labelled,
    dt_ms: float,
    *,
    batch_size: int = 256,
    seed: int = 0,
    purpose: str = "test",
    shuffle: bool = False,
    input_rates_hz: float | Sequence[float] = DEFAULT_RATE_HZ,
    duration_ms: float | None = None,
) -> Iterator[Batch]:
    """Iterate once over `Encoded(dataset, dt_ms, …)`, whose parameters and errors apply.

    Parameters
    ----------
    batch_size
        Presentations per batch. The last batch may be smaller.
    shuffle
        Whether to permute the rows, in an order that depends on `seed` and `purpose`.
    """
    if batch_size < 1:
        raise InputError(f"batch_size = {batch_size}: must be 1 or more")
    encoded = Encoded(
        dataset,
        dt_ms,
        input_rates_hz=input_rates_hz,
        duration_ms=duration_ms,
        seed=seed,
        purpose=purpose,
    )
    order = np.arange(len(dataset))
    if shuffle:
        make_generator(seed, f"{purpose}/order").shuffle(order)
    starts = range(0, len(order), batch_size)
    return (encoded[order[start : start + batch_size]] for start in starts)
