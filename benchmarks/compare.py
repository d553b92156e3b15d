"""Check that two simulators ran the same network, without which a speed ratio is meaningless."""

import numpy as np

from timing import Measurement

LOGIT_TOLERANCE = 1e-4
# In float32, rounding moves a spike in some presentations, which then diverge. With a different
# network, almost none would match.
MIN_MATCHING_FRACTION = 0.5


def compute_matching_fraction(
    result: Measurement, peer_result: Measurement, tolerance: float = LOGIT_TOLERANCE
) -> float:
    # A presentation's input does not depend on the batch, so a smaller batch is the first rows.
    logits = result.logits[: peer_result.batch]
    errors = np.linalg.norm(peer_result.logits - logits, axis=1)
    return float((errors < tolerance * np.linalg.norm(logits, axis=1)).mean())
