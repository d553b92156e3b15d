"""Faults seen in other simulators, each tested on every backend that could have it.

Resuming, downloads, the encoder and bad values are tested with their modules.
"""

import gc
import math
import os
import random
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path

import numpy as np
import pytest
import torch
from general_graph import (
    FLOAT64_BACKENDS,
    RECORD_ALL,
    assert_same,
    build_general_spec,
    build_varied_spec,
    collect_arrays,
    make_input,
)

import pinglab
from pinglab.backends.torch.eager import engine as eager
from pinglab.backends.torch.fused import engine as fused
from pinglab.backends.torch.fused.cpu import backward, forward, spike_log

every_backend = pytest.mark.parametrize("backend", FLOAT64_BACKENDS.values(), ids=FLOAT64_BACKENDS)


def build_one_cell_spec(dt_ms, weight_us):
    spec = pinglab.ping_classifier(n_in=1, n_e=1, n_i=1, n_out=1, dt_ms=dt_ms, loop_strength=0)
    return spec.with_projection("w_in", init=pinglab.Constant(value=weight_us))


@every_backend
@pytest.mark.parametrize(
    ("dt_ms", "interval"), [(0.05, 24), (0.1, 12), (0.2, 6), (0.3, 4), (0.6, 2)]
)
def test_a_saturated_cell_fires_at_exactly_its_refractory_period(backend, dt_ms, interval):
    result = pinglab.compile(build_one_cell_spec(dt_ms, 50), **backend)(
        np.ones((100, 1, 1)), "spikes"
    )
    assert result.spikes["e"].steps.tolist() == list(range(0, 100, interval))


@every_backend
def test_input_accumulates_during_refractory_period(backend):
    result = pinglab.compile(build_one_cell_spec(0.1, 0.5), **backend)(
        np.ones((80, 1, 1)), "conductance"
    ).numpy()
    assert result.counts["e"].item() >= 3
    decay = math.exp(-0.1 / 2)
    closed_form_us = 0.5 * (1 - decay ** np.arange(1, 81)) / (1 - decay)
    np.testing.assert_allclose(result.conductance["e"]["ampa"].ravel(), closed_form_us, 0, 1e-12)


@every_backend
def test_no_state_leaks_between_presentations(backend):
    spec = build_general_spec()
    model = pinglab.compile(spec, **backend)
    a, b = (make_input(spec, batch=1, duration_ms=12, seed=seed) for seed in (0, 1))
    first, other, again = (model(x, RECORD_ALL) for x in (a, b, a))
    assert first.spikes["e"] != other.spikes["e"]
    assert_same(first, again, atol=0)
    batched = model(pinglab.Spikes.join_presentations([a, b, a]), "spikes").spikes["e"]
    assert batched.take_presentations(2, 3) == batched.take_presentations(0, 1) == first.spikes["e"]


@every_backend
def test_split_run_equals_unsplit_run(backend):
    spec = build_varied_spec()
    model, x = pinglab.compile(spec, **backend), make_input(spec, duration_ms=20)
    unsplit, state = model(x, "voltage").numpy(), None
    for start, stop in [(0, 41), (41, 43), (43, 100)]:
        chunk = model(x.take_steps(start, stop), "voltage", state)
        state = chunk.state
        for name, voltage in chunk.numpy().voltage.items():
            np.testing.assert_allclose(voltage, unsplit.voltage[name][start:stop], 0, 1e-9)


SIMULATE = """
import sys, pinglab
from general_graph import FLOAT64_BACKENDS, make_input, build_general_spec
spec, seed = build_general_spec(), int(sys.argv[1])
for name in ("fused", "brian2"):
    model = pinglab.compile(spec, seed=seed, **FLOAT64_BACKENDS[name])
    print(model(make_input(spec)).numpy().logits.tolist())
"""


