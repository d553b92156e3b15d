import struct

import numpy as np
import pytest
from idx_files import encode_idx, write_idx_directory

from pinglab import InputError, Spikes
from pinglab.data import (
    Dataset,
    encode_batches,
    mnist_splits,
    mnist_test,
    mnist_test_subset,
    mnist_training,
    split,
)
from pinglab.data.splits import sample_dataset
from pinglab.recipe import VARIABLE_RATES_HZ

IMAGES = "train-images-idx3-ubyte"


def test_pool_and_split_match_published_rows():
    rows = np.random.RandomState(42).choice(60000, 7000, replace=False)
    numbered = Dataset(np.zeros((60000, 1)), np.arange(60000))
    np.testing.assert_array_equal(sample_dataset(numbered, 7000).labels, rows)
    assert rows[:3].tolist() == [12628, 37730, 39991]
    pool, splits = mnist_training(), mnist_splits()
    assert (len(splits.training), len(splits.validation)) == (6300, 700)
    for dataset, published in [
        (splits.training, [49187, 29760, 36121]),
        (splits.validation, [54949, 56548, 53951]),
    ]:
        indices = [rows.tolist().index(row) for row in published]
        np.testing.assert_array_equal(dataset.images[:3], pool.images[indices])
    np.testing.assert_array_equal(splits.reference.images[0], mnist_test().images[3])


def test_test_subset_matches_published_rows():
    test, subset = mnist_test(), mnist_test_subset()
    assert (len(test), len(subset)) == (10000, 1000)
    assert test.labels[:4].tolist() == [7, 2, 1, 0]
    np.testing.assert_array_equal(subset.images[:3], test.images[[6252, 4684, 1731]])
    assert (subset.labels == 0).sum() == 106  # What a silent network scores.
    assert subset.intensities().max() == 1


@pytest.mark.parametrize(("layout", "suffix"), [(".", ""), (".", ".gz"), ("MNIST/raw", "")])
def test_every_image_in_idx_directory_is_used(tmp_path, layout, suffix):
    digits = write_idx_directory(tmp_path / layout, suffix=suffix)
    splits = mnist_splits(tmp_path)
    assert (len(splits.training), len(splits.validation)) == (36, 4)
    used = np.concatenate([splits.training.images, splits.validation.images])
    assert sorted(map(bytes, used)) == sorted(map(bytes, digits.images[:40]))
    np.testing.assert_array_equal(mnist_test(tmp_path).labels, digits.labels[40:])
    assert len(mnist_test_subset(tmp_path)) == 12


@pytest.mark.parametrize(
    ("suffix", "corrupt", "message"),
    [
        ("", lambda content: content[:-1], "truncated"),
        ("", lambda content: content[:9], "truncated"),
        (".gz", lambda content: content[:-20], "truncated"),
        ("", lambda content: b"<html>Not found</html>", "not an IDX file"),
        ("", lambda content: content[:4] + struct.pack(">3I", 2**31, 28, 28), "2 GiB"),
        ("", lambda content: encode_idx(np.zeros((39, 28, 28))), "39 images, but .* 40 labels"),
    ],
)
def test_corrupt_idx_file_error_names_file(tmp_path, suffix, corrupt, message):
    write_idx_directory(tmp_path, suffix=suffix)
    path = tmp_path / f"{IMAGES}{suffix}"
    path.write_bytes(corrupt(path.read_bytes()))
    with pytest.raises(InputError, match=f"{IMAGES}.*{message}"):
        mnist_splits(tmp_path)


def test_missing_source_raises_input_error(tmp_path):
    with pytest.raises(InputError, match=f"needs {IMAGES}"):
        mnist_splits(tmp_path)
    with pytest.raises(InputError, match="did you mean 'pool'"):
        mnist_splits("pol")


@pytest.mark.parametrize(
    ("images", "labels", "message"),
    [
        ([[255.0]], [0], "divide 0–255 pixels"),
        ([[np.nan]], [0], r"images\[0, 0\] = nan"),
        ([0.5], [0], "images has shape"),
        ([[0.5]], [0, 1], "give 1 integers"),
        ([[0.5]], [0.5], "labels is float64"),
        ([[0.5]], [-1], "numbered from 0"),
    ],
)
def test_invalid_arrays_are_rejected(images, labels, message):
    with pytest.raises(InputError, match=message):
        Dataset(images, labels)


def test_binary_uint8_images_are_intensities():
    assert Dataset(np.uint8([[0, 1]]), [0]).intensities().tolist() == [[0, 1]]
    pixels = Dataset(np.uint8([[0, 1], [0, 255]]), [0, 1])
    assert pixels.first(1).intensities().tolist() == [[0, 1 / 255]]


def test_digest_depends_on_labels_and_order():
    digits = mnist_test().first(30)
    variants = [
        digits,
        digits.take(slice(None, None, -1)),
        Dataset(digits.images, digits.labels + 1),
    ]
    assert len({split(item).digest() for item in variants * 2}) == 3


def encode_by_label(dataset, **options):
    return {
        int(label): batch.spikes.take_presentations(row, row + 1)
        for batch in encode_batches(dataset, 0.1, **options)
        for row, label in enumerate(batch.labels)
    }


def test_encoding_depends_on_purpose_and_not_on_batching():
    dataset = Dataset(np.ones((10, 50)), np.arange(10))
    unshuffled = encode_by_label(dataset, input_rates_hz=VARIABLE_RATES_HZ)
    shuffled = encode_by_label(
        dataset, input_rates_hz=VARIABLE_RATES_HZ, batch_size=3, shuffle=True
    )
    assert isinstance(unshuffled[0], Spikes)
    assert shuffled == unshuffled
    assert list(shuffled) != list(unshuffled)
    assert encode_by_label(dataset, input_rates_hz=VARIABLE_RATES_HZ, purpose="other") != unshuffled


def test_each_presentation_draws_one_of_the_rates():
    dataset = Dataset(np.ones((400, 200)), np.arange(400))
    spikes = encode_by_label(dataset, input_rates_hz=(5, 50)).values()
    rates_hz = np.array([item.n_spikes / 200 / 0.2 for item in spikes])
    fast = rates_hz > 25
    assert fast.mean() == pytest.approx(0.5, abs=0.1)
    assert rates_hz[fast] == pytest.approx(50, abs=6)
    assert rates_hz[~fast] == pytest.approx(5, abs=2)
