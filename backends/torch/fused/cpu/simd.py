"""Vectors of floats as a Numba type, so that kernels are plain arithmetic yet always SIMD.

A vector spans an eighth of the processor's vector registers: enough independent work to hide
latency, and six of them fit at once as the accumulators of a matrix product. Nothing here is
specific to an instruction set, and nothing checks bounds.
"""

import operator
from collections.abc import Callable, Iterable
from typing import Any

from llvmlite import binding, ir
from numba import config, int64, types
from numba.core import cgutils
from numba.extending import intrinsic, lower_builtin, models, register_model, type_callable

from pinglab.backends.torch.fused.cpu.jit import inlined

_FEATURES = config.CPU_FEATURES
if _FEATURES is None:
    _FEATURES = binding.get_host_cpu_features().flatten()
VECTOR_BYTES = 256 if "+avx512f" in _FEATURES else 64

_LONG_POLYNOMIAL = 8
_INT32, _INT64 = ir.IntType(32), ir.IntType(64)


def get_lane_count(itemsize: int) -> int:
    return VECTOR_BYTES // itemsize


class Vector(types.Type):
    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = get_lane_count(dtype.bitwidth // 8)
        super().__init__(f"Vector({dtype}x{self.lanes})")


class Mask(types.Type):
    """The result of comparing vectors: one Boolean per lane."""

    def __init__(self, lanes: int) -> None:
        self.dtype = types.boolean
        self.lanes = lanes
        super().__init__(f"Mask({lanes})")


@register_model(Vector)
@register_model(Mask)
class _Model(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: Any) -> None:
        element = manager.lookup(kind.dtype).get_value_type()
        super().__init__(manager, kind, ir.VectorType(element, kind.lanes))


def _broadcast(builder: Any, scalar: Any, lanes: int) -> Any:
    empty = ir.Constant(ir.VectorType(scalar.type, lanes), ir.Undefined)
    first = builder.insert_element(empty, scalar, _INT32(0))
    return builder.shuffle_vector(first, empty, ir.Constant(ir.VectorType(_INT32, lanes), None))


def _find_vector_type(kinds: Any) -> Vector | None:
    """The vector type of some operands, if the rest are numbers."""
    vectors = {kind for kind in kinds if not isinstance(kind, types.Number)}
    only = vectors.pop() if len(vectors) == 1 else None
    return only if isinstance(only, Vector) else None


def _build_operands(context: Any, builder: Any, kinds: Any, values: Any) -> list[Any]:
    """The values as vectors. A number is rounded to the vector's dtype, then broadcast."""
    vector: Any = _find_vector_type(kinds)
    return [
        value
        if kind == vector
        else _broadcast(builder, context.cast(builder, value, kind, vector.dtype), vector.lanes)
        for kind, value in zip(kinds, values, strict=True)
    ]


def _call(builder: Any, name: str, result: Any, *values: Any) -> Any:
    signature = ir.FunctionType(result, [value.type for value in values])
    return builder.call(cgutils.get_or_insert_function(builder.module, signature, name), values)


def _get_suffix(vector: Any) -> str:
    return f"v{vector.count}{vector.element.intrinsic_name}"


def _define_operator(function: Any, emit: Callable[..., Any], compares: bool = False) -> None:
    """Give a binary operator its meaning on vectors, and on a vector and a number."""

    def typer(left: Any, right: Any) -> Any:
        vector = _find_vector_type((left, right))
        return Mask(vector.lanes) if vector and compares else vector

    def lower(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return emit(builder, *_build_operands(context, builder, signature.args, values))

    type_callable(function)(lambda context: typer)
    for kinds in (Vector, Vector), (Vector, types.Number), (types.Number, Vector):
        lower_builtin(function, *kinds)(lower)


def _build_comparison(symbol: str) -> Callable[..., Any]:
    return lambda builder, left, right: builder.fcmp_ordered(symbol, left, right)


_define_operator(operator.add, ir.IRBuilder.fadd)
_define_operator(operator.sub, ir.IRBuilder.fsub)
_define_operator(operator.mul, ir.IRBuilder.fmul)
_define_operator(operator.truediv, ir.IRBuilder.fdiv)
for _function, _symbol in (operator.lt, "<"), (operator.gt, ">"), (operator.ge, ">="):
    _define_operator(_function, _build_comparison(_symbol), compares=True)


@type_callable(operator.neg)
def _type_negation(context: Any) -> Any:
    return lambda vector: vector if isinstance(vector, Vector) else None


@lower_builtin(operator.neg, Vector)
def _negate(context: Any, builder: Any, signature: Any, values: Any) -> Any:
    return builder.fneg(values[0])


@intrinsic
def where(typing: Any, mask: Any, chosen: Any, otherwise: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        choices = _build_operands(context, builder, signature.args[1:], values[1:])
        return builder.select(values[0], *choices)

    vector: Any = _find_vector_type((chosen, otherwise))
    return vector(mask, chosen, otherwise), emit


def _elementwise(name: str, *kinds: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        operands = _build_operands(context, builder, signature.args, values)
        result = operands[0].type
        return _call(builder, f"llvm.{name}.{_get_suffix(result)}", result, *operands)

    vector: Any = _find_vector_type(kinds)
    return vector(*kinds), emit


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """left·right + addend"""
    return _elementwise("fmuladd", left, right, addend)


def polynomial(for_float32: Iterable[float], for_float64: Iterable[float]) -> Any:
    """A function of a vector, by Horner's rule, from coefficients that begin with the constant."""
    coefficients = {types.float32: list(for_float32), types.float64: list(for_float64)}

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        kind = values[0].type
        terms = [
            ir.Constant(kind, [float(coefficient)] * kind.count)
            for coefficient in coefficients[signature.return_type.dtype]
        ]

        def horner(x: Any, *terms: Any) -> Any:
            *lower, total = terms
            for coefficient in reversed(lower):
                total = _call(
                    builder, f"llvm.fmuladd.{_get_suffix(kind)}", kind, total, x, coefficient
                )
            return total

        x = values[0]
        if len(terms) < _LONG_POLYNOMIAL:
            return horner(x, *terms)
        # The even and the odd terms do not wait for each other.
        square = builder.fmul(x, x)
        return horner(x, horner(square, *terms[::2]), horner(square, *terms[1::2]))

    return intrinsic(lambda typing, x: (x(x), emit))


@intrinsic
def magnitude(typing: Any, vector: Any) -> Any:
    return _elementwise("fabs", vector)


@intrinsic
def lane_sum(typing: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        element, name = (
            values[0].type.element,
            f"llvm.vector.reduce.fadd.{_get_suffix(values[0].type)}",
        )
        total = _call(builder, name, element, element(0), values[0])
        total.fastmath.add("reassoc")
        return total

    return vector.dtype(vector), emit


@intrinsic
def bits(typing: Any, mask: Any) -> Any:
    """A mask as an integer, with lane 0 lowest."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.zext(builder.bitcast(values[0], ir.IntType(mask.lanes)), _INT64)

    return types.uint64(mask), emit


@intrinsic
def rarely(typing: Any, condition: Any) -> Any:
    """The condition, with a hint that keeps the code behind it a branch, out of the way."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _call(builder, "llvm.expect.i1", values[0].type, values[0], cgutils.false_bit)

    return types.boolean(types.boolean), emit


@intrinsic
def lanes(typing: Any, like: Any) -> Any:
    """How many of an array's or a vector's elements a vector holds."""
    return types.int64(like), lambda *_: _INT64(Vector(like.dtype).lanes)


@intrinsic
def full(typing: Any, like: Any, number: Any) -> Any:
    """A vector of one number, in the dtype of an array or vector."""
    vector = Vector(like.dtype)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return _build_operands(context, builder, (vector, number), (None, values[1]))[1]

    return vector(like, number), emit


@intrinsic
def pointer(typing: Any, address: Any, like: Any) -> Any:
    """An address as a pointer to elements like those of an array, a vector or a number."""
    result = types.CPointer(getattr(like, "dtype", like))

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.inttoptr(values[0], context.get_value_type(result))

    return result(types.int64, like), emit


@inlined
def address_of(array: Any) -> Any:
    return int64(array.ctypes.data)


def _get_address(context: Any, builder: Any, signature: Any, values: Any) -> tuple[Any, Any]:
    """The vector type of the first argument, a pointer or array, and where the second points."""
    memory, start = signature.args[0], values[0]
    if isinstance(memory, types.Array):
        start = context.make_array(memory)(context, builder, start).data
    vector = context.get_value_type(Vector(memory.dtype))
    return vector, builder.bitcast(builder.gep(start, [values[1]]), vector.as_pointer())


@intrinsic
def load(typing: Any, memory: Any, index: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, address = _get_address(context, builder, signature, values)
        return builder.load(address, align=1, typ=vector)

    return Vector(memory.dtype)(memory, types.int64), emit


@intrinsic
def load_first(typing: Any, memory: Any, index: Any, count: Any) -> Any:
    """Load the first `count` lanes, touching no memory beyond them. The rest are 0."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        vector, address = _get_address(context, builder, signature, values)
        numbers = ir.Constant(ir.VectorType(_INT32, vector.count), list(range(vector.count)))
        mask = builder.icmp_signed("<", numbers, _broadcast(builder, values[2], vector.count))
        name = f"llvm.masked.load.{_get_suffix(vector)}.p0"
        return _call(builder, name, vector, address, _INT32(1), mask, ir.Constant(vector, None))

    return Vector(memory.dtype)(memory, types.int64, types.int32), emit


@intrinsic
def store(typing: Any, memory: Any, index: Any, vector: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        builder.store(values[2], _get_address(context, builder, signature, values)[1], align=1)

    return types.void(memory, types.int64, Vector(memory.dtype)), emit


@intrinsic
def prefetch(typing: Any, memory: Any, index: Any) -> Any:
    """Ask for one cache line to be brought to the second-level cache. Any address is safe."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        address = builder.bitcast(
            _get_address(context, builder, signature, values)[1], cgutils.voidptr_t
        )
        _call(builder, "llvm.prefetch.p0", ir.VoidType(), address, _INT32(0), _INT32(2), _INT32(1))

    return types.void(memory, types.int64), emit


@inlined
def prefetch_vector(memory: Any, index: int) -> None:
    for line in range(VECTOR_BYTES // 64):
        prefetch(memory, index + line * (lanes(memory) * 64 // VECTOR_BYTES))


@intrinsic
def lowest_bit(typing: Any, word: Any) -> Any:
    """The position of the lowest set bit, or 64 if there is none."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.cttz(values[0], cgutils.false_bit)

    return types.int64(types.uint64), emit
