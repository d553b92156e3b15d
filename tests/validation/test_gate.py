import json
import subprocess
import sys

import injected_faults
import pytest
import torch

import pinglab
from pinglab.validation import ValidationFailure, gate, gating, save_reference

SPEC = pinglab.ping_classifier(20, 12, 4, 3, dt_ms=0.6)
# Prints the origin of each stage, and whether a reference simulator was imported.
SCRIPT = """
import json, sys, pinglab, pinglab.validation
spec = pinglab.ping_classifier(20, 12, 4, 3, dt_ms=0.6)
reference = sys.argv[1] if sys.argv[1:] else None
stages = pinglab.validation.gate(spec, engine="eager", reference=reference)["links"]
imported = "brian2" in sys.modules or "snntorch" in sys.modules
print(json.dumps([stages["reference"]["origin"], stages["engine"]["origin"], imported]))
"""


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def get_origins(spec=SPEC, **options):
    return [stage["origin"] for stage in gate(spec, **options)["links"].values()]


def start_script(*arguments):
    return subprocess.Popen([sys.executable, "-c", SCRIPT, *arguments], stdout=subprocess.PIPE)


def wait_for_output(process):
    output, _ = process.communicate()
    assert process.returncode == 0
    return json.loads(output)


def test_pass_is_recorded_and_cached_by_its_dependencies(monkeypatch):
    lines = []
    with torch.no_grad():
        record = gate(SPEC, progress=lines.append)
    assert json.loads(json.dumps(record, allow_nan=False)) == record
    first, second = record["links"].values()
    assert "Brian2" in lines[0] and "brian2" in first["key"]["versions"]
    assert (second["key"]["engine"], second["key"]["dtype"]) == ("fused", "float32")
    assert second["checks"][1]["measured"]["gradient"] > 0

    assert get_origins() == ["cache", "cache"]
    assert get_origins(dtype=torch.float64) == ["cache", "checked"]
    assert get_origins(engine="eager", dtype="float64") == ["cache", "first link"]
    assert get_origins(SPEC.replace(damping=80)) == ["checked", "checked"]
    version = gating.metadata.version
    monkeypatch.setattr(gating.metadata, "version", lambda n: version(n) + "1" * (n == "brian2"))
    assert get_origins() == ["checked", "cache"]
    monkeypatch.setattr(gating, "_get_device_name", lambda device: "another processor")
    assert get_origins() == ["cache", "checked"]
    monkeypatch.setattr(gating, "_get_source_digest", lambda: "edited")
    assert get_origins() == ["checked", "checked"]


def test_corrupt_or_unwritable_cache_causes_a_recheck(cache, monkeypatch):
    gate(SPEC)
    truncated, emptied = cache.glob("validation/*.json")
    truncated.write_bytes(truncated.read_bytes()[:100])
    emptied.write_text(json.dumps(json.loads(emptied.read_text()) | {"checks": []}))
    assert get_origins() == ["checked", "checked"]
    assert get_origins() == ["cache", "cache"]
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(truncated))
    assert get_origins() == ["checked", "checked"]


@pytest.mark.parametrize(
    ("inject", "check_name", "n_cached"),
    [
        (injected_faults.inject_into_both_engines, "eager float64 against Brian2", 0),
        (injected_faults.inject_into_fused_engine, "fused float32 against eager", 1),
    ],
)
def test_mismatch_is_refused_plotted_and_not_cached(
    cache, monkeypatch, inject, check_name, n_cached
):
    inject(monkeypatch, "refractory period + 1 step")
    with pytest.raises(ValidationFailure, match=f"{check_name}.*first differs at step") as raised:
        gate(SPEC)
    (plot,) = cache.rglob("*.png")
    assert str(plot) in str(raised.value)
    assert len(list(cache.rglob("*.json"))) == n_cached


def test_processes_share_the_cache_and_a_hit_does_not_import_brian2():
    for process in [start_script(), start_script()]:
        wait_for_output(process)
    assert wait_for_output(start_script()) == ["cache", "cache", False]


def test_reference_record_replaces_brian2(tmp_path, monkeypatch):
    path = tmp_path / "reference.json"
    save_reference(SPEC, path)
    monkeypatch.setenv("PINGLAB_CACHE_DIR", str(tmp_path / "elsewhere"))
    assert wait_for_output(start_script(str(path))) == ["reference", "checked", False]

    record = gate(SPEC, reference=path)
    (tmp_path / "validation.json").write_text(json.dumps(record))
    assert get_origins(reference=tmp_path) == ["reference", "cache"]

    with pytest.raises(pinglab.InputError, match="another spec"):
        gate(SPEC.replace(damping=80), reference=path)
    monkeypatch.setattr(gating, "_get_source_digest", lambda: "edited")
    with pytest.raises(pinglab.InputError, match="another version"):
        gate(SPEC, reference=path)
    failed = record["links"]["reference"] | {"passed": False}
    for content in ["", "3", "[]", json.dumps(failed), json.dumps(record["links"]["engine"])]:
        path.write_text(content)
        with pytest.raises(pinglab.InputError, match="is not a record"):
            gate(SPEC, reference=path)
    with pytest.raises(pinglab.InputError, match="cannot read"):
        gate(SPEC, reference=tmp_path / "missing.json")


def test_missing_brian2_error_suggests_a_record(monkeypatch):
    monkeypatch.setitem(sys.modules, "pinglab.backends.brian2", None)
    with pytest.raises(pinglab.PinglabError, match="--record FILE"):
        gate(SPEC)


def test_weights_that_silence_the_network_are_not_used_for_the_pass():
    weights = {"w_in": torch.full((20, 12), 1e-12)}
    assert all(gate(SPEC, weights=weights)["links"]["reference"]["spikes"].values())


def test_network_that_cannot_fire_fails():
    spec = SPEC.with_population("e", threshold_mv=50)
    with pytest.raises(ValidationFailure, match="no cell fired"):
        gate(spec)
    assert not pinglab.validate(spec).passed


def test_fault_only_in_large_batches_is_refused(monkeypatch):
    from pinglab.backends.torch.fused import cpu

    def compute_faulty_gradients(layout, request, *args, correct=cpu.compute_weight_gradients):
        return correct(layout, request, *args) * (1.01 if request.batch >= 96 else 1)

    monkeypatch.setattr(cpu, "compute_weight_gradients", compute_faulty_gradients)
    with pytest.raises(ValidationFailure, match="large batch"):
        gate(SPEC)


def test_trainable_projections_without_synapses_pass():
    no_synapses = {"connectivity": pinglab.FixedProbability(probability=0), "trainable": True}
    unconnected = SPEC.projection("w_out").replace(name="w_none", **no_synapses)
    spec = SPEC.with_projection("w_ie", **no_synapses)
    assert (
        get_origins(spec.replace(projections=[*spec.projections, unconnected])) == ["checked"] * 2
    )


def test_progress_and_caveats_are_logged_at_debug_by_default(caplog, tmp_path):
    caplog.set_level("DEBUG", "pinglab")
    spec = pinglab.ping_classifier(20, 12, 4, 3, dt_ms=0.6, loop_strength=0)
    save_reference(spec, tmp_path / "reference.json")
    gate(spec, engine="eager")
    pinglab.validate(spec, engines=["eager"], dtypes=["float64"])
    assert {record.levelname for record in caplog.records} == {"DEBUG"}
    assert "Validating eager against Brian2 and snnTorch" in caplog.messages
    assert "Validating the network" in caplog.messages
    assert any("'i' stayed silent" in message for message in caplog.messages)
