"""Faults to inject into the engines. Each `inject_` function takes pytest's monkeypatch."""

from dataclasses import replace

import torch

from pinglab.backends.torch import model
from pinglab.backends.torch.eager import engine
from pinglab.backends.torch.fused import engine as fused_engine


def _map_field(items, field, change):
    return tuple(replace(item, **{field: change(getattr(item, field))}) for item in items)


def _change_cells(field, change):
    return lambda lowered: replace(lowered, hidden=_map_field(lowered.hidden, field, change))


def _change_receptors(field, change):
    return _change_cells("receptors", lambda items: _map_field(items, field, change))


def _change_outputs(field, change):
    return lambda lowered: replace(lowered, outputs=_map_field(lowered.outputs, field, change))


def _shorten_delays(projections):
    return _map_field(projections, "lag_steps", lambda lag: lag - (lag > 1))


# Functions from a `LoweredSpec` to a faulty one.
LOWERING_FAULTS = {
    "refractory period + 1 step": _change_cells("refractory_steps", lambda steps: steps + 1),
    "delay - 1 step": _change_receptors("projections", _shorten_delays),
    "readout delay - 1 step": _change_outputs("projections", _shorten_delays),
    "decay in float32": _change_receptors("decay", lambda d: torch.tensor(d).float().item()),
    "reset + 0.1 mV": _change_cells("reset_mv", lambda mv: mv + 0.1),
    "threshold + 0.1 mV": _change_cells("threshold_mv", lambda mv: mv + 0.1),
    "output threshold + 5%": _change_outputs("threshold", lambda threshold: threshold * 1.05),
    "no damping": lambda lowered: replace(lowered, damping=1.0),
    "surrogate slope + 10%": lambda lowered: replace(
        lowered, surrogate_slope=lowered.surrogate_slope * 1.1
    ),
}


def inject_into_both_engines(monkeypatch, name):
    lower_spec = model.lower_spec
    monkeypatch.setattr(model, "lower_spec", lambda spec: LOWERING_FAULTS[name](lower_spec(spec)))


def inject_into_fused_engine(monkeypatch, name):
    run, fault = fused_engine.run, LOWERING_FAULTS[name]
    monkeypatch.setattr(fused_engine, "run", lambda lowered, *args: run(fault(lowered), *args))


def inject_decay_after_input(monkeypatch):
    monkeypatch.setattr(engine, "step_conductance", lambda g, decay, new: (g + new) * decay)


def inject_no_damping(monkeypatch):
    monkeypatch.setattr(engine, "damp", lambda value, damping: value)


def inject_detached_output_reset(monkeypatch):
    step_outputs = engine.step_outputs

    def step_detached(lowered, outputs, u, drive):
        _, before_reset, spikes = step_outputs(lowered, outputs, u, drive)
        return before_reset - outputs.threshold * spikes.detach(), before_reset, spikes

    monkeypatch.setattr(engine, "step_outputs", step_detached)


def inject_detached_inhibition(monkeypatch):
    make_synapses = engine.make_synapses

    def make_detached(lowered, weights):
        synapses = make_synapses(lowered, weights)
        return synapses | {
            projection.name: lambda spikes, send=synapses[projection.name]: send(spikes.detach())
            for projection in lowered.projections
            if projection.source == "i"
        }

    monkeypatch.setattr(engine, "make_synapses", make_detached)


def inject_strict_threshold(monkeypatch, step_name):
    """Use `>` in place of `≥`, in only one of `step_cells` and `step_outputs`."""
    step, spike = getattr(engine, step_name), engine.Spike

    class StrictSpike:
        @staticmethod
        def apply(x, slope):
            return spike.apply(x, slope) * (x != 0)

    def step_strictly(*arguments):
        with monkeypatch.context() as patch:
            patch.setattr(engine, "Spike", StrictSpike)
            return step(*arguments)

    monkeypatch.setattr(engine, step_name, step_strictly)
