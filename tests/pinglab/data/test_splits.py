"""Validation and test splits follow the training split's scale and channel order."""

import numpy as np
import pytest
from idx_files import encode_idx
from small_training import train_without_gate

import pinglab
from pinglab import InputError
from pinglab.data import Dataset, DataWarning, ReadOptions, Splits, load_dataset, load_splits
from pinglab.data.options import TRAINING_FIELDS
from pinglab.io.toml_format import read_toml, write_toml

TRAINING = "label,a,b\n0,255,0\n1,0,51\n"


def write_splits(directory, **text_by_split):
    for name, text in text_by_split.items():
        (directory / f"{name}.csv").write_text(text)


def load_stored_options(splits, directory):
    """The keywords that `evaluate` gets from a run's file."""
    write_toml(directory / "options.toml", splits.options, 1)
    return read_toml(directory / "options.toml", ReadOptions, 1).model_dump()


@pytest.mark.parametrize(
    ("training", "options", "other"),
    [
        (TRAINING, {}, "B,label,A\n1,1,0\n"),
        (TRAINING.replace("label", "digit"), {"label_column": "first"}, "b,a,digit\n1,0,1\n"),
        (TRAINING, {}, "# b,a,label\n1,0,1\n"),
        (TRAINING, {"channel_names": "none"}, "label,p,q\n1,0,1\n"),
    ],
)
def test_other_splits_conform_to_training_split(tmp_path, training, options, other):
    write_splits(tmp_path, train=training, valid=other, test=other)
    splits = load_splits(tmp_path, **options)
    stored = load_stored_options(splits, tmp_path)
    test_splits = load_dataset(tmp_path, **options), load_dataset(tmp_path / "test.csv", **stored)
    for dataset in (splits.validation, *test_splits):
        assert (dataset.labels.tolist(), dataset.intensities().tolist()) == ([1], [[0, 1 / 255]])
    assert load_splits(tmp_path, **stored).digest() == splits.digest()


@pytest.mark.parametrize(
    ("training", "test", "message"),
    [
        (TRAINING, "label,a,c\n0,1,1\n", "missing: 'b'; unexpected: 'c'.*channel_names=none"),
        (TRAINING, "label,a,b,c\n0,1,1,1\n", "unexpected: 'c'"),
        ("label,a,a,b\n0,1,0,0\n", "label,a,b,a\n0,1,0,0\n", "repeated: 'a'"),
        (TRAINING, "label,a,b\n0,0.5,1\n", "fractions.*full_scale=1"),
        ("label,a,b\n0,1,0\n", TRAINING, "line 2.*exceeds the scale of the training split"),
    ],
)
def test_incompatible_split_is_rejected(tmp_path, training, test, message):
    write_splits(tmp_path, train=training, test=test)
    with pytest.raises(InputError, match=rf"test\.csv: .*{message}"):
        load_dataset(tmp_path)


def test_in_memory_splits_conform_to_training_split(tmp_path):
    training = Dataset(np.uint8([[255, 0]]), [0], channel_names=["a", "b"])
    dark = Dataset(np.uint8([[1, 0]]), [0], channel_names=["b", "a"])
    splits = load_splits(Splits(training, dark))
    stored = load_stored_options(splits, tmp_path)
    items = [(np.uint8([0, 1]), 0)]
    for dataset in splits.validation, load_dataset(dark, **stored), load_dataset(items, **stored):
        assert dataset.intensities().tolist() == [[0, 1 / 255]]


def write_images(directory, file_format, training, test):
    labels = np.zeros(2, np.uint8)
    if file_format == "npz":
        np.savez(directory / "x.npz", x_train=training, y_train=labels, x_test=test, y_test=labels)
        return directory / "x.npz"
    for prefix, images in {"train": training, "t10k": test}.items():
        (directory / f"{prefix}-images-idx3-ubyte").write_bytes(encode_idx(images))
        (directory / f"{prefix}-labels-idx1-ubyte").write_bytes(encode_idx(labels))
    return directory


@pytest.mark.parametrize("file_format", ["npz", "idx"])
def test_array_files_use_training_scale(tmp_path, file_format):
    ones = np.ones((2, 1, 1), np.uint8)
    source = write_images(tmp_path, file_format, 250 * ones, ones)
    assert load_dataset(source).intensities().tolist() == [[1 / 255]] * 2
    source = write_images(tmp_path, file_format, 16 * ones, 4 * ones)
    with pytest.raises(InputError, match=r"= 16: is the maximum.*full_scale"):
        load_splits(source)
    assert load_splits(source, full_scale=16).training.intensities().tolist() == [[1]]
    assert load_dataset(source, full_scale=16).intensities().tolist() == [[0.25]] * 2


