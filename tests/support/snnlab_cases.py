"""The four networks that snnlab simulated, as specs."""

from pathlib import Path

import numpy as np

import pinglab

CASES = sorted((Path(__file__).parent / "cases").glob("*.npz"))


def load_case(path):
    """The spec, its weights, and everything else in the file."""
    case = dict(np.load(path))
    spec = pinglab.ping_classifier(
        **{key: case[key].item() for key in ("n_in", "n_e", "n_i", "n_out")},
        **{key: case[key].item() for key in ("dt_ms", "tau_gaba_ms", "damping")},
        loop_strength=float(case["loop"]),
        train_loop=bool(case["loop"]),
        readout="count" if case["readout"] == "spike_count" else "mean",
    )
    return spec, {projection.name: case[projection.name] for projection in spec.projections}, case
