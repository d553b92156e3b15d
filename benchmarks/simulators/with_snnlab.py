"""snnlab's fastest configuration: compiled blocks, a large batch, and only the readout stored."""

from collections.abc import Mapping
from types import SimpleNamespace

import numpy as np
import torch
from snnlab import lang, sim
from snnlab.sim.training.replay import TrainingReplay
from torch import Tensor

from cases import Case
from pinglab import PinglabError, Spec, Spikes
from pinglab.models.timesteps import to_presentation_steps
from simulators.torch_runner import TorchRunner, backpropagate_loss

BLOCK_STEPS = {"cpu": 8, "cuda": 16}

# Upper estimates, used only to choose a batch that fits.
_TRAINING_BYTES_PER_CELL_STEP = 22
_INPUT_BYTES_PER_CHANNEL_STEP = 5
# Kernels are compiled for one batch size, so a round number finds them in the cache next time.
_BATCH_MULTIPLE = 32


def get_max_batch_size(case: Case, requested: int, budget_gb: float) -> int:
    spec = case.spec
    step_bytes = _INPUT_BYTES_PER_CHANNEL_STEP * spec.n_channels
    if case.is_training:
        step_bytes += _TRAINING_BYTES_PER_CELL_STEP * sum(cells.size for cells in spec.hidden)
    presentation_gb = step_bytes * to_presentation_steps(case.duration_ms, spec.dt_ms) / 1e9
    max_batch = int(budget_gb / presentation_gb)
    if max_batch < 1:
        raise PinglabError(
            f"snnlab needs about {presentation_gb:.2f} GB per presentation in {case.name}, and has "
            f"{budget_gb:.2f} GB; raise --memory-gb, or use --no-peers"
        )
    if requested <= max_batch:
        return requested
    return max_batch // _BATCH_MULTIPLE * _BATCH_MULTIPLE or max_batch


def build_runner(case: Case, weights: Mapping[str, np.ndarray]) -> TorchRunner:
    return _Runner(case, weights)


class _Runner(TorchRunner):
    def __init__(self, case: Case, weights: Mapping[str, np.ndarray]) -> None:
        spec, block_steps = case.spec, BLOCK_STEPS[torch.device(case.device).type]
        self.engine = self._base_engine_name = f"compiled blocks of {block_steps}"
        self._training_graphs: TrainingReplay | None = None
        network, weight_ids = _translate_spec(spec)
        graph = lang.compile(network, refractory_timing="legacy_coba").graph
        self._executor = sim.GraphExecutor(
            sim.plan_graph(graph),
            trainable_parameters=[
                weight_ids[projection.name]
                for projection in spec.projections
                if projection.trainable and case.is_training
            ],
            surrogate_slope=spec.surrogate_slope,
            compile_block_steps=block_steps,
            precision="highest",  # On CUDA its default is bfloat16 and TF32, which moves spikes.
        ).to(case.device)
        parameters = self._executor.parameter_map()
        with torch.no_grad():
            for name, weight_id in weight_ids.items():
                parameters[weight_id].copy_(torch.tensor(weights[name]))
        super().__init__(case, parameters.values())

    def compute_logits(self, spikes: Spikes) -> Tensor:
        return self._run_executor(self._build_inputs(spikes))

    def backpropagate(self, spikes: Spikes, labels: Tensor) -> Tensor:
        """As snnlab's trainer does it: forward, loss and backward in one CUDA graph if it can."""

        def run_step(inputs: dict[str, Tensor], targets: dict[str, Tensor]) -> tuple[Tensor]:
            return (backpropagate_loss(self._run_executor(inputs), targets["labels"]),)

        if self._training_graphs is None:
            policy = SimpleNamespace(cuda_graphs="auto", compile_mode="default", runtime_state=None)
            repeated_batches = [(0, index, range(spikes.batch)) for index in range(2)]
            self._training_graphs = TrainingReplay(policy, self._executor, {}, repeated_batches)
        batch = self._build_inputs(spikes), {"labels": labels}
        replayed = self._training_graphs.run(*batch, run_step)
        (logits,) = replayed or run_step(*batch)
        self._update_engine_name(replayed is not None, self._training_graphs.fallbacks)
        return logits

    def _update_engine_name(self, replayed: bool, fallback_reasons: Mapping[str, int]) -> None:
        if self.device.type == "cuda":
            graphs = "CUDA graphs" if replayed else f"no CUDA graph ({'; '.join(fallback_reasons)})"
            self.engine = f"{self._base_engine_name}, {graphs}"

    def _build_inputs(self, spikes: Spikes) -> dict[str, Tensor]:
        dense = torch.zeros(spikes.shape, device=self.device)
        dense[spikes.steps, spikes.presentations, spikes.cells] = 1
        return {"spikes": dense}

    def _run_executor(self, inputs: dict[str, Tensor]) -> Tensor:
        result = self._executor(
            inputs,
            diagnostics=False,
            retain_parameters=False,
            retain_final_state=False,
            retain_runtime_state=False,
        )
        path = result.metrics["execution_path"]
        if path["selected"] != "compiled_blocks":
            raise PinglabError(
                f"snnlab did not use compiled blocks ({'; '.join(path['fallback_reasons'])}), so a "
                "ratio would be unfair; install the version in benchmarks/requirements.txt"
            )
        graphs = result.metrics["cuda_graphs"]
        self._update_engine_name(graphs["replayed_calls"] > 0, graphs["fallback_reasons"])
        # A reduction inside the graph would turn the compiled blocks off for inference.
        return result.outputs["readout"].mean(0)

    def clamp_weights(self) -> None:
        self._executor.enforce_constraints()


