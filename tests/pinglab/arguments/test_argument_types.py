"""Every public argument refuses a wrong type or dimension with an `InputError`.

The API is discovered: each name in the packages' `__all__`, and each method that the manual
mentions. A new required parameter needs a valid value in `examples`.
"""

import inspect
import re
import socket
import warnings
from collections.abc import Iterator
from importlib import import_module
from pathlib import Path

import numpy as np
import pytest
import quantities
from brian2 import metre
from matplotlib.figure import Figure
from small_training import RECIPE, make_small_spec, make_small_task, train_without_gate

import pinglab
from pinglab import InputError, interventions, meanfield, measure, validation
from pinglab.backends.brian2 import Brian2Model
from pinglab.backends.torch import TorchModel
from pinglab.runs import Run
from pinglab.spec.connectivity import Pattern
from pinglab.validation import properties

ROOT = Path(__file__).parents[3]
MANUAL = "".join(path.read_text() for path in [ROOT / "README.md", *ROOT.glob("docs/*.md")])
PACKAGES = [
    *("", ".data", ".interventions", ".meanfield", ".measure", ".plots"),
    *(".validation", ".validation.properties"),
]
# Classes that are returned by the API but not exported.
UNEXPORTED_CLASSES = [Brian2Model, Pattern, Run, TorchModel]
# Only pinglab constructs these; their methods are still tested.
RETURNED_CLASSES = {
    *(cls.__name__ for cls in UNEXPORTED_CLASSES),
    *("Autocorrelogram", "Batch", "Bursts", "Case", "Check", "CycleCounts", "Difference"),
    *("IntervalStatistics", "Labelled", "Report", "Result", "RhythmicityNull", "Spectrum"),
    *("State", "Undefined"),
}
# Internal methods that share their name with something in the manual.
INTERNAL_METHODS = {"Edges.pattern", "FixedInDegree.pattern", "FixedProbability.pattern"}
# A call that is accepted would train, validate or download, so these get INVALID_VALUES only.
EXPENSIVE = re.compile(r"(.*\.)?(train|sweep|validate|gate|save_reference|load_splits|mnist_.*)")


class WrongType:
    def __repr__(self):
        return "WrongType()"


# No argument accepts these.
INVALID_VALUES = [WrongType(), [WrongType()], 2 * metre, np.ones(2) * quantities.m]
# Some arguments accept these, and the others must raise InputError.
COMMON_VALUES = [None, "text", 1.5, [1], {"key": 1}, np.ones((2, 2))]


def get_parameters(function):
    return [
        parameter
        for name, parameter in inspect.signature(function).parameters.items()
        if name != "self" and not name.startswith("_")
    ]


def discover_api():
    """Each public callable by label, as (class or None, method name or callable)."""
    exported = {cls: cls.__name__ for cls in UNEXPORTED_CLASSES}
    for package in PACKAGES:
        module = import_module(f"pinglab{package}")
        for name in module.__all__:
            if callable(member := getattr(module, name)):
                label = name if inspect.isclass(member) else f"{package}.{name}".lstrip(".")
                exported.setdefault(member, label)
    api = {}
    for member, label in exported.items():
        if inspect.isclass(member) and issubclass(member, Exception):
            continue
        if label not in RETURNED_CLASSES and get_parameters(member):
            api[label] = None, member
        if not inspect.isclass(member) or inspect.isabstract(member):
            continue
        for name, method in inspect.getmembers(member, inspect.isroutine):
            is_documented = name in ("forward", "__call__") or re.search(rf"[.`]{name}\(", MANUAL)
            if (
                is_documented
                and (inspect.isfunction(method) or inspect.ismethod(method))
                and method.__module__.startswith("pinglab")
                and name != "replace"  # It calls the constructor.
                and get_parameters(method)
                and f"{label}.{name}" not in INTERNAL_METHODS
            ):
                api[f"{label}.{name}"] = member, name
    return api