def test_concurrent_processes_equal_their_serial_results(tmp_path, monkeypatch, capsys):
    # They share a working directory and an empty kernel cache, so both compile and write at once.
    support = str(Path(__file__).parents[1] / "support")
    environment = os.environ | {"NUMBA_CACHE_DIR": str(tmp_path), "PYTHONPATH": support}
    processes = {
        seed: subprocess.Popen(
            [sys.executable, "-c", SIMULATE, seed],
            cwd=tmp_path,
            env=environment,
            stdout=subprocess.PIPE,
            text=True,
        )
        for seed in "12"
    }
    printed = {seed: process.communicate()[0] for seed, process in processes.items()}
    assert printed["1"] != printed["2"]
    for seed in printed:
        monkeypatch.setattr(sys, "argv", ["", seed])
        exec(SIMULATE, {})
        assert capsys.readouterr().out == printed[seed]

    count_compiles = "print(sum(forward.run_forward.stats.cache_misses.values()))"
    cached_program = (
        f"{SIMULATE}\nfrom pinglab.backends.torch.fused.cpu import forward\n{count_compiles}"
    )
    output = subprocess.check_output(
        [sys.executable, "-c", cached_program, "1"], cwd=tmp_path, env=environment, text=True
    )
    assert output == printed["1"] + "0\n"


@pytest.mark.parametrize(
    ("options", "dtype"),
    [(options, np.float64) for options in FLOAT64_BACKENDS.values()]
    + [({"engine": engine}, np.float32) for engine in ("eager", "fused")],
)
def test_every_output_has_the_requested_dtype(options, dtype):
    spec = build_general_spec()
    result = pinglab.compile(spec, **options)(make_input(spec, duration_ms=4), RECORD_ALL).numpy()
    arrays = collect_arrays(result) | result.state.arrays()
    counted = ("spikes", "recent_spikes", "refractory_steps")
    assert {array.dtype for name, array in arrays.items() if not name.startswith(counted)} == {
        np.dtype(dtype)
    }


@every_backend
def test_models_and_results_are_freed(backend):
    spec = build_general_spec()
    model = pinglab.compile(spec, **backend)
    result = model(make_input(spec, duration_ms=4), RECORD_ALL)
    references = [weakref.ref(value) for value in (model, result.logits, model.weights["eye_e"])]
    del model, result
    gc.collect()
    assert [reference() for reference in references] == [None] * 3


def test_memory_is_flat_over_many_batches():
    spec = build_general_spec()
    model, x = pinglab.compile(spec), make_input(spec, batch=16, duration_ms=100)

    def measure_allocated_bytes(n_batches):
        for _ in range(n_batches):
            model(x).logits.sum().backward()
        return tracemalloc.get_traced_memory()[0]

    measure_allocated_bytes(1)
    # Without the collector, a reference cycle would show as well. A batch allocates about 1 MB.
    gc.disable()
    tracemalloc.start()
    try:
        first = measure_allocated_bytes(2)
        assert measure_allocated_bytes(20) - first < 500_000
    finally:
        tracemalloc.stop()
        gc.enable()


@pytest.mark.parametrize(
    ("requested", "expected"), [("auto", "fused"), ("fused", "fused"), ("eager", "eager")]
)
def test_the_engine_named_in_the_result_is_the_one_that_ran(requested, expected, monkeypatch):
    monkeypatch.delattr(eager if expected == "fused" else fused, "run")
    spec = build_general_spec()
    assert pinglab.compile(spec, engine=requested)(make_input(spec)).engine == expected


def test_a_new_spec_length_or_batch_compiles_nothing():
    kernels = forward.run_forward, backward.run_backward, spike_log.read_events
    specs = (
        build_varied_spec(),
        build_general_spec(5, 130),
        build_one_cell_spec(0.1, 1),
        pinglab.ping_classifier(),
    )
    for spec, batch, duration_ms in zip(specs, (1, 14, 2, 3), (3, 0.2, 41, 7), strict=True):
        for dtype in torch.float32, torch.float64:
            model, x = pinglab.compile(spec, dtype=dtype), make_input(spec, batch, duration_ms)
            model(x, RECORD_ALL).logits.sum().backward()
            with torch.no_grad():
                model(x.dense())
    assert [len(kernel.signatures) for kernel in kernels] == [2, 2, 1]


