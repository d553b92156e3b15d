"""The constructor signatures that are declared for type checkers alone."""

import ast
import inspect

import pytest

from pinglab import ConductanceLIF, Edges, Given, Recipe, Spec


@pytest.mark.parametrize("model", [ConductanceLIF, Edges, Given, Recipe, Spec])
def test_the_declared_constructor_matches_the_fields(model):
    nodes = ast.walk(ast.parse(inspect.getsource(model)))
    (signature,) = (node.args for node in nodes if getattr(node, "name", None) == "__init__")
    declared = {
        parameter.arg: default is None
        for parameter, default in zip(signature.kwonlyargs, signature.kw_defaults, strict=True)
    }
    assert declared == {
        name: field.is_required()
        for name, field in model.model_fields.items()
        if name not in ("kind", "unit")
    }
