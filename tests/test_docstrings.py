"""Every public function, class, method and property has a docstring."""

import inspect
import pkgutil
import re
from functools import cached_property
from pathlib import Path
from typing import get_args

import pinglab
from pinglab.backends.brian2 import Brian2Model
from pinglab.backends.torch import TorchModel

ROOT = Path(__file__).parents[1]
MANUAL = "\n".join(
    path.read_text("utf-8")
    for path in [ROOT / "README.md", *ROOT.glob("docs/*.md"), *ROOT.glob("examples/*.py")]
)
PACKAGES = [
    *("", ".data", ".interventions", ".meanfield", ".measure", ".plots"),
    *(".experiments.jobs", ".experiments.sweeps", ".validation", ".validation.properties"),
]
# Reachable from public classes, but used only by pinglab and absent from the manual.
INTERNAL_NAMES = re.compile(
    r"Request|Tolerances.*|_Record\.to_dict|Pattern\.by_\w+|\w+Projection\.apply"
    r"|(Edges|Fixed\w+)\.pattern|(Constant|Given|Normal|Uniform)\.(draw|quantiles)"
)


def list_public_paths():
    """The public packages' exports, and the paths that the manual mentions or imports."""
    paths = set(re.findall(r"(?<![\w/.])pinglab(?:\.\w+)+", MANUAL))
    for module, names in re.findall(r"from (pinglab[\w.]*) import ([\w, ]+|\([^)]*\))", MANUAL):
        paths |= {f"{module}.{name}" for name in re.findall(r"(\w+)(?: as \w+)?", names)}
    for package in PACKAGES:
        module = pkgutil.resolve_name(f"pinglab{package}")
        paths |= {f"{module.__name__}.{name}" for name in module.__all__}
    return paths


def is_pinglab_definition(value):
    is_definition = inspect.isclass(value) or inspect.isfunction(value)
    return is_definition and value.__module__.startswith("pinglab.")


def iter_annotation_classes(annotation):
    yield getattr(annotation, "__origin__", annotation)
    for argument in get_args(annotation):
        yield from iter_annotation_classes(argument)


def iter_public_methods(cls):
    """The functions of the methods and properties of `cls`, inherited ones included."""
    for name, member in inspect.getmembers_static(cls):
        if name == "__call__" or not name.startswith("_"):
            if isinstance(member, cached_property):
                yield member.func
            else:
                yield getattr(member, "fget", None) or getattr(member, "__func__", member)


def discover_definitions():
    """The public paths' functions and classes, their methods, and the classes that they return."""
    pending = [*map(pkgutil.resolve_name, list_public_paths())]
    pending += [Brian2Model, TorchModel]
    definitions = set()
    while pending:
        value = pending.pop()
        if is_pinglab_definition(value) and value not in definitions:
            definitions.add(value)
            if inspect.isclass(value):
                pending += iter_public_methods(value)
            else:
                pending += iter_annotation_classes(inspect.signature(value).return_annotation)
    return definitions


def has_docstring(definition):
    if inspect.isclass(definition):
        # A dataclass or named tuple without a docstring gets its signature as one.
        docstring = definition.__doc__ or ""
        return bool(docstring) and not docstring.startswith(f"{definition.__name__}(")
    return bool(inspect.getdoc(definition))  # An override may inherit its docstring.


def test_every_public_definition_has_a_docstring():
    definitions = discover_definitions()
    evaluation_class = inspect.signature(pinglab.evaluate).return_annotation
    getter = pinglab.meanfield.Gain.tau_ms.fget
    assert {pinglab.train, pinglab.Spec.digest, getter, evaluation_class} <= definitions
    missing = [
        f"{definition.__module__}.{definition.__qualname__}"
        for definition in definitions
        if not has_docstring(definition) and not INTERNAL_NAMES.fullmatch(definition.__qualname__)
    ]
    assert not missing, "\n".join(sorted(missing))
