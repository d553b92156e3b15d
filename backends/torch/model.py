"""The `nn.Module` that runs either engine."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
import torch
from torch import Tensor, nn

from pinglab.arguments.arrays import get_dtype_name, to_numpy
from pinglab.backends.torch.devices import disable_autocast, resolve_device, select_engine
from pinglab.backends.torch.eager import engine as eager_engine
from pinglab.backends.torch.fused import engine as fused_engine
from pinglab.backends.torch.gradient_check import GradientCheck
from pinglab.backends.torch.hooks import register_checksum, register_pytrees
from pinglab.backends.torch.interface import Engine, add_gradient_guard, finalize_activity
from pinglab.backends.torch.lowering import lower_spec, with_rank_one
from pinglab.backends.torch.precision import list_time_constants, require_resolvable
from pinglab.errors import InputError, require_choice
from pinglab.interventions.transmission import Intervention
from pinglab.simulation.autograd import create_gradient_guard, create_input_guard
from pinglab.simulation.model import ModelInput, format_model_html
from pinglab.simulation.request import Request, make_request
from pinglab.simulation.result import Result
from pinglab.simulation.state import State
from pinglab.spec import Spec
from pinglab.spec.spec import find_frozen_loop, require_loop_gradient

_ENGINES_BY_NAME: dict[str, Engine] = {"fused": fused_engine, "eager": eager_engine}
ENGINES = ("auto", *_ENGINES_BY_NAME)
DTYPES = {"float32": torch.float32, "float64": torch.float64}

register_pytrees()


class TorchModel(nn.Module):
    """A spec and its weights as a trainable module. Create one with `pinglab.compile`.

    Attributes
    ----------
    weights
        The parameters by projection: [source, target], or [synapse] if it is sparse, in µS onto
        conductance cells. Those of a frozen projection do not require a gradient.
    check_gradients
        Whether a backward pass raises `PinglabError` if a weight's gradient is not finite.
    """

    _prototype: Tensor

    def __init__(
        self,
        spec: Spec,
        weights: Mapping[str, np.ndarray],
        engine: str = "auto",
        dtype: torch.dtype | str | None = None,
        device: torch.device | str | int = "cpu",
    ) -> None:
        super().__init__()
        require_choice("engine", engine, ENGINES)
        self._spec = spec
        self._lowered = lower_spec(spec)
        self._requested_engine = engine
        self._loop_gradient = "exact"
        self.check_gradients = True
        self._gradient_check = GradientCheck()
        # A buffer follows `.to()`, so a model without weights also tracks its dtype and device.
        self.register_buffer("_prototype", _create_prototype(dtype, device), persistent=False)
        self.weights = nn.ParameterDict()
        for projection in spec.projections:
            if hasattr(self.weights, projection.name):
                raise InputError(
                    f"projection {projection.name!r}: torch reserves this name; rename it"
                )
            values = torch.tensor(weights[projection.name], dtype=self.dtype, device=self.device)
            self.weights[projection.name] = nn.Parameter(values, projection.trainable)
        select_engine(engine, self.device)
        patterns = map(spec.pattern, spec.projections)
        if sparse_patterns := [pattern for pattern in patterns if pattern is not None]:
            register_checksum(self, sparse_patterns)
        self._time_constants = list_time_constants(spec)
        require_resolvable(self._time_constants, spec.dt_ms, self.dtype)

    @property
    def spec(self) -> Spec:
        """The spec that the model was compiled from. It cannot be replaced."""
        return self._spec

    @spec.setter
    def spec(self, spec: Spec) -> None:
        # Calls are validated against the spec, and the kernels index by its lowered form.
        raise InputError(
            "a model's spec is fixed; use pinglab.compile(spec, weights=model.numpy_weights())"
        )

    @property
    def dtype(self) -> torch.dtype:
        """The dtype of the weights and the results."""
        return self._prototype.dtype

    @property
    def device(self) -> torch.device:
        """The device of the weights and the results."""
        return self._prototype.device

    @property
    def engine(self) -> str:
        """The engine that a call runs on the current device: "fused" or "eager"."""
        return select_engine(self._requested_engine, self.device)

    @property
    def loop_gradient(self) -> str:
        """How gradients pass through frozen loops: "exact", or the approximate "rank-one"."""
        return self._loop_gradient

    @loop_gradient.setter
    def loop_gradient(self, kind: str) -> None:
        require_loop_gradient(self.spec, kind)
        projections = find_frozen_loop(self.spec) if kind == "rank-one" else []
        self._lowered = with_rank_one(self._lowered, projections)
        self._loop_gradient = kind

    def forward(
        self,
        x: ModelInput,
        record: str | Iterable[str] = (),
        state: State[Any] | None = None,
        *,
        interventions: Intervention | Iterable[Intervention] = (),
        first_presentation: int = 0,
    ) -> Result[Tensor]:
        """Simulate the network for the duration of `x`.

        Parameters
        ----------
        x
            `Spikes`, a 0/1 array [time, batch, channel], or a dict of either by input population.
        record
            Any of "spikes", "voltage" and "conductance": for every population, or for one, as in
            "voltage:e".
        state
            An earlier result's state to continue from. By default, the spec's initial state.
        interventions, first_presentation
            Changes to the spikes that populations send, and the index of the batch's first
            presentation, which keys their random draws.

        Returns
        -------
        Result
            Tensors on the model's device, differentiable with respect to the trainable weights.

        Raises
        ------
        InputError
            If an argument does not match the spec, or the recordings do not fit in memory.
        PinglabError
            If the state is no longer finite. On CUDA, the counts and logits are NaN instead.
        """
        simulate = self._simulate
        if torch.compiler.is_compiling():
            # As a decorator, this would import the compiler along with this module.
            simulate = torch.compiler.disable(simulate)
        return simulate(x, record, state, interventions, first_presentation)

    if TYPE_CHECKING:
        # `nn.Module` declares that a call returns `Any`, and that every attribute exists.
        __call__ = forward
        __getattr__: None  # type: ignore[assignment, misc]

    def _simulate(
        self, x: Any, record: Any, state: Any, interventions: Any, first_presentation: int
    ) -> Result[Tensor]:
        self._gradient_check.poll_pending()
        weights = self._gradient_check.wrap_weights(self._validate_weights(), self.check_gradients)
        request = make_request(
            self.spec, x, record, state, self.dtype.itemsize, interventions, first_presentation
        )
        total_steps = request.state.elapsed_steps + request.n_steps
        require_resolvable(self._time_constants, self.spec.dt_ms, self.dtype, total_steps)
        engine, prototype = self.engine, self._prototype
        with (
            disable_autocast(self.device),
            torch.set_grad_enabled(torch.is_grad_enabled() and not request.transmissions),
        ):
            activity = _ENGINES_BY_NAME[engine].run(self._lowered, weights, request, prototype)
            activity = finalize_activity(activity)
        if torch.is_grad_enabled() and (guards := _create_guards(request, weights, prototype)):
            activity = add_gradient_guard(activity, torch.stack(guards).sum())
        logits = [
            activity.counts[outputs.name]
            if outputs.readout == "count"
            else activity.output_sums[outputs.name] / request.n_steps
            for outputs in self.spec.outputs
        ]
        return Result(
            logits=torch.cat([prototype.new_empty(request.batch, 0), *logits], dim=1),
            counts=activity.counts,
            spikes=dict(activity.spikes),
            voltage=activity.voltage,
            conductance=activity.conductance,
            state=request.advance_clock(activity.state),
            engine=engine,
            n_steps=request.n_steps,
            dt_ms=self.spec.dt_ms,
        )

    @torch.no_grad()
    def clamp_weights(self) -> None:
        """Set negative trainable weights to 0. Call it after each optimiser step."""
        self._gradient_check.poll_pending()
        for weights in self.weights.values():
            if weights.requires_grad:
                weights.clamp_(min=0)

    def numpy_weights(self) -> dict[str, np.ndarray]:
        """Copy the weights to NumPy arrays by projection, as `compile` accepts them."""
        return {name: to_numpy(values).copy() for name, values in self.weights.items()}

    def __repr__(self) -> str:
        # `self.engine` raises on a device that cannot run the requested engine.
        engine = self.engine if self._requested_engine == "auto" else self._requested_engine
        trainable = sum(values.numel() for values in self.parameters() if values.requires_grad)
        return (
            f"<TorchModel: {engine} engine, {get_dtype_name(self.dtype)} on {self.device}, "
            f"{sum(map(Tensor.numel, self.parameters())):,} weights ({trainable:,} trainable)>"
        )

    def _repr_html_(self) -> str:
        return format_model_html(self, self.numpy_weights())

    def _validate_weights(self) -> dict[str, Tensor]:
        """Check and return the weights: users can replace them, and kernels check no bounds."""
        require_choice("dtype", get_dtype_name(self.dtype), DTYPES)
        weights = {}
        for projection in self.spec.projections:
            values = weights[projection.name] = self.weights[projection.name]
            actual = list(values.shape), values.dtype, values.device
            expected = list(self.spec.weight_shape(projection)), self.dtype, self.device
            if actual != expected:
                raise InputError(
                    f"weights[{projection.name!r}] has shape, dtype and device {actual}; "
                    f"expected {expected}"
                )
        return weights


def _create_guards(
    request: Request, weights: Mapping[str, Tensor], prototype: Tensor
) -> list[Tensor]:
    """Create a guard for each dependency of the result that no engine differentiates."""
    guards = [create_input_guard(*item, prototype) for item in request.gradient_sources.items()]
    if request.transmissions:
        message = (
            "no gradient is defined through interventions on hidden cells; "
            "train without them, or apply them to an input population"
        )
        # Autograd runs the newest node first, so this message takes precedence.
        guards.append(create_gradient_guard(message, weights.values(), prototype))
    return guards


def _create_prototype(dtype: torch.dtype | str | None, device: torch.device | str | int) -> Tensor:
    name, device = get_dtype_name(dtype or "float32"), resolve_device(device)
    require_choice("dtype", name, DTYPES)
    if name == "float64" and str(device).startswith("mps"):
        raise InputError("dtype = 'float64' does not exist on MPS; use 'float32', or device='cpu'")
    try:
        return torch.empty(0, dtype=DTYPES[name], device=device)
    except (AssertionError, RuntimeError, TypeError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"device = {str(device)!r} cannot be used ({cause}); use 'cpu'") from None
