import h5py
import numpy as np
import pytest
from idx_files import build_idx_files

from pinglab import InputError
from pinglab.data import load_dataset, load_splits, sources

pytestmark = pytest.mark.filterwarnings("ignore::pinglab.data.DataWarning")
LABELS, VALUES = [0, 1, 2], [[0.5, 0.25], [0.125, 0.0], [0.3, 1.0]]
EVENTS = "trial,label,time_ms,channel\n7,1,0.5,2\n3,0,1250.5,0\n7,1,12.25,1\n"


@pytest.fixture
def read_csv(tmp_path):
    def read_csv(text, **options):
        (tmp_path / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
        return load_dataset(tmp_path / "data.csv", **options)

    return read_csv


def assert_expected_events(dataset):
    spikes = dataset.spikes([0, 1], 1300, 0.25)
    assert dataset.labels.tolist() == [0, 1]
    assert spikes.presentations.tolist() == [0, 1, 1]
    assert spikes.times_ms.tolist() == [1250.5, 0.5, 12.25]
    assert spikes.cells.tolist() == [0, 2, 1]


@pytest.mark.parametrize(
    "text",
    [
        "label,a,b\n0,0.5,0.25\n1,0.125,0\n2,0.3,1\n",
        "\ufeffA;B; Label \r\n0,5;0,25;0\r\n;;\r\n0,125;0;1\r\n\r\n0,3;1;2",
        "My data, second try\n\nlabel\ta\tb\t\n0\t0.5\t.25\t\n1\t1.25E-1\t0\t\n2.0\t0.3\t1\t\n",
        '"class","a","b"\n0,"0,5","0,25"\n1,"0,125",0\n2,"0,3",1\n',
        ",0,1,label\n0,0.5,0.25,0\n1,0.125,0,1\n2,0.3,1,2\n",
        "# from savetxt\n0.5  0.25 0\n0.125 0 1\n0.3 1 2\n",
        "0,0.5,0.25\n1,0.125,0\n2,0.3,1\n",
        "label,,a,b,notes\n0,,0.5,0.25,checked\n1,,0.125,0\n2,,0.3,1,\n",
    ],
)
def test_intensities_are_independent_of_dialect(read_csv, text):
    dataset = read_csv(text)
    assert (dataset.labels.tolist(), dataset.images.tolist()) == (LABELS, VALUES)


@pytest.mark.parametrize(
    ("text", "options"),
    [
        (EVENTS, {}),
        (EVENTS.replace("channel", "channel\n-,-,ms,-"), {}),
        ("# " + EVENTS.replace(",", " "), {}),
        (EVENTS.replace("_ms,channel", ",channel\n,,(ms),"), {}),
        (EVENTS.replace("time_ms", "Time"), {"time_unit": "ms"}),
        (
            "Rat 4;;\nNeuron;Time (s);Sample;Class;Note\n2;0,0005;b;Dog;v1.2\n0;1,2505;a;cat\n"
            "1;0,01225;b;dog\n",
            {"classes": "cat,dog"},
        ),
        (EVENTS.replace("trial", "Trial No.").replace("channel", "neuron_idx"), {}),
        ("id,y,t [µs],unit\n7,1,500,2\n3,0,1250500,0\n7,1,12250,1\n", {}),
    ],
)
def test_events_are_independent_of_dialect(read_csv, text, options):
    assert_expected_events(read_csv(text, **options))


@pytest.mark.parametrize(
    ("text", "options", "message"),
    [
        ("", {}, "no rows"),
        ("label,a\n0,0.5\n".encode("utf-16"), {}, "not UTF-8"),
        ("label,a,b\n0,0.5,1\n\n1,,1\n", {}, "line 4, column 'a' is empty"),
        ("label,a,b\n0,0.5,1\n1,0.5\n", {}, "line 3 is short"),
        ("label,a,b\n0,0,5,1\n1,0,25,1\n", {}, "line 2 has 4 cells.*decimal commas"),
        ("label,a,b\n0,0.5,1\n1,nan,1\n", {}, "line 3, column 'a' has a missing value"),
        ("label,a,b\n0,0.5,1\n1.5,0,1\n", {}, "line 3: labels = 1.5"),
        ("label;a;b\n0;0,5;0.5\n", {}, "one decimal mark"),
        ("a,label\n0.5,0\n#N/A,1\n", {}, "line 3, column 'a' has a missing value, '#N/A'"),
        ("label,a,b\n0,16,1\n", {}, "line 2.*full_scale"),
        ("label,a\ndog,1\ncat,0\n", {}, "classes=cat,dog"),
        ("label,a\ndog,1\nemu,0\n", {"classes": "cat,dog"}, "line 3: labels = emu"),
        ("1,255,0\n0,3,1\n", {}, "either end.*label_column"),
        ("label,a\n0,1\n", {"late": "drop"}, "does nothing for intensities"),
        ("label;time_us;channel\n0;1.250;1\n0;500;1\n", {}, "line 2: '1.250' may be"),
        (EVENTS.replace("time_ms", "time"), {}, "'time' has no unit"),
        (EVENTS.replace("channel", "channel\n-,-,s,-"), {}, "two units"),
        (EVENTS, {"time_unit": "s"}, "contradicts"),
        (EVENTS, {"n_channels": 2}, "line 2: channels = 2.0"),
        (EVENTS + "7,0,1,1\n", {}, "line 5: label = 0: differs"),
        (EVENTS + "7,1,-1,1\n", {}, "line 5: times = -1"),
        (EVENTS + "7,1,1,5,1\n", {}, "line 5 has 5 cells"),
        ("time_ms,channel\n1,1\n", {}, "no column called label"),
    ],
)
def test_invalid_csv_error_states_cause(read_csv, text, options, message):
    with pytest.raises(InputError, match=f"data.csv: .*{message}"):
        read_csv(text, **options)


def test_options_resolve_ambiguous_files(read_csv):
    pixels = read_csv("1,255,0\n0,51,1\n", label_column="first")
    assert pixels.labels.tolist() == [1, 0]
    assert pixels.intensities()[:, 0].tolist() == [1, 0.2]
    assert read_csv("label,a\n0,4\n", full_scale=16).images.tolist() == [[0.25]]
    assert read_csv("label;time_ms;channel\n0;1.250;1\n", decimal="point").times[0].tolist() == [
        1.25
    ]
    assert read_csv("0.5,1\n", need_labels=False, n_channels=2).images.tolist() == [[0.5, 1]]


def test_npz_files_with_and_without_splits(tmp_path):
    path = tmp_path / "data.npz"
    np.savez(path, times_s=[5e-4, 1.2505, 0.01225], units=[2, 0, 1], trials=[1, 0, 1], y=[0, 1])
    assert_expected_events(load_dataset(path))
    binary = np.eye(3, dtype=np.uint8)
    np.savez(path, x_train=binary, y_train=LABELS, val_images=binary[:1], val_labels=[[2]])
    splits = load_splits(path)
    assert splits.training.intensities().tolist() == binary.tolist()
    assert splits.validation.labels.tolist() == [2]
    with pytest.raises(InputError, match="no test split"):
        load_dataset(path)


def test_npz_array_names_may_repeat_split_of_file_name(tmp_path):
    np.savez(tmp_path / "train.npz", x_train=VALUES, y_train=LABELS)
    np.savez(tmp_path / "val.npz", x=VALUES[:1], y=LABELS[:1], val_rows=[7])
    np.savez(tmp_path / "test.npz", x_train=VALUES, y_train=LABELS)
    splits = load_splits(tmp_path)
    assert (splits.training.images.tolist(), len(splits.validation)) == (VALUES, 1)
    with pytest.raises(InputError, match="has x_train, y_train"):
        load_dataset(tmp_path)


def test_csv_option_is_rejected_for_in_memory_data():
    with pytest.raises(InputError, match="label_column = 'first' does nothing"):
        load_dataset(list(zip(VALUES, LABELS, strict=True)), label_column="first")


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"x": np.array([{}], object), "y": [0]}, "pickled"),
        ({"arr_0": VALUES, "arr_1": LABELS}, "called labels, and has arr_0, arr_1"),
        ({"times": [1], "channels": [0], "labels": [0]}, "no unit"),
        ({"t_ms": [1], "channels": [0], "labels": [0, 1]}, "called presentations"),
        ({"t_ms": [1], "channels": [0], "trials": [1], "labels": [0]}, "row of the 1 labels"),
        ({"t_ms": [1, 2], "cells": [0, 0], "trials": [0, 0], "y": [1, 1]}, "one for each event"),
    ],
)
def test_invalid_npz_error_states_cause(tmp_path, arrays, message):
    np.savez(tmp_path / "data.npz", **arrays)
    with pytest.raises(InputError, match=message):
        load_dataset(tmp_path / "data.npz")