API = discover_api()


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    """Valid values by parameter name, the exceptions by label, and an instance of each class."""
    directory = tmp_path_factory.mktemp("arguments")
    spec, splits = make_small_spec(), make_small_task()
    dataset = splits.validation
    model = pinglab.compile(spec, engine="eager", dtype="float64").requires_grad_(False)
    x = pinglab.poisson(np.ones((1, 12)), 400, 6, spec.dt_ms)
    result = model(x, validation.RECORD)
    spikes = pinglab.poisson(np.ones((1, 4)), 100, 600, spec.dt_ms)
    run = train_without_gate(
        directory / "run", epochs=1, duration_ms=3, options={"engine": "eager"}
    )
    events = {"times": [[1.0], [2.0]], "channels": [[0], [1]], "labels": [0, 1], "time_unit": "ms"}
    mean_field = meanfield.MeanField.from_spec(spec)
    probe = validation.make_probe(spec, duration_ms=6, adjust_weights=False)
    subject = properties.Subject(spec, x)
    onset = meanfield.Onset(1.0, 40.0, -1.0, 1.0)
    spectrum = measure.spectrum(spikes)
    figure = Figure()
    np.savez(directory / "data.npz", images=np.eye(12), labels=np.arange(12) % 3)
    endpoints = {"name": "w", "source": "in", "target": "e", "receptor": "ampa"}
    by_name = {
        **dict(mean_field),
        **events,
        **dict.fromkeys(["size", "n_cells", "n_channels", "stop", "n_images", "in_degree"], 2),
        **dict.fromkeys(["batch", "epoch", "factor", "value", "high", "mean", "sd"], 1),
        **dict.fromkeys(["tau_ms", "sigma_ms", "current_na", "probability"], 0.5),
        **dict.fromkeys(["e", "i", "spikes"], spikes),
        **dict.fromkeys(["result", "reference", "activity"], result),
        **dict.fromkeys(["sources", "targets", "cells", "steps", "presentations", "rows"], (0,)),
        **dict.fromkeys(["spec", "description"], spec),
        "ax": figure.subplots(),
        "changes": {},
        "checkpoint": "best",
        "dataset": dataset,
        "dt_ms": spec.dt_ms,
        "duration_ms": 6,
        "figure": figure,
        "frequency_hz": 40,
        "history": run.history,
        "images": np.eye(2),
        "indices": np.array([0]),
        "intensities": np.ones((1, 2)),
        "items": [(x, 0)],
        "measured": spectrum,
        "model": model,
        "n_steps": 4,
        "name": "e",
        "out": "output",
        "parts": [x],
        "path": "file.npz",
        "per": "cell",
        "population": "e",
        "projection": "w_in",
        "rate_hz": 10,
        "reversal_mv": 0,
        "seed": 0,
        "shape": (2, 1, 2),
        "source": directory / "data.npz",
        "spikes_by_population": result.spikes,
        "start": 0,
        "subject": subject,
        "times_ms": [1.0],
        "trace": np.arange(100.0),
        "traces_by_name": result.voltage,
        "training": splits.training,
        "trains_ms": [[1.0]],
        "validation": dataset,
        "values": [1.0],
        "weights": model.numpy_weights(),
        "x": x,
    }
    mean_field_arguments = {"model": mean_field, "currents_na": [0, 1]}
    by_label = {
        "Branch": vars(meanfield.continuation(mean_field, [0, 1])),
        "Gain": vars(mean_field.gain_e),
        "InsertProjection": {"projection": spec.projection("w_in").replace(name="w")},
        "MeanField": dict(mean_field),
        "MeanField.derivatives": {"state": np.zeros(4)},
        "Onset": vars(onset),
        "Findings": {"checks": {}, "inapplicable": {}},
        "Probe": vars(probe),
        "Projection": {**endpoints, "init": pinglab.Constant(value=1)},
        "Projection.from_matrix": {**endpoints, "matrix": np.eye(2)},
        "Pattern.matrix": {"weights": np.ones(4)},
        "Spec": dict(spec),
        "Spec.projection": {"name": "w_in"},
        "Spec.receptor": {"name": "ampa"},
        "Spec.with_projection": {"name": "w_in"},
        "Spec.with_receptor": {"name": "ampa"},
        "Spikes.from_dense": {"spikes": np.zeros((2, 1, 2))},
        "Subject": {"x": x},
        "Sweep": vars(meanfield.Sweep(onset, *np.ones((3, 2)), 1.0, 1.0, 1.0)),
        "compile": {"engine": "eager"},
        "evaluate": {"dataset": dataset, "duration_ms": 3},
        "load_run": {"path": run.path},
        "meanfield.continuation": mean_field_arguments,
        "meanfield.find_onset": mean_field_arguments,
        "meanfield.first_lyapunov_coefficient": {
            "jacobian": [[0, -1], [1, 0]],
            "second": np.zeros((2,) * 3),
            "third": np.ones((2,) * 4),
        },
        "meanfield.onsets_against": {**mean_field_arguments, "parameter": "noise_mv"},
        "meanfield.sweep": {"model": mean_field, "onset": onset},
        "plots.save": {"path": "figure.png"},
        "sweep": {"values": {"damping": [10]}, "data": by_name["source"], "engine": "eager"},
        "to_neo": {"spec": spec},
        "train": {"recipe": RECIPE, "data": splits, "engine": "eager"},
        "validate": {"spec": spec},
        "validation.compare_gradients": {"gradients": {"w": [1]}, "reference": {"w": [1]}},
        "validation.make_probe": {"adjust_weights": False},
        **{label: {"source": directory} for label in API if "mnist" in label},
        "data.load_splits": {"source": by_name["source"]},
    }
    instances = [
        *(spec, splits, dataset, model, result, result.state, spikes, run, spectrum, RECIPE),
        *(mean_field, mean_field.gain_e, probe, subject, validation.Report(())),
        *(pinglab.EventDataset(**events), measure.bursts(spikes, 40)),
        spec.with_projection("w_ei", connectivity=pinglab.FixedInDegree(in_degree=1)).pattern(
            "w_ei"
        ),
        pinglab.compile(spec, "brian2"),
        interventions.Delete("e", probability=0.5),
    ]
    return by_name, by_label, instances


