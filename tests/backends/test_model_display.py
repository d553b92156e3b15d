import numpy as np
import pytest

import pinglab

SPEC = pinglab.ping_classifier(n_in=100, n_e=20, n_i=5, n_out=3)


def test_repr_is_one_line_with_weight_counts():
    expected = "<TorchModel: fused engine, float32 on cpu, 2,260 weights (2,060 trainable)>"
    assert repr(pinglab.compile(SPEC)) == expected
    assert repr(pinglab.compile(SPEC, "brian2")) == "<Brian2Model: numpy target, 2,260 weights>"


def test_repr_works_on_a_device_that_cannot_run_the_engine():
    assert "fused engine, float32 on meta" in repr(pinglab.compile(SPEC, engine="fused").to("meta"))


@pytest.mark.parametrize("backend", ["torch", "brian2"])
def test_notebook_table_shows_shape_mean_and_maximum(backend):
    spec = SPEC.with_projection("w_ie", connectivity=pinglab.FixedProbability(probability=0))
    model = pinglab.compile(spec, backend, weights={"w_out": np.tile([0, 0.25, 0.5], (20, 1))})
    html = "".join(model._repr_html_().split())
    assert "<td>w_out</td><td>e</td><td>out</td><td>20×3</td><td>0.25</td><td>0.5</td>" in html
    assert "<td>w_ie</td><td>i</td><td>e</td><td>0</td><td></td><td></td>" in html
