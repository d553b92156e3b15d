"""Load trained weights. Initial weights give few spikes, which favours an event-driven engine."""

from collections.abc import Iterable
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

import pinglab
from cases import NETWORKS
from pinglab import InputError
from pinglab.runs import load_run
from pinglab.runs.run import resolve_run_directory

Weights = dict[str, np.ndarray]
WEIGHTS_HELP = (
    "A run directory, a .npz file, or a directory with trained-loop-on.npz and "
    "trained-loop-off.npz. Repeatable. The default for each network is the pretrained one."
)


def load_weights(paths: Iterable[Path]) -> dict[str, Weights]:
    """Weights by network, from the paths that `WEIGHTS_HELP` describes."""
    by_network: dict[str, Weights] = {}
    for path in paths:
        archives = [path / f"trained-{network}.npz" for network in NETWORKS]
        for source in list(filter(Path.is_file, archives)) or [path]:
            network, weights = _load_source(source)
            if network in by_network:
                raise InputError(f"{source} is a second set of {network} weights; give only one")
            by_network[network] = weights
    pretrained = (
        _load_source(Path(f"trained-{network}"))
        for network in NETWORKS
        if network not in by_network
    )
    return by_network | dict(pretrained)


def _load_source(source: Path) -> tuple[str, Weights]:
    weights = _read_run(source) if resolve_run_directory(source).is_dir() else _read_archive(source)
    for network, spec in NETWORKS.items():
        if set(weights) == {projection.name for projection in spec.projections}:
            try:
                return network, pinglab.draw_weights(spec, given=weights)
            except InputError as error:
                raise InputError(f"{source}: {error}") from None
    raise InputError(
        f"{source} has {', '.join(weights)}; give w_in and w_out, with w_ei and w_ie for loop-on"
    )


def _read_run(directory: Path) -> Weights:
    run = load_run(directory)
    if run.spec not in NETWORKS.values():
        raise InputError(
            f"{directory} is not a run of {' or '.join(NETWORKS)}, which the cases time"
        )
    return run.weights("final")


def _read_archive(path: Path) -> Weights:
    try:
        with np.load(path) as archive:
            return dict(archive)
    except OSError as error:
        raise InputError(f"{path}: {error.strerror}") from None
    except (BadZipFile, EOFError, TypeError, ValueError):
        raise InputError(f"{path} is not a .npz file of arrays") from None
