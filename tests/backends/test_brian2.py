import gc
import shutil
import subprocess
import sys
import weakref
from pathlib import Path

import brian2
import numpy as np
import pytest
import torch
from brian2.codegen.runtime.cython_rt import extension_manager
from snnlab_cases import CASES, load_case

import pinglab
from pinglab.backends.brian2 import Brian2Model
from pinglab.backends.brian2 import model as model_module
from pinglab.backends.brian2 import preferences as preferences_module
from pinglab.interventions import Delete, Insert
from pinglab.validation import RECORD, compare_results
from pinglab.validation.cases import build_general_graph

GRAPH = build_general_graph()
PERTURBED = Delete("e", probability=0.3), Insert("e", rate_hz=50), Insert("i", rate_hz=50)


def make_stimulus(spec, batch=3, duration_ms=30):
    return pinglab.poisson(np.ones((batch, spec.n_channels)), 100, duration_ms, spec.dt_ms)


def compile_eager(spec):
    return pinglab.compile(spec, engine="eager", dtype="float64")


@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_matches_snnlab(path):
    spec, weights, case = load_case(path)
    result = pinglab.compile(spec, "brian2", weights=weights)(case["input_spikes"], "spikes")
    assert result.engine == "brian2"
    for name in ("e", "i", "out"):
        np.testing.assert_array_equal(result.spikes[name].dense(), case[f"spikes_{name}"])
    np.testing.assert_allclose(result.logits, case["logits"], rtol=1e-12)


def test_states_pass_between_backends_with_pending_spikes():
    x, models = make_stimulus(GRAPH), [pinglab.compile(GRAPH, "brian2"), compile_eager(GRAPH)]
    states, has_refractory, has_pending = [None, None], False, False
    # The second chunk is shorter than the longest delay.
    for start, stop in [(0, 60), (60, 62), (62, 150)]:
        chunk = x.take_steps(start, stop)
        results = [model(chunk, RECORD, state) for model, state in zip(models, states, strict=True)]
        compare_results(GRAPH, *results).require()
        states = [results[1].state, results[0].state]
        has_refractory |= (states[1].refractory_steps["e"] > 1).any()
        has_pending |= all(history.any() for history in states[1].recent_spikes.values())
    assert has_refractory and has_pending


def test_a_batch_too_large_for_one_run_is_split(monkeypatch):
    model, x = pinglab.compile(GRAPH, "brian2"), make_stimulus(GRAPH)
    monkeypatch.setattr(
        Brian2Model, "_count_elements", lambda *_: model_module._MAX_ELEMENTS_PER_RUN // 2
    )
    call = {
        "state": compile_eager(GRAPH)(x).state,
        "interventions": PERTURBED,
        "first_presentation": 5,
    }
    compare_results(
        GRAPH, model(x, RECORD, **call), compile_eager(GRAPH)(x, RECORD, **call)
    ).require()


@pytest.mark.parametrize("probability", [0.5, 1])
def test_a_relay_alters_what_is_sent_only_while_the_input_lasts(probability):
    x, deletion = make_stimulus(GRAPH, batch=1), Delete("e", probability=probability)
    circuit = pinglab.compile(GRAPH, "brian2").build(x, interventions=deletion)
    monitor = brian2.SpikeMonitor(circuit.groups["e"], codeobj_class=brian2.NumpyCodeObject)
    circuit.network.add(monitor)
    circuit.run()
    fired, sent = monitor.num_spikes, circuit.spikes("e").n_spikes
    circuit.groups["e"].namespace["g_ampa_tonic"] = 1 * brian2.uS
    circuit.network.run(5 * brian2.ms)
    assert sent < fired < monitor.num_spikes
    assert circuit.spikes("e").n_spikes - sent == monitor.num_spikes - fired


