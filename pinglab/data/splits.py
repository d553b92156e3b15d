"""Training and validation splits."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from pinglab.arguments import check_arguments
from pinglab.data.labelled import Labelled
from pinglab.data.options import ReadOptions, prefix_errors
from pinglab.errors import InputError
from pinglab.io.safetensors_format import digest_arrays
from pinglab.spec import Spec

# Of the validation split and of samples of a data set.
_SAMPLING_SEED = 42


@check_arguments
@dataclass(frozen=True)
class Splits:
    """The data of a training run.

    Parameters
    ----------
    training, validation
        `validation` is converted to the scale, channel order and class order of `training`.
    reference
        The response to its first row is recorded after each epoch. The default is `validation`.
    source, options
        Where the data were read from, and how. A run stores both.

    Raises
    ------
    InputError
        If the scale, channel names or class names of a split do not match those of `training`.
    """

    training: Labelled
    validation: Labelled
    reference: Labelled | None = None
    source: str | None = None
    options: ReadOptions | None = field(default=None, repr=False)

    def __post_init__(self) -> None:
        options = self.training.infer_options()
        for name in ("validation", "reference"):
            if (dataset := getattr(self, name)) is not None:
                with prefix_errors(name):
                    object.__setattr__(self, name, dataset.conform_to(options))

    @property
    def parts(self) -> dict[str, Labelled]:
        """The "training", "validation" and "reference" data sets."""
        reference = self.reference or self.validation
        return {"training": self.training, "validation": self.validation, "reference": reference}

    @check_arguments
    def limited(
        self, training_images: int | None = None, validation_images: int | None = None
    ) -> "Splits":
        """Keep the first rows of each split, or all for None."""
        return replace(
            self,
            training=self.training.first(training_images, "training_images"),
            validation=self.validation.first(validation_images, "validation_images"),
        )

    @check_arguments
    def widened(self, n_channels: int | None) -> "Splits":
        """Apply `Labelled.widened` to each split."""
        return replace(
            self,
            training=self.training.widened(n_channels),
            validation=self.validation.widened(n_channels),
            reference=self.reference and self.reference.widened(n_channels),
        )

    @check_arguments
    def check(self, spec: Spec, input_rates_hz: ArrayLike, duration_ms: float) -> list[str]:
        """Describe what encoding changes. Raises `InputError` if the data do not fit `spec`."""
        notes = []
        for name, dataset in self.parts.items():
            dataset.require_fits(spec)
            note = dataset.check_encoding(input_rates_hz, duration_ms, spec.dt_ms)
            if note and name != "reference":
                notes.append(f"{note}, in {name}")
        return notes

    def digest(self) -> str:
        """Return a hash of the inputs, their labels and their order."""
        arrays = {
            f"{name}/{key}": values
            for name, dataset in self.parts.items()
            for key, values in dataset.defining_arrays().items()
        }
        return digest_arrays(arrays)


@check_arguments
def split(dataset: Labelled) -> Splits:
    """Hold out a tenth of `dataset` for validation, stratified if every class is large enough.

    Raises
    ------
    InputError
        If `dataset` has only one row.
    """
    from sklearn.model_selection import train_test_split

    if len(dataset) < 2:
        raise InputError("there is one image; give at least two, so that one can validate")
    validation_count = max(len(dataset) // 10, 1)
    _, class_sizes = np.unique(dataset.labels, return_counts=True)
    can_stratify = class_sizes.min() >= 2 and len(class_sizes) <= validation_count
    training_rows, validation_rows = train_test_split(
        np.arange(len(dataset)),
        test_size=validation_count,
        random_state=_SAMPLING_SEED,
        stratify=dataset.labels if can_stratify else None,
    )
    return Splits(dataset.take(training_rows), dataset.take(validation_rows))


def sample_dataset[T: Labelled](dataset: T, row_count: int) -> T:
    """Return the first rows of a fixed permutation, as the study drew its MNIST pool."""
    order = np.random.RandomState(_SAMPLING_SEED).permutation(len(dataset))
    return dataset.take(order).first(row_count, "images")
