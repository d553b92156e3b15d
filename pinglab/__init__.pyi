# The public API. Type checkers read this file, and so does lazy_loader at run time.
# ruff: noqa: I001

from . import (
    backends as backends,
    data as data,
    errors as errors,
    experiments as experiments,
    interventions as interventions,
    meanfield as meanfield,
    measure as measure,
    neo_export as neo_export,
    overrides as overrides,
    plots as plots,
    recipe as recipe,
    runs as runs,
    simulation as simulation,
    spec as spec,
    training as training,
    validation as validation,
)
from .backends import compile as compile
from .data import Dataset as Dataset, EventDataset as EventDataset, Splits as Splits
from .errors import InputError as InputError, PinglabError as PinglabError
from .experiments.sweeps import sweep as sweep
from .neo_export import to_neo as to_neo
from .overrides import override as override
from .recipe import Recipe as Recipe
from .runs import load_run as load_run
from .simulation.result import Result as Result
from .simulation.result import load_recording as load_recording, save_recording as save_recording
from .simulation.spikes import Spikes as Spikes
from .simulation.state import State as State
from .simulation.stimuli import poisson as poisson, silence as silence
from .spec import (
    ConductanceLIF as ConductanceLIF,
    Constant as Constant,
    Edges as Edges,
    FixedInDegree as FixedInDegree,
    FixedProbability as FixedProbability,
    Given as Given,
    Input as Input,
    Normal as Normal,
    OutputLIF as OutputLIF,
    Projection as Projection,
    Receptor as Receptor,
    Spec as Spec,
    Uniform as Uniform,
    draw_weights as draw_weights,
    ping_classifier as ping_classifier,
)
from .training import evaluate as evaluate, train as train
from .validation import ValidationFailure as ValidationFailure, validate as validate

__version__: str
