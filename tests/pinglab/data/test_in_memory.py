"""Events arguments in memory: quantities, Neo's containers and tonic's structured arrays."""

import brian2
import neo
import numpy as np
import pytest
import quantities as pq

from pinglab import InputError
from pinglab.data import Dataset, EventDataset, encode_batches, load_dataset, load_splits, split

TIMES_MS = np.array([4.3, 6.1, 17.5])


def get_steps_and_cells(dataset):
    spikes = dataset.spikes([0], 20, 0.1)
    return spikes.steps.tolist(), spikes.cells.tolist()


@pytest.mark.parametrize("time_unit", ["s", "ms", "us"])
def test_quantities_are_converted(time_unit):
    train = neo.SpikeTrain(TIMES_MS / 1000, units="s", t_stop=1)
    for times in TIMES_MS * brian2.ms, list(TIMES_MS * brian2.ms), train:
        dataset = EventDataset([times], [[2, 1, 2]], [0], time_unit=time_unit)
        assert get_steps_and_cells(dataset) == ([43, 61, 175], [2, 1, 2])
    assert dataset.spikes(0, 20 * brian2.ms, 0.1 * pq.ms).n_steps == 200
    with pytest.raises(InputError, match=r"times\[0\] has the unit V"):
        EventDataset([TIMES_MS * brian2.mV], [[2, 1, 2]], [0], time_unit=time_unit)


@pytest.mark.parametrize("start_s", [0, 3600, -0.5])
def test_neo_trains_are_channels(start_s):
    trains = [
        neo.SpikeTrain(start_s + TIMES_MS[rows] / 1000, units="s", t_start=start_s, t_stop=4000)
        for rows in ([], [1], [0, 2], [])
    ]
    block, segment = neo.Block(), neo.Segment(label="dog")
    segment.spiketrains.extend(trains)
    block.segments.append(segment)
    for source in block, segment, [segment], [(trains, "dog")]:
        dataset = load_dataset(source, classes="cat,dog")
        assert get_steps_and_cells(dataset) == ([43, 61, 175], [2, 1, 2])
        assert (dataset.labels.tolist(), dataset.n_channels) == ([1], 4)
    assert len(load_dataset(trains, need_labels=False)) == 1
    with pytest.raises(InputError, match="has no label"):
        load_dataset(trains)
    with pytest.raises(InputError, match=r"data\[1\] has 3 spike trains"):
        load_dataset([(trains, 0), (trains[1:], 1)])


def make_sensor_events(**fields):
    fields = {"t": [4300, 6100, 17500], **fields}
    return np.rec.fromarrays(list(fields.values()), names=list(fields)).view(np.ndarray)


def test_one_dimensional_sensor_uses_x_as_channel():
    dataset = load_dataset([(make_sensor_events(x=[2, 1, 2], p=[1, 1, 1]), 0)], time_unit="us")
    assert get_steps_and_cells(dataset) == ([43, 61, 175], [2, 1, 2])


def test_camera_pixels_and_polarities_are_separate_channels():
    class CameraDataset(list):
        sensor_size = (200, 100, 2)

    events = make_sensor_events(
        x=np.uint8([2, 2, 2]), y=np.uint8([0, 90, 90]), p=[False, False, True]
    )
    items = [(events, 0)] * 2
    splits = load_splits(items, time_unit="us", sensor_size="200,100,2")
    for dataset in load_dataset(CameraDataset(items)), splits.training:
        assert get_steps_and_cells(dataset) == ([43, 61, 175], [2, 18_002, 38_002])
        assert dataset.n_channels == 40_000
    for ambiguous in events, make_sensor_events(x=[2, 1, 2], p=[0, 1, 0]):
        with pytest.raises(InputError, match="sensor_size"):
            load_dataset([(ambiguous, 0)], time_unit="us")


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda dataset: dataset.take("a"), "rows = 'a'"),
        (lambda dataset: dataset.take([2]), r"rows = \[2\]"),
        (lambda dataset: dataset.first("1"), "n_images = '1'"),
        (lambda dataset: split(None), "dataset = None"),
        (lambda dataset: split(dataset).limited("1"), "training_images = '1'"),
        (lambda dataset: encode_batches(dataset, "0.1"), "dt_ms = '0.1'"),
        (lambda dataset: load_dataset(dataset, "1"), "n_images = '1'"),
        (lambda dataset: EventDataset(None, [[0]], [0], time_unit="ms"), "times = None"),
    ],
)
def test_wrong_type_error_names_parameter(call, message):
    with pytest.raises(InputError, match=message):
        call(Dataset(np.eye(2), [0, 1]))