def test_heidelberg_hdf5_layout_is_read(tmp_path):
    times_s, units = [[0.5, 0.25], [], [1.0]], [[699, 3], [], [0]]
    for name in ("shd_train.h5", "shd_test.h5"):
        with h5py.File(tmp_path / name, "w") as file:
            for key, rows, dtype in [("times", times_s, "f2"), ("units", units, "u2")]:
                ragged = file.create_dataset(f"spikes/{key}", (3,), h5py.vlen_dtype(dtype))
                for index, row in enumerate(rows):
                    ragged[index] = np.array(row, dtype)
            file["labels"] = np.array([19, 0, 4], "u2")
    test = load_dataset(tmp_path)
    spikes = test.spikes(slice(None), 1001, 1.0)
    assert (test.labels.tolist(), spikes.shape) == ([19, 0, 4], (1001, 3, 700))
    assert (spikes.steps.tolist(), spikes.cells.tolist()) == ([250, 500, 1000], [3, 699, 0])
    assert len(load_splits(tmp_path).training) == 2
    (tmp_path / "shd_test.h5").write_bytes((tmp_path / "shd_test.h5").read_bytes()[:999])
    with pytest.raises(InputError, match=r"shd_test\.h5: it is corrupt"):
        load_dataset(tmp_path)


