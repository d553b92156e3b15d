"""Compile a spec for one of the simulators."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Literal, overload

import lazy_loader
import numpy.typing as npt

from pinglab.arguments import check_arguments
from pinglab.arguments.arrays import get_dtype_name, require_device_type
from pinglab.errors import InputError, require_choice
from pinglab.simulation.model import CompiledModel
from pinglab.spec import Spec, draw_weights

if TYPE_CHECKING:
    import torch as pytorch  # In this namespace, `torch` is the subpackage.

    from pinglab.backends import brian2 as brian2
    from pinglab.backends import snntorch as snntorch
    from pinglab.backends import torch as torch
    from pinglab.backends.brian2 import Brian2Model
    from pinglab.backends.torch import TorchModel
else:
    __getattr__ = lazy_loader.attach(__name__, ["brian2", "snntorch", "torch"])[0]

BACKENDS = ("torch", "brian2")


@overload
def compile(
    spec: Spec,
    backend: Literal["torch"] = ...,
    engine: str = ...,
    seed: int = ...,
    weights: Mapping[str, npt.ArrayLike] | None = ...,
    dtype: "pytorch.dtype | str | None" = ...,
    device: "pytorch.device | str | int" = ...,
) -> "TorchModel": ...
@overload
def compile(
    spec: Spec,
    backend: Literal["brian2"],
    engine: str = ...,
    seed: int = ...,
    weights: Mapping[str, npt.ArrayLike] | None = ...,
    dtype: "pytorch.dtype | str | None" = ...,
    device: "pytorch.device | str" = ...,
) -> "Brian2Model": ...
@overload
def compile(
    spec: Spec,
    backend: str,
    engine: str = ...,
    seed: int = ...,
    weights: Mapping[str, npt.ArrayLike] | None = ...,
    dtype: "pytorch.dtype | str | None" = ...,
    device: "pytorch.device | str | int" = ...,
) -> CompiledModel[Any]: ...
@check_arguments
def compile(
    spec: Spec,
    backend: str = "torch",
    engine: str = "auto",
    seed: int = 42,
    weights: Mapping[str, npt.ArrayLike] | None = None,
    dtype: "pytorch.dtype | str | None" = None,
    device: "pytorch.device | str | int" = "cpu",
) -> CompiledModel[Any]:
    """Compile `spec` to a model that is called as `model(x, record=(), state=None)`.

    Parameters
    ----------
    spec
        The network.
    backend
        "torch" for a trainable `nn.Module`, or "brian2", where Brian2 simulates the conductance
        cells and snnTorch the outputs, in float64 on the CPU.
    engine
        On torch: "fused" (compiled kernels), "eager" (autograd), or "auto", which selects the
        fused engine if the device supports it.
    seed, weights
        The weights by projection: [source, target], or [synapse] if it is sparse, in µS onto
        conductance cells. Projections that `weights` omits are drawn from `seed`.
    dtype, device
        On torch: "float32" (the default) or "float64"; and a torch device, or "auto" for a CUDA
        GPU if one can run the fused engine.

    Returns
    -------
    TorchModel or Brian2Model

    Raises
    ------
    InputError
        If the backend does not support an argument, a weight is negative, not finite or of the
        wrong shape, or `dtype` cannot resolve the spec's `dt_ms`.
    """
    require_choice("backend", backend, BACKENDS)
    require_device_type(device)
    dtype = None if dtype is None else get_dtype_name(dtype)
    arrays = draw_weights(spec, seed, weights)
    if backend == "torch":
        from pinglab.backends.torch import TorchModel

        return TorchModel(spec, arrays, engine, dtype, device)

    for field, value, supported in [
        ("engine", engine, "auto"),
        ("dtype", dtype or "float64", "float64"),
        ("device", str(device), "cpu"),
    ]:
        if value != supported and (field, value) != ("device", "auto"):
            raise InputError(
                f"{field} = {value!r} needs backend='torch'; Brian2 takes {supported!r}"
            )
    from pinglab.backends.brian2 import Brian2Model

    return Brian2Model(spec, arrays)
