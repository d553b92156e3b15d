"""A spec's inputs and conductance cells as Brian2 objects. The lowered spec is not used.

A population under an intervention sends through a *relay*: a group that fires whenever one of the
population's spikes is to be sent.
"""

from collections.abc import Mapping
from typing import Any

import brian2
import numpy as np
from brian2 import get_unit, ms, mV, nA, nF, uS

from pinglab.arguments.arrays import to_numpy
from pinglab.backends.brian2.preferences import use_reference_preferences
from pinglab.interventions.transmission import Transmission
from pinglab.simulation.request import Request
from pinglab.simulation.spikes import Spikes
from pinglab.spec import ConductanceLIF, Projection, Spec


def get_variable_name(receptor: str) -> str:
    """Return the name of a receptor's conductance in the equations."""
    # With a prefix and a suffix, no name is a unit or a keyword, or ends in _pre or _post.
    return f"g_{receptor}_syn"


def _get_cell_constants(spec: Spec, population: str) -> dict[str, Any]:
    """Return the population's constants with units, each a scalar or an array [cell]."""
    cells = spec.cells(population)
    return {
        "C_m": cells.capacitance_nf * nF,
        "g_leak": cells.leak_us * uS,
        "E_leak": cells.leak_reversal_mv * mV,
        "I_tonic": cells.current_na * nA,
        "v_threshold": cells.threshold_mv * mV,
        "v_reset": cells.reset_mv * mV,
        "t_refractory": cells.refractory_steps * spec.dt_ms * ms,
        **{f"g_{name}_tonic": g_us * uS for name, g_us in cells.tonic_us.items()},
        **{f"g_{name}_jump": jump_us * uS for name, jump_us in cells.adaptation_us.items()},
    }


def _build_cell_model(spec: Spec, population: str) -> dict[str, Any]:
    """Build the arguments of a `NeuronGroup`. The caller then assigns the per-cell constants."""
    cells, constants = spec.cells(population), _get_cell_constants(spec, population)
    namespace = {name: value for name, value in constants.items() if value.ndim == 0}
    lines = [
        f"{name} : {get_unit(value.dim)!r} (constant)"
        for name, value in constants.items()
        if value.ndim
    ]
    currents, resets = ["g_leak*(E_leak - v)", "I_tonic"], ["v = v_reset"]
    for receptor in spec.receptors_on(population):
        g, name = get_variable_name(receptor.name), receptor.name
        currents.append(f"{g}*(E_{name}_syn - v)")
        lines.append(f"d{g}/dt = -{g}/tau_{name}_syn : siemens")
        namespace[f"E_{name}_syn"] = receptor.reversal_mv * mV
        namespace[f"tau_{name}_syn"] = receptor.tau_ms * ms
    for name in cells.tonic_us:
        currents.append(f"g_{name}_tonic*(E_{name}_syn - v)")
        namespace[f"E_{name}_syn"] = spec.receptor(name).reversal_mv * mV
    resets += [f"{get_variable_name(name)} += g_{name}_jump" for name in cells.adaptation_us]
    membrane = f"dv/dt = ({' + '.join(currents)})/C_m : volt (unless refractory)"
    return {
        "model": "\n".join([membrane, *lines]),
        "method": "exponential_euler",
        # Brian2 needs a threshold on every source of synapses, so a passive cell's is infinite.
        "threshold": "v >= v_threshold",
        "reset": "\n".join(resets),
        "refractory": namespace.get("t_refractory", "t_refractory"),
        "namespace": namespace,
    }


_RELAY_MODEL = {"model": "arrived : 1", "threshold": "arrived > 0", "reset": "arrived = 0"}
# After the cells' thresholds and before any synapse, so that a relay adds no delay.
_RELAY_SLOT = "after_thresholds"


def needs_keep_mask(transmission: Transmission) -> bool:
    """Whether some of the population's spikes are sent and others are not."""
    return bool(transmission.deletions) and not transmission.is_muted


def _build_relay_synapses(transmission: Transmission) -> dict[str, Any]:
    """Build the arguments of the `Synapses` from cells to their relay.

    Brian2's `rand()` would drop other spikes than the engines do, so the draws come as a
    `TimedArray`. Its last row, which holds once the input has ended, keeps every spike.
    """
    n_steps, batch, size = transmission.added.shape
    keep_mask: np.ndarray
    if needs_keep_mask(transmission):
        rows, cells = np.divmod(np.arange(batch * size), size)
        keep_mask = np.ones((n_steps + 1, batch * size))
        for step in range(n_steps):
            keep_mask[step] = transmission.compute_keep_mask(rows, cells, step)
        lookup = "keep_mask(t, i)"
    else:
        keep_mask = np.append(np.full(n_steps, float(not transmission.is_muted)), 1)
        lookup = "keep_mask(t)"
    return {
        "on_pre": f"arrived_post += {lookup}",
        "namespace": {"keep_mask": brian2.TimedArray(keep_mask, dt=transmission.added.dt_ms * ms)},
    }


