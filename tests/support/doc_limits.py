"""Limit the amount of work that the manual's code requests.

Each wrapper binds a call to the real function's signature, lowers only the arguments that set a
size (cells, epochs, images), and calls the real function. A wrong name or keyword still raises.
"""

import functools
import inspect
import pkgutil

import torch
from tiny_study import TINY

import pinglab
from pinglab.data import load_splits

# Every classifier gets the same sizes, so that the pages share the gate's cached passes.
MAX_CELL_COUNTS = {"n_e": TINY.n_e, "n_i": TINY.n_i}
MAX_EPOCHS = 2
IMAGE_COUNTS = {"training_images": 20, "validation_images": 10}


def limit_classifier(arguments):
    return {name: min(arguments[name], limit) for name, limit in MAX_CELL_COUNTS.items()}


def limit_recipe(recipe):
    return recipe.replace(epochs=min(recipe.epochs, MAX_EPOCHS))


def limit_training(arguments):
    changes = {"recipe": limit_recipe(arguments["recipe"] or pinglab.Recipe())}
    if arguments["data"] in (None, "pool"):
        changes["data"] = load_splits("pool").limited(*IMAGE_COUNTS.values())
    return changes


def limit_evaluation(arguments):
    return {"images": TINY.test_images} if arguments["dataset"] is None else {}


def limit_sweep(arguments):
    if not isinstance(arguments["protocol"], pinglab.Recipe):
        return {}
    return {"protocol": limit_recipe(arguments["protocol"]), **IMAGE_COUNTS}


def limit_study(arguments):
    return {"scale": TINY} if arguments["scale"] in ("quick", "paper") else {}


def replace_missing_gpu(arguments):
    is_missing = arguments["device"] == "cuda" and not torch.cuda.is_available()
    return {"device": "cpu"} if is_missing else {}


# By documented path: a function from a call's arguments to those that it replaces.
LIMITS = {
    "pinglab.compile": replace_missing_gpu,
    "pinglab.ping_classifier": limit_classifier,
    "pinglab.train": limit_training,
    "pinglab.evaluate": limit_evaluation,
    "pinglab.sweep": limit_sweep,
    "pinglab.experiments.sweeps.sweep": limit_sweep,
    "pinglab.experiments.plan.make_plan": limit_study,
}


def wrap_function(function, get_changes):
    @functools.wraps(function)
    def call_with_limits(*args, **kwargs):
        call = inspect.signature(function).bind(*args, **kwargs)
        call.apply_defaults()
        call.arguments.update(get_changes(call.arguments))
        return function(*call.args, **call.kwargs)

    return call_with_limits


def install_limits(set_attribute=setattr):
    for path, get_changes in LIMITS.items():
        module_name, _, name = path.rpartition(".")
        module = pkgutil.resolve_name(module_name)
        set_attribute(module, name, wrap_function(getattr(module, name), get_changes))