def _translate_spec(spec: Spec) -> tuple[lang.Network, dict[str, str]]:
    """Translate a PING classifier to snnlab. Also return each projection's weight id."""
    (inputs,), (outputs,) = spec.inputs, spec.outputs
    network = lang.Network("benchmark", dt=spec.dt_ms * lang.ms)
    populations = {
        cells.name: network.population(
            cells.name,
            size=cells.size,
            neuron=lang.COBA_LIF(
                tau_mem=cells.capacitance_nf / cells.leak_us * lang.ms,
                capacitance_nf=cells.capacitance_nf,
                leak_us=cells.leak_us,
                threshold_mv=cells.threshold_mv,
                refractory=cells.refractory_ms * lang.ms,
                voltage_grad_dampen=spec.damping,
            ),
        )
        for cells in spec.hidden
    }
    populations[outputs.name] = network.population(
        outputs.name,
        size=outputs.size,
        neuron=lang.LeakyIntegrator(
            tau=outputs.tau_ms * lang.ms,
            soft_reset_threshold=outputs.threshold,
            surrogate_slope=spec.surrogate_slope,
        ),
    )
    network.output("readout", populations[outputs.name].pre_reset_voltage)

    sources = {name: population.spikes for name, population in populations.items()}
    sources[inputs.name] = network.input(
        "spikes", shape=("time", "batch", inputs.size), signal_type="spikes", unit="spike"
    )
    weight_ids = {}
    for projection in spec.projections:
        target = populations[projection.target]
        if projection.receptor is None:
            port, synapse = target.excitatory, lang.LeakyIntegrator(tau=outputs.tau_ms * lang.ms)
        else:
            tau = spec.receptor(projection.receptor).tau_ms * lang.ms
            port, synapse = {
                "ampa": (target.excitatory, lang.AMPA(tau=tau)),
                "gaba": (target.inhibitory, lang.GABA(tau=tau)),
            }[projection.receptor]
        same_step = projection.source == inputs.name or projection.target == outputs.name
        weight_ids[projection.name] = network.connect(
            sources[projection.source],
            port,
            name=projection.name,
            synapse=synapse,
            constraint=lang.NonNegative() if projection.trainable else None,
            connection="feedforward" if same_step else "recurrent",
        ).weight.id
    return network, weight_ids
