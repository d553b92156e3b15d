import numpy as np
import pytest

import pinglab
from pinglab import InputError, draw_weights


def test_the_presets_weights_have_the_studys_distributions():
    weights = draw_weights(pinglab.ping_classifier())
    assert (weights["w_in"] == 0).mean() == pytest.approx(0.95, abs=0.002)
    for name, total_us in {"w_in": 0.9, "w_ei": 1, "w_ie": 2}.items():
        assert weights[name].sum(0).mean() == pytest.approx(total_us, rel=0.02)
        positive = weights[name][weights[name] > 0]
        assert positive.std() / positive.mean() == pytest.approx(0.1, rel=0.02)
    assert np.median(weights["w_out"]) == pytest.approx(1.12, abs=0.04)
    assert weights["w_out"].min() == 0


def test_loop_off_and_loop_on_share_their_common_weights():
    on, off = (draw_weights(pinglab.ping_classifier(loop_strength=s), 7) for s in (1, 0))
    assert list(off) == ["w_in", "w_out"]
    for name in off:
        np.testing.assert_array_equal(on[name], off[name])
    assert (draw_weights(pinglab.ping_classifier(), 8)["w_out"] != on["w_out"]).any()


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"w_inn": np.ones((2, 3))}, "did you mean 'w_in'"),
        ({"w_in": np.ones((3, 2))}, "rows are presynaptic"),
        ({"w_in": [[1, 1, 1], [1, np.nan, 1]]}, r"\[1, 1\] = nan"),
        ({"w_in": -np.ones((2, 3))}, "must be 0 or more"),
        ({"w_in": "weights.npy"}, "real numbers"),
        ([np.ones((2, 3))], "must be a mapping"),
    ],
)
def test_bad_weights_are_refused(given, message):
    with pytest.raises(InputError, match=message):
        draw_weights(pinglab.ping_classifier(n_in=2, n_e=3), given=given)


def test_a_torch_models_weights_are_accepted():
    spec = pinglab.ping_classifier(n_in=2, n_e=3, n_i=2)
    model = pinglab.compile(spec, engine="eager", seed=1)
    np.testing.assert_equal(draw_weights(spec, given=model.weights), model.numpy_weights())
    field = pinglab.meanfield.MeanField.from_spec(spec, weights=model.weights)
    assert field.coupling_ei_us == pytest.approx(model.numpy_weights()["w_ei"].sum(0).mean())


def test_weights_too_large_for_memory_are_refused_beforehand():
    with pytest.raises(InputError, match=r"would take about .* GB"):
        draw_weights(pinglab.ping_classifier(n_e=10**7, n_i=10**7))


def test_a_wrong_count_of_sparse_weights_is_refused():
    spec = pinglab.ping_classifier(n_in=3, n_e=3).with_projection("w_in", connectivity="one_to_one")
    with pytest.raises(InputError, match=r"needs \[3\]; give one weight for each synapse"):
        draw_weights(spec, given={"w_in": np.ones(4)})
