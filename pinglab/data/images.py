"""Labelled images, and their scale: the stored value that represents an intensity of 1."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import numpy as np
from numpy.typing import ArrayLike

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import require_all, to_real_array
from pinglab.data.labelled import Labelled, Rows, copy_dataset, set_attributes, validate_labels
from pinglab.data.names import match_channels
from pinglab.data.options import ReadOptions, format_option
from pinglab.errors import InputError
from pinglab.simulation.spikes import Spikes

PIXEL_SCALE = 255
# Integers are 8-bit pixels only if their maximum lies in the upper half of that range.
_MIN_PIXEL_MAXIMUM = 128


@check_arguments
@dataclass(frozen=True, eq=False, repr=False, init=False)
class Dataset(Labelled):
    """Labelled intensities, which are presented as Poisson spikes.

    Parameters
    ----------
    images
        [image, …], flattened to channels. Intensities from 0 to 1, or uint8 pixels from 0 to 255.
        uint8 images with no value above 1 are intensities, unless they accompany training pixels.
    labels
        [image]: class indices, from 0.
    full_scale
        The value in `images` that represents an intensity of 1. Required for values above 1, except
        for uint8 pixels whose maximum is 128 or more.
    channel_names
        One per channel. Named channels are reordered to match the training split's names.

    Raises
    ------
    InputError
        If a value lies outside the scale, the scale is ambiguous, or the shapes disagree.
    """

    images: np.ndarray
    labels: np.ndarray
    channel_names: tuple[str, ...] | None
    # The source's value for an intensity of 1, and whether it was inferred from these images alone.
    _source_scale = 1.0
    _is_scale_inferred = False

    def __init__(
        self,
        images: ArrayLike,
        labels: ArrayLike,
        *,
        full_scale: float | None = None,
        channel_names: Sequence[str] | None = None,
    ) -> None:
        values = to_real_array(images, "images")
        if values.ndim < 2 or values.size == 0:
            raise InputError(
                f"images has shape {list(values.shape)}; give [image, channel], with one or more"
            )
        set_attributes(self, labels=validate_labels(labels, len(values), "image"))
        is_binary = False
        if full_scale is not None:
            ReadOptions(full_scale=full_scale)  # Validates its range.
            require_all(values >= 0, values, "images", "must be 0 or more")
            if values.dtype != np.uint8 or full_scale != PIXEL_SCALE:
                values = divide_by_scale(values, full_scale, "images")
        elif values.dtype != np.uint8:
            hint = "must lie in 0…1; divide 0–255 pixels by 255, or give full_scale"
            require_all((values >= 0) & (values <= 1), values, "images", hint)
        elif is_binary := infer_scale(values, "images") == 1 and bool(values.any()):
            values = values.astype(np.float32)
        values = values.reshape(len(values), -1).copy()
        if channel_names is not None and len(channel_names) != values.shape[1]:
            raise InputError(
                f"channel_names has {len(channel_names)} names; give {values.shape[1]}, one for "
                "each channel"
            )
        set_attributes(
            self,
            images=values,
            channel_names=None if channel_names is None else tuple(channel_names),
            _source_scale=full_scale or _get_dtype_scale(values),
            _is_scale_inferred=is_binary,
        )

    def __getitem__(self, row: int) -> tuple[np.ndarray, int]:
        """Return one image's intensities and label, for a DataLoader."""
        label = int(self.labels[row])  # Its IndexError ends an iteration.
        return self.images[row] / _get_dtype_scale(self.images), label

    def __repr__(self) -> str:
        return f"<Dataset of {len(self)} images with {self.images.shape[1]} channels>"

    def intensities(self, rows: Rows = slice(None)) -> np.ndarray:
        """Return the images at `rows` as [image, channel] in 0…1, for `pinglab.poisson`."""
        return self.images[self.select_rows(rows)] / _get_dtype_scale(self.images)

    def take(self, rows: Rows) -> Self:
        indices = np.atleast_1d(self.select_rows(rows))
        return copy_dataset(self, images=self.images[indices], labels=self.labels[indices])

    def conform_to(self, options: ReadOptions) -> Self:
        changes: dict[str, Any] = {}
        images, training_scale, names = self.images, options.training_scale, options.channel_names
        if self._is_scale_inferred and training_scale and training_scale != self._source_scale:
            # Fractions of 1 and 8-bit pixels are identified by their values. Other scales are not.
            is_binary = self._source_scale == 1 and _are_integers(images)
            if is_binary or training_scale not in (1, PIXEL_SCALE):
                images = apply_training_scale(images, training_scale, "images")
                changes |= {"_source_scale": training_scale, "_is_scale_inferred": False}
        if self.channel_names and names and self.channel_names != names:
            images = np.take(images, match_channels(self.channel_names, names), axis=1)
            changes["channel_names"] = names
        dataset = super().conform_to(options)
        return copy_dataset(dataset, images=images, **changes) if changes else dataset

    def infer_options(self) -> ReadOptions:
        # Intensities in 0…1 do not show the scale of the file that they may have come from.
        training_scale = None if self._source_scale == 1 else self._source_scale
        options = super().infer_options()
        return options.replace(channel_names=self.channel_names, training_scale=training_scale)

    @check_arguments
    def encode(
        self, rows: Rows, rates_hz: Any, duration_ms: float, dt_ms: float, seed: int, **keys: Any
    ) -> Spikes:
        # Imported here because Numba is slow to load, and reading a run does not need it.
        from pinglab.simulation.stimuli import poisson

        return poisson(self.intensities(rows), rates_hz, duration_ms, dt_ms, seed, **keys)

    def defining_arrays(self) -> dict[str, np.ndarray]:
        return {"images": self.images, "labels": self.labels}

    def require_channels(self, n_channels: int) -> None:
        if self.images.shape[1] != n_channels:
            raise InputError(
                f"the images have {self.images.shape[1]} channels, but the spec's inputs have "
                f"{n_channels}; change the inputs' size"
            )


