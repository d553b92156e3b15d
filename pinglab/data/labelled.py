"""The base class of data sets: a label for each presentation, and an encoding as spikes."""

import copy
import reprlib
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import numpy as np
from numpy.typing import ArrayLike

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, to_real_array
from pinglab.data.options import ReadOptions
from pinglab.errors import InputError
from pinglab.simulation.spikes import Spikes
from pinglab.spec import Spec

DEFAULT_RATE_HZ = 25.0
DEFAULT_DURATION_MS = 200.0
# An integer, a slice, a list of integers or a boolean mask.
type Rows = ArrayLike | slice


class Labelled(ABC):
    """The base class of `Dataset` and `EventDataset`.

    Attributes
    ----------
    labels
        [presentation]: class indices, from 0.
    classes
        Each class's name. It is empty if the labels are a file's numbers, and None if unknown.
    is_random
        Whether the encoding depends on its seed.
    """

    labels: np.ndarray
    classes: tuple[str, ...] | None = None
    is_random: ClassVar[bool] = True
    argument_hint: ClassVar[str] = "use load_dataset(source) or Dataset(images, labels)"

    def __len__(self) -> int:
        return len(self.labels)

    @abstractmethod
    def take(self, rows: Rows) -> Self:
        """Return the presentations at `rows`: an integer, a slice, a list or a boolean mask."""

    @abstractmethod
    def encode(
        self, rows: Rows, rates_hz: Any, duration_ms: float, dt_ms: float, seed: int, **keys: Any
    ) -> Spikes:
        """Encode `rows` as spikes. `keys` are the `purpose` and `presentations` of `poisson`."""

    @abstractmethod
    def defining_arrays(self) -> dict[str, np.ndarray]:
        """Return the arrays that a digest of the data must cover."""

    @abstractmethod
    def require_channels(self, n_channels: int) -> None:
        """Raise `InputError` unless the data have `n_channels` channels."""

    def widened(self, n_channels: int | None) -> Self:
        """Add silent channels up to `n_channels`, if the channel count was only inferred."""
        return self

    def conform_to(self, options: ReadOptions) -> Self:
        """Apply the class order, channel order and scale that `options` has from training."""
        if not options.classes or self.classes == options.classes:
            return self
        labels = self.labels
        if self.classes:
            labels = index_classes(np.array(self.classes)[labels], options.classes)
        elif self.classes is not None and all(map(str.isdecimal, options.classes)):
            labels = index_classes(labels, options.classes)
        return copy_dataset(self, labels=labels, classes=options.classes)

    def infer_options(self) -> ReadOptions:
        """Return the options to which other splits conform, if this is the training split."""
        return ReadOptions(classes=self.classes or None)

    def resolve_duration_ms(self, duration_ms: float | None, dt_ms: float) -> float:
        """Return `duration_ms`, or for None the default, unless that would drop an event."""
        return DEFAULT_DURATION_MS if duration_ms is None else duration_ms

    def select_rows(self, rows: Rows) -> np.ndarray:
        """Convert `rows` to indices. Raises `InputError` if they are out of range."""
        index: Any = list(rows) if isinstance(rows, tuple) else rows
        try:
            if (indices := np.arange(len(self))[index]).ndim <= 1:
                return indices
        except (IndexError, TypeError, ValueError):
            pass
        raise InputError(
            f"rows = {reprlib.repr(rows)}: must be a slice, or integers from 0 to {len(self) - 1}"
        )

    def check_encoding(self, rates_hz: ArrayLike, duration_ms: float, dt_ms: float) -> str | None:
        """Describe what an encoding changes. Raises `InputError` if the change is not allowed."""
        return None

    @check_arguments
    def first(self, n_images: int | None, field: str = "n_images") -> Self:
        """Return the first `n_images` presentations, or all for None. Errors name `field`."""
        if n_images is None:
            return self
        if not 1 <= n_images <= len(self):
            raise InputError(f"{field} = {n_images}: must lie between 1 and {len(self)}")
        return self.take(slice(n_images))

    @check_arguments
    def require_fits(self, spec: Spec) -> None:
        """Raise `InputError` unless `spec` has an input per channel and an output per class."""
        if not spec.inputs or not spec.outputs:
            missing = "an output_lif" if spec.inputs else "an input"
            raise InputError(f"the spec cannot classify images; add {missing} population")
        self.require_channels(spec.n_channels)
        hint = f"the spec has {spec.n_classes} outputs; give it {self.labels.max() + 1}"
        require_all(self.labels < spec.n_classes, self.labels, "labels", hint)


def copy_dataset[T: Labelled](dataset: T, **changes: Any) -> T:
    """Copy `dataset` with new attribute values, which the caller has validated."""
    result = copy.copy(dataset)
    set_attributes(result, **changes)
    return result


def set_attributes(dataset: Labelled, **values: Any) -> None:
    """Set attributes of a frozen data set, and make its `images` and `labels` read-only."""
    vars(dataset).update(values)
    if not len(dataset):
        raise InputError("rows selects nothing; a data set needs one or more presentations")
    for name in values.keys() & {"images", "labels"}:
        values[name].flags.writeable = False


def index_classes(labels: np.ndarray, classes: Sequence[str]) -> np.ndarray:
    """Return the index in `classes` of each label, ignoring case."""
    names, codes = np.unique(labels, return_inverse=True)
    index_by_name = {name.casefold(): index for index, name in enumerate(classes)}
    indices = np.array([index_by_name.get(str(name).casefold(), -1) for name in names])[codes]
    require_all(indices >= 0, labels, "labels", f"must be one of classes = {tuple(classes)}")
    return indices


def validate_labels(values: ArrayLike, count: int, row_noun: str) -> np.ndarray:
    """Return a copy of `count` class indices, as int64."""
    labels = to_real_array(values, "labels")
    if labels.shape != (count,) or labels.dtype.kind not in "iu":
        raise InputError(
            f"labels is {labels.dtype}{list(labels.shape)}; give {count} integers, "
            f"one for each {row_noun}"
        )
    labels = labels.astype(np.int64)
    require_all(labels >= 0, labels, "labels", "classes are numbered from 0")
    return labels