def test_integers_in_memory_far_from_1_and_255_need_full_scale():
    images = np.uint8([[16, 4]])
    with pytest.raises(InputError, match="full_scale"):
        Dataset(images, [0])
    with pytest.raises(InputError, match="full_scale"):
        load_dataset([(images[0], 0)])
    assert Dataset(images, [0], full_scale=16).first(1).intensities().tolist() == [[1, 0.25]]
    assert Dataset(images, [0], full_scale=255).first(1).images.tolist() == [[16, 4]]


def test_ambiguous_arrays_are_refused_and_unused_ones_reported(tmp_path):
    path = tmp_path / "events.npz"
    np.savez(path, t_ms=[1, 2], units=[2, 1], channels=[0, 0], labels=[0])
    with pytest.raises(InputError, match=r"'units', 'channels' could each be.*channel_column"):
        load_dataset(path)
    with pytest.warns(DataWarning, match="arrays not read: channels"):
        assert load_dataset(path, channel_column="units").channels[0].tolist() == [2, 1]


def test_unused_files_in_directory_are_reported(tmp_path):
    write_splits(tmp_path, train=TRAINING, more=TRAINING)
    with pytest.warns(DataWarning, match=r"files not read.*more\.csv"):
        assert len(load_splits(tmp_path).training) == 1


@pytest.mark.parametrize(
    ("training_maximum", "options", "test_maximum", "expected_scale"),
    [(255, {}, 1, 255), (16, {"full_scale": 16}, 1, 16), (999, {"full_scale": 1000}, 200, 1000)],
)
@pytest.mark.parametrize("suffix", [".npz", ".csv"])
def test_separately_loaded_file_gets_training_scale(
    tmp_path, suffix, training_maximum, options, test_maximum, expected_scale
):
    for name, maximum in {"a": training_maximum, "b": test_maximum}.items():
        np.savez(tmp_path / f"{name}.npz", x=[[maximum, 0]] * 2, y=[0, 1])
        (tmp_path / f"{name}.csv").write_text(f"y,a,b\n0,{maximum},0\n1,{maximum},0\n")
    splits = load_splits(tmp_path / f"a{suffix}", **options)
    test = load_dataset(tmp_path / f"b{suffix}")
    stored = splits.options.model_dump(include=TRAINING_FIELDS)
    for dataset in load_dataset(test, **stored), Splits(splits.training, test).validation:
        assert dataset.intensities([0]).tolist() == [[test_maximum / expected_scale, 0]]
    explicit = load_dataset(tmp_path / f"b{suffix}", full_scale=test_maximum)
    assert load_dataset(explicit, **stored).intensities([0]).tolist() == [[1, 0]]


@pytest.mark.parametrize("header", ["a,label,b,c", "trial,label,time_ms,channel"])
@pytest.mark.parametrize(
    ("classes", "test_classes"), [("cat,dog", "Dog,emu,Cat"), ("1,0", "0,1"), ("1,0", None)]
)
def test_labels_are_matched_by_class_name(tmp_path, header, classes, test_classes):
    first, second = classes.split(",")
    write_splits(tmp_path, data=f"{header}\n0,{first},1,0\n1,{second},1,0\n")
    training = load_dataset(tmp_path / "data.csv", classes=classes)
    test = load_dataset(tmp_path / "data.csv", classes=test_classes)
    assert test.labels[0] != 0
    splits = load_splits(Splits(training, test))
    stored = splits.options.model_dump(include=TRAINING_FIELDS)
    for dataset in splits.validation, load_dataset(test.first(2), **stored):
        assert dataset.labels.tolist() == [0, 1]
    with pytest.raises(InputError, match="must be one of classes"):
        load_dataset(test, classes="7,8")


def test_evaluate_applies_run_scale_and_classes_to_loaded_dataset(tmp_path):
    labels = ["a", "b", "c"] * 4
    np.savez(tmp_path / "bright.npz", x=255 * np.eye(12, dtype=np.uint8), y=labels)
    np.savez(tmp_path / "dark.npz", x=np.ones((12, 12), np.uint8), y=["a"] * 12)
    splits = load_splits(tmp_path / "bright.npz", classes="a,b,c")
    run = train_without_gate(tmp_path / "run", data=splits, epochs=1, options={"engine": "eager"})
    loaded = load_dataset(tmp_path / "dark.npz", classes="c,b,a")
    expected = pinglab.evaluate(run, tmp_path / "dark.npz", engine="eager", input_rates_hz=1000)
    assert pinglab.evaluate(run, loaded, engine="eager", input_rates_hz=1000) == expected
