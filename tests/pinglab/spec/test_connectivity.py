import numpy as np
import pytest
import torch
from general_graph import RECORD_ALL, assert_same, build_general_spec, build_varied_spec, make_input
from scipy import sparse

import pinglab
from pinglab import Edges, FixedInDegree, FixedProbability, Given, InputError, Projection


def build_recurrent_matrix(connectivity, size=400, **changes):
    spec = (
        build_general_spec(size)
        .with_projection("e_e", connectivity=connectivity)
        .replace(**changes)
    )
    pattern = spec.pattern(spec.projection("e_e"))
    return pattern.matrix(np.ones(len(pattern))).toarray()


def test_fixed_probability_has_its_density_and_binomial_degrees():
    matrix = build_recurrent_matrix(FixedProbability(probability=0.1))
    assert matrix.max() == 1
    assert matrix.mean() == pytest.approx(0.1, rel=0.03)
    for axis in 0, 1:
        assert matrix.sum(axis).var() == pytest.approx(400 * 0.1 * 0.9, rel=0.25)


def test_fixed_in_degree_is_exact_and_uniform_over_sources():
    matrix = build_recurrent_matrix(FixedInDegree(in_degree=100))
    assert matrix.max() == 1
    assert (matrix.sum(0) == 100).all()
    assert abs(matrix.sum(1) - 100).max() < 5 * np.sqrt(100 * 0.75)


@pytest.mark.parametrize("kind", [FixedProbability(probability=0.5), FixedInDegree(in_degree=200)])
def test_self_connections_are_excluded_by_default(kind):
    assert build_recurrent_matrix(kind).trace() == 0
    assert build_recurrent_matrix(kind.replace(self_connections=True)).trace() > 150


def test_the_structure_seed_draws_patterns_and_cells():
    kind = FixedProbability(probability=0.1)
    assert (build_recurrent_matrix(kind) == build_recurrent_matrix(kind)).all()
    assert (build_recurrent_matrix(kind) != build_recurrent_matrix(kind, structure_seed=1)).any()
    spec = build_varied_spec(4000)
    cells = spec.cells("e")
    assert (cells.threshold_mv.mean(), cells.threshold_mv.std()) == pytest.approx(
        (-50, 1), abs=0.05
    )
    assert abs(np.corrcoef(cells.threshold_mv, cells.leak_us)[0, 1]) < 0.05
    assert set(cells.refractory_steps) == set(range(1, 11))
    assert (spec.replace(structure_seed=1).cells("e").leak_us != cells.leak_us).all()


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_sparse_synapses_equal_the_dense_matrix_with_zeros(engine):
    spec = build_varied_spec()
    model = pinglab.compile(spec, engine=engine, dtype=torch.float64)
    patterns = {p.name: spec.pattern(p) for p in spec.projections if p.connectivity != "all_to_all"}
    weights = model.numpy_weights()
    weights |= {name: p.matrix(weights[name]).toarray() for name, p in patterns.items()}
    all_to_all = [p.replace(connectivity="all_to_all") for p in spec.projections]
    dense = pinglab.compile(
        spec.replace(projections=all_to_all), engine=engine, weights=weights, dtype=torch.float64
    )
    results = model(make_input(spec), RECORD_ALL), dense(make_input(spec), RECORD_ALL)
    assert_same(*results)
    for result in results:
        (result.logits.sum() + result.voltage["passive"].mean()).backward()
    for name, pattern in patterns.items():
        expected = dense.weights[name].grad[pattern.sources.tolist(), pattern.targets.tolist()]
        torch.testing.assert_close(model.weights[name].grad, expected, rtol=1e-9, atol=1e-12)


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_a_projection_without_synapses_trains(engine):
    spec = build_general_spec().with_projection("e_e", connectivity=FixedProbability(probability=0))
    model = pinglab.compile(spec, engine=engine)
    model(make_input(spec)).logits.sum().backward()
    assert model.weights["eye_e"].grad.any()


@pytest.mark.parametrize("matrix_type", [np.array, sparse.csc_array, sparse.coo_matrix])
def test_from_matrix_preserves_pattern_and_weights(matrix_type):
    matrix = np.zeros((9, 67))
    matrix[[8, 0, 0], [1, 66, 2]] = 0.1, 0.2, 0.3
    projection = Projection.from_matrix(
        matrix_type(matrix), name="w", source="eye", target="e", receptor="ampa"
    )
    spec = build_general_spec().replace(projections=[projection])
    weights = pinglab.draw_weights(spec)["w"]
    assert weights.shape == (3,)
    np.testing.assert_array_equal(spec.pattern(projection).matrix(weights).toarray(), matrix)