def test_other_idx_sets_are_found(tmp_path):
    files, digits = build_idx_files()
    raw = tmp_path / "EMNIST" / "raw"
    raw.mkdir(parents=True)
    for name, content in files.items():
        (raw / f"emnist-digits-{name.replace('t10k', 'test')}").write_bytes(content)
    np.testing.assert_array_equal(load_dataset(tmp_path).images, digits.images[40:])
    (raw / "emnist-letters-train-images-idx3-ubyte").touch()
    with pytest.raises(InputError, match="several data sets"):
        load_splits(tmp_path)


def test_oversized_file_is_rejected_before_reading(tmp_path, monkeypatch):
    with (tmp_path / "big.csv").open("wb") as file:
        file.truncate(2**30 + 1)
    with pytest.raises(InputError, match=r"limit for \.csv is 1 GiB"):
        load_dataset(tmp_path / "big.csv")
    np.savez_compressed(tmp_path / "compressed.npz", x=np.zeros((100, 1000)), y=np.zeros(100, int))
    monkeypatch.setitem(
        sources.MAX_BYTES, ".npz", 10 * (tmp_path / "compressed.npz").stat().st_size
    )
    with pytest.raises(InputError, match="limit"):
        load_dataset(tmp_path / "compressed.npz")


def test_trials_in_unrecognized_column_are_not_merged(tmp_path):
    path = tmp_path / "events.csv"
    path.write_text("repeat,time_ms,channel\n1,1,0\n1,5,2\n2,2,1\n2,4,0\n")
    with pytest.raises(InputError, match=r"'repeat' varies.*presentation_columns=repeat"):
        load_dataset(path, need_labels=False)