CHANGES = {
    ("receptor", "gaba"): {"tau_ms": 5, "reversal_mv": -75},
    ("population", "e"): {
        "capacitance_nf": 0.9,
        "leak_us": 0.06,
        "leak_reversal_mv": -64,
        "threshold_mv": -51,
        "reset_mv": -61,
        "refractory_ms": 1.4,
        "initial_mv": -60,
        "tonic_us": {"ampa": 0.01},
        "current_na": 0.1,
        "adaptation_us": {"gaba": 0.1},
        "initial_us": {"ampa": 0.1},
    },
    ("population", "votes"): {"tau_ms": 2, "threshold": 0.6, "readout": "mean", "size": 4},
    ("projection", "autapse"): {
        "source": "ear",
        "target": "passive",
        "receptor": "nmda",
        "connectivity": "all_to_all",
        "delay_ms": 0.2,
        "init": pinglab.Uniform(low=0.1, high=2),
    },
}


def test_the_changes_cover_every_field():
    spec = build_general_spec()
    tested_elsewhere = {"name", "kind", "size", "trainable"}
    for (kind, name), changes in CHANGES.items():
        assert type(getattr(spec, kind)(name)).model_fields.keys() <= {*changes, *tested_elsewhere}


@every_backend
def test_every_spec_field_changes_the_result(backend):
    def simulate(spec):
        x = make_input(build_general_spec(8, 3), batch=1, duration_ms=10, rate_hz=400).dense()
        result = pinglab.compile(spec, **backend)(x, "voltage").numpy()
        return [array.tolist() for array in (result.logits, *result.voltage.values())]

    spec = build_general_spec(8, 3)
    before = simulate(spec)
    assert simulate(spec) == before
    assert simulate(spec.replace(dt_ms=0.1)) != before
    for (kind, name), changes in CHANGES.items():
        for field, value in changes.items():
            assert simulate(getattr(spec, f"with_{kind}")(name, **{field: value})) != before, field


@pytest.mark.parametrize("engine", ["eager", "fused"])
def test_every_gradient_field_changes_the_gradient(engine):
    def compute_gradient(spec):
        model = pinglab.compile(spec, engine=engine)
        model(make_input(spec)).logits.sum().backward()
        return model.weights["eye_e"].grad

    spec = build_general_spec()
    assert compute_gradient(spec.with_projection("eye_e", trainable=False)) is None
    for change in {"damping": 60}, {"surrogate_slope": 3}:
        assert not torch.allclose(
            compute_gradient(spec.replace(**change)), compute_gradient(spec), rtol=1e-3
        )


@every_backend
def test_global_generators_are_untouched(backend):
    def get_generator_states():
        legacy = np.random.get_state()  # noqa: NPY002
        return torch.get_rng_state().tolist(), legacy[1].tolist(), legacy[2:], random.getstate()

    before, spec = get_generator_states(), build_general_spec()
    pinglab.compile(spec, **backend)(make_input(spec, duration_ms=2))
    assert get_generator_states() == before


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"backend": "brain2"}, "did you mean 'brian2'"),
        ({"engine": "Fused"}, "did you mean 'fused'"),
        ({"dtype": torch.int32}, "dtype = 'int32'"),
        ({"device": "gpu"}, "device = 'gpu'"),
        ({"seed": -1}, "seed = -1"),
        ({"backend": "brian2", "engine": "fused"}, "needs backend='torch'"),
        ({"backend": "brian2", "dtype": torch.float32}, "needs backend='torch'"),
    ],
)
def test_options_are_never_ignored(options, message):
    with pytest.raises(pinglab.InputError, match=message):
        pinglab.compile(build_general_spec(), **options)