def test_a_million_cell_pattern_needs_no_dense_matrix():
    cells = pinglab.ConductanceLIF(name="e", size=10**6, current_na=20)
    spec = build_general_spec()
    loop = spec.projection("e_e").replace(connectivity=FixedProbability(probability=1e-6))
    model = pinglab.compile(spec.replace(populations=[cells], projections=[loop]))
    with torch.no_grad():
        result = model(pinglab.silence(3, spec.dt_ms))
    assert result.state.conductance_us["e"]["nmda"].count_nonzero() == pytest.approx(
        632_000, rel=0.01
    )


@pytest.mark.parametrize(
    ("make_changes", "message"),
    [
        (lambda: {"connectivity": FixedProbability(probability=2)}, "probability = 2"),
        (lambda: {"connectivity": FixedInDegree(in_degree=67)}, "'e_e': in_degree = 67.*most 66"),
        (lambda: {"connectivity": Edges(sources=[0, 67], targets=[1, 1])}, r"sources\[1\] = 67"),
        (lambda: {"connectivity": Edges(sources=[0], targets=[-1])}, "targets.*-1"),
        (lambda: {"connectivity": Edges(sources=[0.5], targets=[1])}, "a cell index"),
        (lambda: {"connectivity": Edges(sources=[2**32], targets=[1])}, "a cell index"),
        (lambda: {"connectivity": Edges(sources=[0], targets=[1, 2])}, "one of each"),
        (lambda: {"connectivity": Edges(sources=[3, 3], targets=[1, 1])}, "3 → 1 is listed twice"),
        (lambda: {"init": Given(values=[1, 2])}, "one for each of its 4489"),
        (lambda: {"init": Given(values=[np.nan])}, "must be finite"),
        (lambda: {"init": Given(values="weights.csv")}, "a list of numbers"),
        (lambda: {"connectivity": np.eye(67)}, "from_matrix"),
    ],
)
def test_bad_connectivity_is_refused(make_changes, message):
    with pytest.raises(InputError, match=message):
        build_general_spec().with_projection("e_e", **make_changes())


def test_a_transposed_matrix_of_weights_is_refused():
    matrix = np.random.default_rng(0).random((9, 67))
    spec = build_general_spec().with_projection("eye_e", init=Given(values=matrix))
    np.testing.assert_array_equal(pinglab.draw_weights(spec)["eye_e"], matrix)
    assert spec == spec.with_projection("eye_e", init=Given(values=matrix.ravel()))
    with pytest.raises(InputError, match=r"shape \[67, 9\].*\[9, 67\]"):
        spec.with_projection("eye_e", init=Given(values=matrix.T))


def test_variants_of_a_spec_share_its_patterns():
    spec = build_varied_spec()
    loop = spec.projection("e_e")
    assert spec.with_receptor("gaba", tau_ms=9).pattern(loop) is spec.pattern(loop)
    assert spec.replace(structure_seed=4).pattern(loop) is not spec.pattern(loop)


def test_a_second_thread_does_not_replace_the_cached_grouping():
    spec = build_varied_spec()
    pattern = spec.pattern(spec.projection("e_votes"))
    first = pattern.by_source
    assert type(pattern).by_source.func(pattern) is first


def test_eager_saves_no_tensor_per_synapse_and_step():
    spec = build_general_spec(300).with_projection(
        "e_e", connectivity=FixedProbability(probability=1)
    )
    model = pinglab.compile(spec, engine="eager", dtype=torch.float64)
    large_tensors = {}

    def record_large_tensor(tensor):
        if tensor.numel() >= 300 * 299:
            large_tensors[tensor.data_ptr()] = tensor
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record_large_tensor, lambda tensor: tensor):
        model(make_input(spec, batch=1, duration_ms=4))
    assert 0 < len(large_tensors) <= 2


def test_a_models_spec_cannot_be_replaced():
    model = pinglab.compile(build_varied_spec())
    with pytest.raises(InputError, match="compile"):
        model.spec = model.spec.with_population("eye", size=900)


def test_a_transposed_matrix_is_refused_even_if_its_entries_fit():
    projection = Projection.from_matrix(
        np.eye(67, 9), name="w", source="eye", target="e", receptor="ampa"
    )
    with pytest.raises(InputError, match="rows are presynaptic"):
        build_general_spec().replace(projections=[projection])


def test_a_state_dict_loads_only_with_the_same_patterns():
    spec = build_general_spec().with_projection("e_e", connectivity=FixedInDegree(in_degree=5))
    saved = pinglab.compile(spec, seed=1).state_dict()
    pinglab.compile(spec).load_state_dict(saved)
    with pytest.raises(InputError, match="other sparse patterns"):
        pinglab.compile(spec.replace(structure_seed=1)).load_state_dict(saved)