def test_names_that_brian2_reserves_are_usable():
    receptors = ["ms", "leak", "pre", "x_post", "t_"]
    spec = pinglab.Spec(
        receptors=[pinglab.Receptor(name=name, tau_ms=2, reversal_mv=0) for name in receptors],
        populations=[
            pinglab.Input(name="dt", size=2),
            pinglab.ConductanceLIF(name="N", size=2, tonic_us={"leak": 0.01}),
            pinglab.ConductanceLIF(name="N_stateupdater", size=1),
        ],
        projections=[
            pinglab.Projection(
                name=name, source="dt", target="N", receptor=name, init=pinglab.Uniform(high=0.3)
            )
            for name in receptors
        ],
    )
    x = make_stimulus(spec)
    result = pinglab.compile(spec, "brian2")(x, RECORD)
    assert result.counts["N"].any()
    compare_results(spec, result, compile_eager(spec)(x, RECORD)).require()


def test_built_circuit_continues_in_brian2():
    x = make_stimulus(GRAPH, batch=1)
    circuit = pinglab.compile(GRAPH, "brian2").build(x)
    circuit.run()
    before = circuit.spikes("e")
    assert before.n_spikes and before == compile_eager(GRAPH)(x, "spikes").numpy().spikes["e"]

    circuit.synapses["i_e_gaba"].w = 0 * brian2.uS
    circuit.groups["e"].namespace["g_ampa_tonic"] = 1 * brian2.uS
    circuit.network.run(10 * brian2.ms)
    assert circuit.spikes("e").take_steps(x.n_steps, x.n_steps + 50).counts().all()


def test_call_needs_no_compiler_and_preserves_global_state(monkeypatch):
    monkeypatch.setattr(brian2.CythonCodeObject, "__init__", lambda *_, **__: pytest.fail("built"))

    def get_global_state():
        numpy_state = np.random.get_state()  # noqa: NPY002
        return [
            dict(brian2.prefs),
            brian2.get_device(),
            (float(brian2.defaultclock.dt), float(brian2.defaultclock.t[:])),
            (numpy_state[1].tolist(), numpy_state[2]),
            torch.get_rng_state().tolist(),
        ]

    before = get_global_state()
    model = pinglab.compile(GRAPH, "brian2")
    model(make_stimulus(GRAPH))
    assert get_global_state() == before
    circuit = weakref.ref(model.build(make_stimulus(GRAPH)).network)
    gc.collect()
    assert circuit() is None


USER_PREFERENCES = {
    "core.default_float_dtype": np.float32,
    "core.default_integer_dtype": np.int8,
    "core.network.default_schedule": ["start", "synapses", "groups", "thresholds", "resets", "end"],
    "legacy.refractory_timing": True,
    "codegen.target": "cython",
    "codegen.string_expression_target": "cython",
    "codegen.loop_invariant_optimisations": False,
    "codegen.runtime.numpy.discard_units": True,
    "codegen.cpp.extra_compile_args": ["-Ofast"],
}


@pytest.fixture
def set_user_preferences(monkeypatch):
    def set_preferences():
        for name, value in USER_PREFERENCES.items():
            monkeypatch.setitem(brian2.prefs, name, value)
        brian2.defaultclock.dt = 0.7 * brian2.ms

    original_dt_s = float(brian2.defaultclock.dt)
    yield set_preferences
    brian2.defaultclock.dt = original_dt_s * brian2.second


def test_user_preferences_neither_change_the_result_nor_are_changed(
    set_user_preferences, monkeypatch
):
    monkeypatch.setattr(brian2.CythonCodeObject, "__init__", lambda *_, **__: pytest.fail("built"))
    model, x = pinglab.compile(GRAPH, "brian2"), make_stimulus(GRAPH)
    expected = model(x, RECORD, interventions=PERTURBED)
    set_user_preferences()
    preferences = dict(brian2.prefs)

    actual = model(x, RECORD, interventions=PERTURBED)
    circuit = model.build(x, interventions=PERTURBED)
    circuit.run()

    assert actual.spikes == expected.spikes and circuit.spikes("e") == expected.spikes["e"]
    np.testing.assert_equal(actual.voltage, expected.voltage)
    np.testing.assert_equal(actual.conductance, expected.conductance)
    assert dict(brian2.prefs) == preferences
    assert brian2.defaultclock.dt == 0.7 * brian2.ms


