"""Change any field of a spec or recipe by its dotted name, as in `populations.e.leak_us`."""

import reprlib
import tomllib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import numpy as np

from pinglab.arguments import check_arguments
from pinglab.arguments.frozen import Frozen
from pinglab.errors import InputError, require_choice
from pinglab.spec import Edges, FixedInDegree, FixedProbability, Projection, Spec

# The fields of a projection that its weights do not depend on.
_WEIGHT_INDEPENDENT_FIELDS = {"delay_ms", "receptor", "trainable"}


def parse_settings(texts: Iterable[str]) -> dict[str, list[Any]]:
    """Each key's values, from texts such as "dt_ms=0.1,0.2". Values are TOML, or bare words."""
    settings: dict[str, list[Any]] = {}
    for text in texts:
        key, _, values = map(str.strip, text.partition("="))
        if not key or not values:
            raise InputError(f"--set {text!r}: write it as KEY=VALUE, as in dt_ms=0.1")
        if key in settings:
            raise InputError(
                f"--set {key} is given twice; give it once, with commas between values"
            )
        try:
            settings[key] = tomllib.loads(f"values = [{values}]")["values"]
        except (tomllib.TOMLDecodeError, RecursionError) as error:
            if set(values) & set("[]{}"):
                raise InputError(
                    f"--set {key}: {reprlib.repr(values)} is not TOML ({error}); write a list as "
                    "[1,2] and a table as {kind='constant',value=1}, in quotes for the shell"
                ) from None
            settings[key] = [_parse_bare_value(word.strip()) for word in values.split(",")]
    return settings


def pop_section(settings: dict[str, Any], section: str) -> dict[str, Any]:
    """Remove the keys such as "recipe.seed" from `settings`, and return them without the prefix."""
    keys = [key for key in settings if key.startswith(f"{section}.")]
    return {key.removeprefix(f"{section}."): settings.pop(key) for key in keys}


@check_arguments
def override[Description: Frozen](
    description: Description, changes: Mapping[str, Any]
) -> Description:
    """Return a copy of a `Spec`, a `Recipe` or a component, with some fields changed.

    Parameters
    ----------
    description
        The object to copy.
    changes
        Values by dotted name, such as ``{"populations.e.leak_us": 0.1}``. They are validated
        together, so fields that depend on each other can change in one call.

    Raises
    ------
    InputError
        If a name is unknown, or the copy is invalid.
    """
    if not isinstance(description, Frozen):
        raise InputError(
            f"description = {reprlib.repr(description)}: must be a Spec, a Recipe or one of "
            "their components, such as ping_classifier() or Spec.load(path)"
        )
    if not changes:
        return description
    fields = description.model_dump()
    try:
        # Shorter keys first, so that a whole table does not undo a change within it.
        for key in sorted(changes, key=len):
            fields = _set_nested(fields, key.split("."), changes[key], [])
        return type(description)(**fields)
    except InputError as error:
        summary = ", ".join(f"{key}={reprlib.repr(value)}" for key, value in changes.items())
        raise InputError(f"with {summary}: {error}") from None


def select_unchanged_weights(
    weights: Mapping[str, np.ndarray], before: Spec, after: Spec
) -> dict[str, np.ndarray]:
    """The weights whose draw is the same in both specs. Keeping others would undo an override."""

    def build_draw_key(spec: Spec, projection: Projection) -> tuple[Any, ...]:
        is_random = isinstance(projection.connectivity, FixedInDegree | FixedProbability)
        sizes = [spec.population(end).size for end in (projection.source, projection.target)]
        return (
            projection.model_dump(exclude=_WEIGHT_INDEPENDENT_FIELDS),
            spec.structure_seed if is_random else None,
            None if isinstance(projection.connectivity, Edges) else sizes,
        )

    new_keys = {p.name: build_draw_key(after, p) for p in after.projections}
    return {
        p.name: weights[p.name]
        for p in before.projections
        if p.name in weights and new_keys.get(p.name) == build_draw_key(before, p)
    }


def _set_nested(node: Any, path: list[str], value: Any, parents: list[str]) -> Any:
    if not path:
        return value.model_dump() if isinstance(value, Frozen) else value
    name, *rest = path
    if node is None or isinstance(node, dict):
        # The model's own validation reports an unknown name.
        node = node or {}
        return {**node, name: _set_nested(node.get(name), rest, value, [*parents, name])}
    if isinstance(node, tuple) and all(isinstance(child, dict) for child in node):
        require_choice(".".join(parents), name, (child["name"] for child in node))
        return tuple(
            _set_nested(child, rest, value, [*parents, name]) if child["name"] == name else child
            for child in node
        )
    raise InputError(
        f"{'.'.join(parents)} = {reprlib.repr(node)} has no field {name!r}; set it as a whole"
    )


def _parse_bare_value(text: str) -> Any:
    # Python and spreadsheets capitalise true and false.
    normalised = text.lower() if text.isalpha() else text
    with suppress(tomllib.TOMLDecodeError):
        return tomllib.loads(f"value = {normalised}")["value"]
    with suppress(ValueError):
        return float(text)
    return None if text.lower() == "none" else text
