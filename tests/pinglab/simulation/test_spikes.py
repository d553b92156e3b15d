import numpy as np
import pytest

from pinglab import InputError, Spikes

DENSE = np.random.default_rng(0).random((7, 4, 5)) < 0.3
SPIKES = Spikes.from_dense(DENSE, 0.1)


def test_events_slice_and_join_like_the_dense_array():
    for spikes, expected in [
        (SPIKES, DENSE),
        (SPIKES.take_steps(2, 5), DENSE[2:5]),
        (SPIKES.take_presentations(1, 3), DENSE[:, 1:3]),
        (SPIKES.take_cells(3, 5), DENSE[:, :, 3:]),
        (Spikes.join_in_time([SPIKES, SPIKES.take_steps(0, 2)]), np.vstack([DENSE, DENSE[:2]])),
        (Spikes.join_presentations([SPIKES, SPIKES]), np.hstack([DENSE, DENSE])),
    ]:
        np.testing.assert_array_equal(spikes.dense(), expected)
        np.testing.assert_array_equal(spikes.counts(), expected.sum(0))


@pytest.mark.parametrize(
    ("make_spikes", "message"),
    [
        (lambda: Spikes.from_dense(2 * DENSE, 0.1), "must be 0 or 1"),
        (lambda: Spikes.from_dense(DENSE[0], 0.1), "pinglab.poisson"),
        (lambda: Spikes.from_events([1, 1], [0, 0], [2, 2], (3, 1, 3), 0.1), "cell 2 spikes twice"),
        (lambda: Spikes.from_events([0], [0], [3], (3, 1, 3), 0.1), r"cells\[0\] = 3"),
        (lambda: Spikes.from_events([0.5], [0], [0], (3, 1, 3), 0.1), "integers"),
        (lambda: Spikes(np.array([9]), 3, 1, 3, 0.1), "under 9"),
        (lambda: Spikes.join_in_time([]), "parts is empty"),
        (lambda: Spikes.join_presentations([]), "parts is empty"),
        (lambda: SPIKES.take_steps(5, 9), "within 0 to 7"),
    ],
)
def test_bad_events_are_refused(make_spikes, message):
    with pytest.raises(InputError, match=message):
        make_spikes()