@pytest.mark.parametrize("is_writable", [True, False])
def test_cython_gets_strict_flags_and_a_writable_cache(
    is_writable, set_user_preferences, monkeypatch, tmp_path
):
    # No directory can be created under a regular file, even by root.
    (tmp_path / "file").touch()
    monkeypatch.setattr(preferences_module, "base_cython_cache_dir", lambda: str(tmp_path / "file"))
    monkeypatch.setenv("CYTHON_CACHE_DIR", "")  # Registers the variable for restoration.
    monkeypatch.delenv("CYTHON_CACHE_DIR")
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path if is_writable else tmp_path / "file"))
    set_user_preferences()
    preferences = dict(brian2.prefs)

    def check_compilation(*_, extra_compile_args, **__):
        cache_directory = Path(extension_manager.get_cython_cache_dir())
        cache_directory.mkdir(parents=True, exist_ok=True)
        assert cache_directory.is_relative_to(tmp_path) == is_writable
        assert "-O3" in extra_compile_args
        assert not {"-Ofast", "-ffast-math"} & set(extra_compile_args)
        raise KeyboardInterrupt  # Compiling every code object takes minutes.

    monkeypatch.setattr(
        extension_manager.CythonExtensionManager, "create_extension", check_compilation
    )
    with pytest.raises(KeyboardInterrupt):
        Brian2Model(GRAPH, {}, target="cython")(make_stimulus(GRAPH))
    assert dict(brian2.prefs) == preferences


def test_an_interrupted_run_gives_no_result(monkeypatch):
    run = model_module.Circuit.run

    def run_interrupted(circuit):
        circuit.network.add(brian2.NetworkOperation(lambda: brian2.stop(), clock=circuit.clock))
        run(circuit)

    monkeypatch.setattr(model_module.Circuit, "run", run_interrupted)
    with pytest.raises(KeyboardInterrupt):
        pinglab.compile(GRAPH, "brian2")(make_stimulus(GRAPH))


def test_cpp_standalone_matches_the_eager_engine(tmp_path):
    assert shutil.which("g++") and shutil.which("make"), "this test requires g++ and make on PATH"
    spec = pinglab.ping_classifier(20, 8, 2, 2)
    model, x = pinglab.compile(spec, "brian2"), make_stimulus(spec, batch=2)
    brian2.set_device("cpp_standalone", build_on_run=False)
    try:
        with pytest.raises(pinglab.InputError, match=r"model\.build"):
            model(x)
        circuit = model.build(x, interventions=PERTURBED)
        circuit.run()
        with pytest.MonkeyPatch.context() as patch:
            patch.setitem(brian2.prefs, "codegen.cpp.extra_compile_args", ["-O0", "-w"])
            patch.setitem(brian2.prefs, "devices.cpp_standalone.extra_make_args_unix", [])
            brian2.device.build(str(tmp_path), with_output=False)
        expected = compile_eager(spec)(x, "spikes", interventions=PERTURBED).numpy().spikes["i"]
        assert expected.n_spikes and circuit.spikes("i") == expected
    finally:
        brian2.device.reinit()
        brian2.set_device("runtime")


def test_an_unknown_target_is_refused():
    with pytest.raises(pinglab.InputError, match="numpy, cython"):
        Brian2Model(GRAPH, {}, target="c++")


def test_threads_may_be_the_first_to_use_brian2():
    program = """
from concurrent.futures import ThreadPoolExecutor
import signal, sys
import numpy as np
import pinglab, torch

original_hooks = signal.signal, sys.excepthook
spec, x = pinglab.ping_classifier(20, 8, 2, 2), pinglab.poisson(np.ones((1, 20)), 400, 10)
def spikes(backend):
    return pinglab.compile(spec, backend)(x, "spikes").numpy().spikes["e"]
with ThreadPoolExecutor(2) as threads:
    first, second = threads.map(spikes, ["brian2"] * 2)
assert first.n_spikes and first == second == spikes("brian2")
assert (signal.signal, sys.excepthook) == original_hooks
"""
    subprocess.run([sys.executable, "-c", program], check=True)
