import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from small_training import make_small_spec

import pinglab
from pinglab import InputError
from pinglab.data import EventDataset, encode_batches, load_splits, split


def make_events(times_ms, channels, **options):
    return EventDataset([times_ms], [channels], [0], time_unit="ms", n_channels=3, **options)


@pytest.mark.parametrize(
    ("times_ms", "options", "message"),
    [
        ([1.2, 1.7], {}, "channel 2 has two events in the step at 1 ms.*repeats=defer"),
        ([1.2, 10.0], {}, "event at 10 ms.*raise duration_ms above 10.*late=drop"),
        ([1.2, 1e300], {}, "raise duration_ms"),
        ([9.2, 9.7], {"repeats": "defer"}, "pushes an event"),
    ],
)
def test_repeated_and_late_events_are_rejected_by_default(times_ms, options, message):
    with pytest.raises(InputError, match=message):
        next(encode_batches(make_events(times_ms, [2, 2], **options), 1.0, duration_ms=10))


@given(st.lists(st.tuples(st.integers(0, 47), st.integers(0, 2)), max_size=40), st.booleans())
def test_step_assignment_matches_reference_loop(quarters, defer):
    expected, merged, deferred, dropped = np.zeros((10, 1, 3)), 0, 0, 0
    for quarter, channel in sorted(quarters):
        step = quarter // 4
        while defer and step < 10 and expected[step, 0, channel]:
            step += 1
        if step >= 10:
            dropped += 1
        else:
            merged += expected[step, 0, channel]
            deferred += step != quarter // 4
            expected[step, 0, channel] = 1
    times_ms, channels = [q / 4 for q, _ in quarters], [channel for _, channel in quarters]
    dataset = make_events(times_ms, channels, repeats="defer" if defer else "merge", late="drop")
    np.testing.assert_array_equal(dataset.spikes(0, 10, 1.0).dense(), expected)
    assert dataset.tally(10, 1.0) == (len(quarters), merged, deferred, dropped)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_times_on_the_grid_keep_their_steps(dtype):
    steps = np.arange(20_000)
    dataset = EventDataset([(steps / 10_000).astype(dtype)], [0 * steps], [0], time_unit="s")
    np.testing.assert_array_equal(dataset.spikes(0, 2000, 0.1).steps, steps)


def test_digest_depends_on_events_and_policies():
    def get_digest(time_ms=1.0, channel=0, **options):
        arguments = [[time_ms]] * 2, [[channel]] * 2, [0, 1]
        return split(EventDataset(*arguments, time_unit="ms", n_channels=2, **options)).digest()

    assert (
        len(
            {
                get_digest(),
                get_digest(),
                get_digest(2.0),
                get_digest(channel=1),
                get_digest(repeats="merge"),
            }
        )
        == 4
    )


def test_each_presentation_needs_one_name():
    with pytest.raises(InputError, match=r"names has shape \[2\]; give 1"):
        make_events([1.0], [0], names=["a", "b"])


def test_only_inferred_channel_count_is_widened():
    model = pinglab.compile(make_small_spec(), engine="eager")

    def make_dataset(highest=5, **options):
        arguments = [np.arange(20.0)] * 4, [[0, highest] * 10] * 4, [0, 1, 2, 0]
        return EventDataset(*arguments, time_unit="ms", **options)

    def get_logits(events):
        return pinglab.evaluate(model, events, duration_ms=30).logits

    explicit = make_dataset(n_channels=12)
    assert get_logits(explicit).any()
    np.testing.assert_array_equal(get_logits(make_dataset()), get_logits(explicit))
    for source in make_dataset(), split(make_dataset()):
        assert load_splits(source, n_channels=12).digest() == split(explicit).digest()
    for mismatched in make_dataset(n_channels=6), make_dataset(highest=12):
        with pytest.raises(InputError, match=f"the events have {mismatched.n_channels} channels"):
            get_logits(mismatched.first(2))


def test_default_duration_drops_no_event():
    dataset = make_events([10.0, 250.0], [0, 1], late="drop")
    with pytest.raises(InputError, match="would drop 1 of 2 events; give duration_ms"):
        encode_batches(dataset, 1.0)
    for duration_ms, spike_count in [(200, 1), (300, 2)]:
        batch = next(encode_batches(dataset, 1.0, duration_ms=duration_ms))
        assert batch.spikes.n_spikes == spike_count
    assert next(encode_batches(make_events([10.0], [0], late="drop"), 1.0)).spikes.n_steps == 200