def call_with(function, arguments):
    """Call `function` with arguments by parameter name, and exhaust an iterator that it returns."""
    arguments, positional = dict(arguments), []
    parameters = get_parameters(function)
    has_variadic = any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters)
    for parameter in parameters:
        is_positional = parameter.kind is parameter.POSITIONAL_ONLY or (
            has_variadic
            and parameter.kind in (parameter.POSITIONAL_OR_KEYWORD, parameter.VAR_POSITIONAL)
        )
        if is_positional and parameter.name in arguments:
            positional.append(arguments.pop(parameter.name))
    returned = function(*positional, **arguments)
    if isinstance(returned, Iterator):
        list(returned)


def find_problem(function, arguments, name, value, must_raise):
    """How the call with `name=value` misbehaves, or None."""
    try:
        call_with(function, {**arguments, name: value})
    except InputError as error:
        # An error about another argument would hide that this one is unchecked.
        is_identified = re.search(rf"{name}|WrongType|Quantity|(unit|\*) m|\blist\b", str(error))
        return (
            f"InputError does not identify it: {error}"
            if must_raise and not is_identified
            else None
        )
    except Exception as error:
        return f"{type(error).__name__}: {error}"
    return "accepted" if must_raise else None


@pytest.mark.parametrize("label", API)
def test_wrong_argument_raises_input_error(label, examples, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: pytest.fail("a download was started"))
    warnings.simplefilter("ignore")
    by_name, by_label, instances = examples
    owner, function = API[label]
    if owner is not None:
        is_static = not inspect.isfunction(inspect.getattr_static(owner, function))
        receiver = (
            owner if is_static else next(item for item in instances if isinstance(item, owner))
        )
        function = getattr(receiver, function)
    parameters = [
        parameter
        for parameter in get_parameters(function)
        if parameter.kind is not parameter.VAR_KEYWORD
    ]
    arguments = dict(by_label.get(label, {}))
    for parameter in parameters:
        is_required = (
            parameter.default is parameter.empty and parameter.kind is not parameter.VAR_POSITIONAL
        )
        if is_required and parameter.name not in arguments:
            arguments[parameter.name] = by_name[parameter.name]

    cases = [(value, True) for value in INVALID_VALUES]
    if not EXPENSIVE.fullmatch(label):
        cases += [(value, False) for value in COMMON_VALUES]
    problems = [
        f"{label}({parameter.name}={' '.join(repr(value).split())}): {problem}"
        for parameter in parameters
        for value, must_raise in cases
        if (problem := find_problem(function, arguments, parameter.name, value, must_raise))
    ]
    assert not problems, "\n".join(problems)


def test_functions_classes_and_methods_are_discovered():
    expected = {"compile", "Receptor", "Spec.pattern", "TorchModel.forward", "measure.from_times"}
    assert expected <= set(API)
