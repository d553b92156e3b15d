import pytest

from pinglab import Constant, Edges, FixedInDegree, InputError, draw_weights, ping_classifier
from pinglab.overrides import override, parse_settings, select_unchanged_weights

SPEC = ping_classifier()


@pytest.mark.parametrize(
    ("text", "values"),
    [
        ("0.05, 1e-1,2", [0.05, 0.1, 2]),
        (".5,True,none,rank-one", [0.5, True, None, "rank-one"]),
        ("[1,2],[3]", [[1, 2], [3]]),
        ("{kind='constant',value=1}", [{"kind": "constant", "value": 1}]),
    ],
)
def test_values_are_toml_or_bare_words(text, values):
    assert parse_settings([f"key={text}"]) == {"key": values}


def test_fields_change_at_any_depth_and_together():
    changes = {
        "dt_ms": 0.5,  # Alone, this would not divide the refractory periods.
        "populations.e.refractory_ms": 1,
        "populations.i.refractory_ms": 0.5,
        "populations.e.tonic_us.ampa": 0.02,
        "projections.w_ei.init.value": 3,
        "projections.w_ei.init": Constant(value=1),
    }
    assert override(SPEC, changes) == (
        SPEC.with_population("e", refractory_ms=1, tonic_us={"ampa": 0.02})
        .with_population("i", refractory_ms=0.5)
        .with_projection("w_ei", init=Constant(value=3))
        .replace(dt_ms=0.5)
    )


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dt_ms", "KEY=VALUE"),
        ("dt_ms=[1,", "not TOML"),
        ("dt_ms.x=1", "has no field 'x'"),
        ("population.e.size=1", "did you mean 'populations'"),
        ("populations.E.size=1", "did you mean 'e'"),
        ("populations.e.leak=1", "did you mean 'leak_us'"),
        ("populations.e.leak_us=-1", "leak_us = -1"),
        ("projections.w_ie.init.man=1", "did you mean 'mean'"),
    ],
)
def test_invalid_overrides_are_refused(text, message):
    with pytest.raises(InputError, match=message):
        override(SPEC, {key: values[0] for key, values in parse_settings([text]).items()})


def test_weights_are_dropped_when_their_synapses_change():
    spec = ping_classifier(12, 8, 4, 3)
    spec = spec.with_projection("w_ie", connectivity=FixedInDegree(in_degree=2))
    spec = spec.with_projection("w_ei", connectivity=Edges(sources=[0], targets=[1]))
    weights = draw_weights(spec)

    def find_dropped(changes):
        return (
            weights.keys() - select_unchanged_weights(weights, spec, override(spec, changes)).keys()
        )

    # w_ie has as many synapses as before, but from other cells.
    assert (
        find_dropped({"populations.i.size": 6}) == find_dropped({"structure_seed": 1}) == {"w_ie"}
    )
    assert find_dropped({"populations.out.size": 4}) == {"w_out"}