def _get_dtype_scale(images: np.ndarray) -> float:
    """Return the scale of a `Dataset`'s `images`, which are uint8 pixels or intensities."""
    return float(PIXEL_SCALE) if images.dtype == np.uint8 else 1.0


def has_pixel_range(values: np.ndarray) -> bool:
    return _MIN_PIXEL_MAXIMUM <= values.max(initial=0) <= PIXEL_SCALE and _are_integers(values)


def infer_scale(values: np.ndarray, field: str) -> int:
    """Return 1 for values in 0…1, and 255 for 8-bit pixels. Any others are an error."""
    maximum = values.max(initial=0)
    if maximum <= 1:
        return 1
    if not has_pixel_range(values):
        hint = (
            f"is the maximum, so the scale is neither 0…1 nor that of 8-bit pixels; give the value "
            f"that represents an intensity of 1, as in {format_option('full_scale', PIXEL_SCALE)}"
        )
        require_all(values < maximum, values, field, hint)
    return PIXEL_SCALE


def divide_by_scale(values: np.ndarray, full_scale: float, field: str) -> np.ndarray:
    """Return `values` as float64 intensities."""
    hint = f"must be at most full_scale = {full_scale:g}"
    require_all(values <= np.float64(full_scale), values, field, hint)
    return values / np.float64(full_scale)


def apply_training_scale(values: np.ndarray, scale: float, field: str) -> np.ndarray:
    """Return `values` as uint8 pixels or as intensities, on the `scale` of the training split."""
    hint = (
        f"exceeds the scale of the training split, 0…{scale:g}; store every split on one scale, or "
        f"give this one's with {format_option('full_scale', PIXEL_SCALE)}"
    )
    require_all(values <= np.float64(scale), values, field, hint)
    if scale == 1:
        return values.astype(np.result_type(values, np.float32), copy=False)
    if _are_integers(values):
        if scale == PIXEL_SCALE:
            return values.astype(np.uint8, copy=False)
    elif values.max() <= 1:
        raise InputError(
            f"{field} are fractions in 0…1, but the training split's scale is 0…{scale:g}; store "
            f"every split on one scale, or give this one's with {format_option('full_scale', 1)}"
        )
    return values / np.float64(scale)


def _are_integers(values: np.ndarray) -> bool:
    return values.dtype.kind != "f" or bool((values == np.floor(values)).all())