class Circuit:
    """A `brian2.Network` and its objects by name, as `Brian2Model.build` returns it.

    A batch consists of unconnected copies: cell c of presentation b has index b × size + c.

    Attributes
    ----------
    network, clock
        The `Network`, and the `Clock` of all its objects.
    groups, relays
        By population. One under an intervention sends, and is monitored, through its relay.
    synapses
        By projection. Weights of 0 get no synapse, and a projection with none is omitted.
    spike_monitors, voltage_monitors, conductance_monitors
        By conductance population. The last two exist for what `record` names.
    """

    def __init__(
        self,
        spec: Spec,
        weights: Mapping[str, np.ndarray],
        request: Request,
        codeobj_class: type | None = None,
    ) -> None:
        self.spec = spec
        self.groups: dict[str, Any] = {}
        self.relays: dict[str, Any] = {}
        self.synapses: dict[str, Any] = {}
        self.spike_monitors: dict[str, Any] = {}
        self.voltage_monitors: dict[str, Any] = {}
        self.conductance_monitors: dict[str, Any] = {}
        self._request = request
        self._initial = request.state.map(to_numpy)
        self._codeobj_class = codeobj_class
        with use_reference_preferences(codeobj_class):
            self.network = brian2.Network()
            # An explicit schedule also holds for later calls of `network.run`.
            self.network.schedule = brian2.prefs.core.network.default_schedule
            self.clock = brian2.Clock(dt=spec.dt_ms * ms, name="pinglab_clock")
            self._add_objects(weights)

    def _add_objects(self, weights: Mapping[str, np.ndarray]) -> None:
        spec, request = self.spec, self._request
        for name, spikes in request.inputs.items():
            self.groups[name] = self._add_generator(name, spikes)
        for cells in spec.hidden:
            self._add_cells(cells)
            if cells.name in request.transmissions:
                self._add_relay(cells.name, request.transmissions[cells.name])
            self._add_monitors(cells.name)
        for projection in spec.projections:
            if projection.receptor is not None:
                self._add_projection(projection, weights[projection.name])

    def run(self) -> None:
        """Run the network for the duration of the input."""
        with use_reference_preferences(self._codeobj_class):
            self.network.run(self._request.n_steps * self.spec.dt_ms * ms, namespace={})

    def spikes(self, population: str) -> Spikes:
        """Return the spikes that a conductance `population` has sent so far."""
        monitor, size = self.spike_monitors[population], self.spec.population(population).size
        presentations, cells = np.divmod(monitor.i[:], size)
        shape = int(self.steps(self.network.t)), self._request.batch, size
        steps = self.steps(monitor.t[:])
        return Spikes.from_events(steps, presentations, cells, shape, self.spec.dt_ms)

    def steps(self, times: Any) -> np.ndarray:
        """Convert `times`, a Brian2 quantity, to step indices."""
        return np.rint(times / (self.spec.dt_ms * ms)).astype(np.int64)

    def _add(self, kind: type, label: str, *arguments: Any, **options: Any) -> Any:
        # The index keeps users' names from colliding with those that Brian2 derives from them.
        name = f"{kind.__name__.lower()}{len(self.network.objects)}_{label}"
        brian_object = kind(*arguments, name=name, codeobj_class=self._codeobj_class, **options)
        self.network.add(brian_object)
        return brian_object

    def _add_generator(self, label: str, spikes: Spikes) -> Any:
        return self._add(
            brian2.SpikeGeneratorGroup,
            label,
            spikes.batch * spikes.n_cells,
            spikes.presentations * spikes.n_cells + spikes.cells,
            spikes.steps * self.spec.dt_ms * ms,
            clock=self.clock,
            when="before_groups",
            order=-2,
        )

    def _add_cells(self, cells: ConductanceLIF) -> None:
        spec, name = self.spec, cells.name
        batch, values = self._request.batch, spec.cells(name)
        options = _build_cell_model(spec, name) | {"N": batch * cells.size, "clock": self.clock}
        group = self.groups[name] = self._add(brian2.NeuronGroup, name, **options)
        for constant, value in _get_cell_constants(spec, name).items():
            if value.ndim:
                setattr(group, constant, value[np.tile(np.arange(cells.size), batch)])
        steps_left = self._initial.refractory_steps[name].astype(np.int64)
        v_mv = self._initial.voltage_mv[name].astype(np.float64)
        group.v = np.where(steps_left > 1, values.reset_mv, v_mv).ravel() * mV
        group.lastspike = (steps_left - 1 - values.refractory_steps).ravel() * spec.dt_ms * ms
        for receptor in spec.receptors_on(name):
            # A state holds what its last step used. By the next one Brian2 has decayed that, and
            # added the adaptation of the cells that fired.
            used_us = self._initial.conductance_us[name][receptor.name].astype(np.float64)
            jump_us = values.adaptation_us.get(receptor.name, 0)
            g_us = used_us * np.exp(-spec.dt_ms / receptor.tau_ms)
            g_us += jump_us * (steps_left >= values.refractory_steps)
            setattr(group, get_variable_name(receptor.name), g_us.ravel() * uS)

    def _add_relay(self, name: str, transmission: Transmission) -> None:
        cells, label = self.groups[name], f"{name}_relay"
        relay = self.relays[name] = self._add(
            brian2.NeuronGroup, label, len(cells), clock=self.clock, namespace={}, **_RELAY_MODEL
        )
        relay.set_event_schedule("spike", when=_RELAY_SLOT, order=1)
        sources = [(cells, _build_relay_synapses(transmission))]
        if transmission.added.n_spikes:
            added = self._add_generator(f"{name}_added", transmission.added)
            sources.append((added, {"on_pre": "arrived_post += 1", "namespace": {}}))
        for source, options in sources:
            synapses = self._add(brian2.Synapses, label, source, relay, clock=self.clock, **options)
            synapses.connect(i=np.arange(len(cells)), j=np.arange(len(cells)), namespace={})
            synapses.pre.when, synapses.pre.order = _RELAY_SLOT, 0

    def _get_sender(self, name: str) -> Any:
        return self.relays.get(name, self.groups[name])

    def _add_monitors(self, name: str) -> None:
        group = self.groups[name]
        self.spike_monitors[name] = self._add(brian2.SpikeMonitor, name, self._get_sender(name))
        if name in self._request.voltage:
            self.voltage_monitors[name] = self._add(
                brian2.StateMonitor, name, group, "v", record=True, when="end"
            )
        variables = [get_variable_name(receptor.name) for receptor in self.spec.receptors_on(name)]
        if name in self._request.conductance and variables:
            self.conductance_monitors[name] = self._add(
                brian2.StateMonitor, name, group, variables, record=True, when="before_groups"
            )

    def _add_projection(self, projection: Projection, weights: np.ndarray) -> None:
        if not weights.any():
            return
        source = self._get_sender(projection.source)
        delay = projection.delay_ms * ms
        self.synapses[projection.name] = self._connect(projection, source, weights, delay)

        # Brian2's queues cannot be pre-filled, so a generator replays the initial state's pending
        # spikes, each at the step of its arrival.
        lag_steps = self.spec.delay_steps(projection) + isinstance(source, brian2.NeuronGroup)
        recent = self._initial.recent_spikes[projection.source]
        pending = Spikes.from_dense(recent[len(recent) - lag_steps :], self.spec.dt_ms)
        if pending.n_spikes:
            fired = pending.counts().sum(0) > 0
            pattern = self.spec.pattern(projection)
            replayed = weights * (fired[:, None] if pattern is None else fired[pattern.sources])
            if replayed.any():
                self._connect(projection, self._add_generator("replay", pending), replayed, 0 * ms)

    def _connect(self, projection: Projection, source: Any, weights: np.ndarray, delay: Any) -> Any:
        target, batch = self.groups[projection.target], self._request.batch
        synapses = self._add(
            brian2.Synapses,
            projection.name,
            source,
            target,
            "w : siemens (constant)",
            on_pre=f"{get_variable_name(str(projection.receptor))}_post += w",
            delay=delay,
            clock=self.clock,
            namespace={},
        )
        nonzero, pattern = np.nonzero(weights), self.spec.pattern(projection)
        pre, post = (
            nonzero if pattern is None else (pattern.sources[nonzero], pattern.targets[nonzero])
        )
        copies = np.arange(batch)[:, None]
        synapses.connect(
            i=(copies * (len(source) // batch) + pre).ravel(),
            j=(copies * (len(target) // batch) + post).ravel(),
            namespace={},
        )
        synapses.w = np.tile(weights[nonzero], batch) * uS
        if isinstance(source, brian2.SpikeGeneratorGroup):
            # A generator's spikes take effect in the step that emits them.
            synapses.pre.when, synapses.pre.order = "before_groups", -1
        return synapses
