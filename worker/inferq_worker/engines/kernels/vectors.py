"""A register of floats as a numba value. LLVM does not keep a tile of sums in registers when given plain loops."""

import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import config, types
from numba.extending import lower_builtin, models, register_model, type_callable
from numpy.typing import NDArray

from inferq_worker.engines.kernels.compiler import call, inner, primitive

Floats = NDArray[np.float32]
# Keys and values: float32, or the bits of float16.
Cache = NDArray[np.float32] | NDArray[np.uint16]

FEATURES = (config.CPU_FEATURES or binding.get_host_cpu_features().flatten()).split(",")
LANES = 16 if "+avx512f" in FEATURES else 8 if "+avx" in FEATURES else 4
FLOATS = ir.VectorType(ir.FloatType(), LANES)
INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_LANE_BITS = [1 << power for power in range(LANES.bit_length() - 1)]
# Adding it rounds a float to a whole number, and leaves that in the lowest bits.
_ROUNDER = 1.5 * 2**23


class _VectorType(types.Type):  # type: ignore[misc]
    pass


_VECTOR = _VectorType("vector")
register_model(_VectorType)(lambda manager, kind: models.PrimitiveModel(manager, kind, FLOATS))


def _define(operation: Any, emit: Callable[..., Any]) -> None:
    type_callable(operation)(lambda _: lambda left, right: _VECTOR if left == right == _VECTOR else None)
    lower_builtin(operation, _VECTOR, _VECTOR)(lambda _, builder, __, values: emit(builder, *values))


_define(operator.add, lambda builder, a, b: builder.fadd(a, b, flags=["contract"]))
_define(operator.sub, lambda builder, a, b: builder.fsub(a, b, flags=["contract"]))
_define(operator.mul, lambda builder, a, b: builder.fmul(a, b, flags=["contract"]))
_define(operator.truediv, lambda builder, a, b: builder.fdiv(a, b))


def address(context: Any, builder: Any, signature: Any, values: Any, pointee: Any) -> Any:
    """Arrays are contiguous, and places in them are counted as if they were flat."""
    array = context.make_array(signature.args[0])(context, builder, values[0])
    return builder.bitcast(builder.gep(array.data, [values[1]], inbounds=True), pointee.as_pointer())


def broadcast(builder: Any, number: Any) -> Any:
    first = builder.insert_element(ir.VectorType(number.type, LANES)(None), number, ir.IntType(32)(0))
    return builder.shuffle_vector(first, first, INTEGERS(None))


def _stored_as(dtype: Any) -> Any:
    """numba has no float16, so an array of uint16 stands for one."""
    number = {types.float32: ir.FloatType(), types.uint16: ir.HalfType()}.get(dtype) or ir.IntType(dtype.bitwidth)
    return ir.VectorType(number, LANES)


@primitive
def load(_: Any, array: Any, place: Any) -> Any:
    """From float32 or float16."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        stored = builder.load(address(context, builder, signature, values, _stored_as(array.dtype)), align=1)
        return builder.fpext(stored, FLOATS)

    return _VECTOR(array, types.intp), emit


@primitive
def store(_: Any, array: Any, place: Any, vector: Any) -> Any:
    """As the array's type. Integers must be whole and within its range."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        kind = _stored_as(array.dtype)
        if isinstance(kind.element, ir.IntType):
            low_bits = builder.bitcast(builder.fadd(values[2], FLOATS([_ROUNDER] * LANES)), INTEGERS)
            stored = builder.trunc(low_bits, kind)
        else:
            stored = builder.fptrunc(values[2], kind)
        builder.store(stored, address(context, builder, signature, values, kind), align=1)

    return types.none(array, types.intp, vector), emit


@primitive
def pair(_: Any, low: Any, high: Any) -> Any:
    """Each lane's bits hold two 16-bit integers: these numbers, rounded."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        rounded = (builder.fadd(value, FLOATS([_ROUNDER] * LANES), flags=["contract"]) for value in values)
        first, second = (builder.bitcast(value, INTEGERS) for value in rounded)
        both = builder.or_(builder.and_(first, INTEGERS([0xFFFF] * LANES)), builder.shl(second, INTEGERS([16] * LANES)))
        return builder.bitcast(both, FLOATS)

    return _VECTOR(low, high), emit


@primitive
def square_root(_: Any, vector: Any) -> Any:
    return _VECTOR(vector), lambda _, builder, __, values: call(builder, f"llvm.sqrt.v{LANES}f32", FLOATS, values[0])


@primitive
def spread(_: Any, array: Any, place: Any) -> Any:
    """One number of an array, in every lane."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return broadcast(builder, builder.load(address(context, builder, signature, values, ir.FloatType())))

    return _VECTOR(array, types.intp), emit


def emit_prefetch(builder: Any, place: Any, level: int) -> None:
    read, locality, data = (ir.IntType(32)(number) for number in (0, 4 - level, 1))
    call(builder, "llvm.prefetch.p0", ir.VoidType(), place, read, locality, data)


@primitive
def prefetch(_: Any, array: Any, place: Any) -> Any:
    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        emit_prefetch(builder, address(context, builder, signature, values, ir.IntType(8)), level=2)

    return types.none(array, types.intp), emit


def _partners(builder: Any, lanes: Any, bit: int) -> Any:
    return builder.shuffle_vector(lanes, lanes, INTEGERS([lane ^ bit for lane in range(LANES)]))


@primitive
def transpose(_: Any, source: Any, source_stride: Any, target: Any, target_stride: Any) -> Any:
    """A square of LANES rows, from the start of one array to the start of another."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        def places(which: int) -> list[Any]:
            array = context.make_array(signature.args[which])(context, builder, values[which])
            offsets = (builder.mul(values[which + 1], ir.IntType(64)(row)) for row in range(LANES))
            return [builder.bitcast(builder.gep(array.data, [offset]), FLOATS.as_pointer()) for offset in offsets]

        rows, half = [builder.load(place, align=4) for place in places(0)], LANES // 2
        zips = [INTEGERS([start + lane // 2 + lane % 2 * LANES for lane in range(LANES)]) for start in (0, half)]
        for _ in _LANE_BITS:
            rows = [builder.shuffle_vector(rows[i], rows[i + half], order) for i in range(half) for order in zips]
        for row, place in zip(rows, places(2), strict=True):
            builder.store(row, place, align=4)

    return types.none(source, types.intp, target, types.intp), emit


@primitive
def hadamard(_: Any, vector: Any) -> Any:
    """The Walsh-Hadamard transform of the lanes, unscaled."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        lanes = values[0]
        for bit in _LANE_BITS:
            signs = FLOATS([-1.0 if lane & bit else 1.0 for lane in range(LANES)])
            lanes = builder.fadd(
                builder.fmul(lanes, signs, flags=["contract"]), _partners(builder, lanes, bit), flags=["contract"]
            )
        return lanes

    return _VECTOR(vector), emit


@primitive
def full(_: Any, number: Any) -> Any:
    return _VECTOR(types.float32), lambda _, builder, __, values: broadcast(builder, values[0])


@primitive
def total(_: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return call(builder, f"llvm.vector.reduce.fadd.v{LANES}f32", ir.FloatType(), ir.FloatType()(0), values[0])

    return types.float32(vector), emit


@primitive
def highest_lane(_: Any, vector: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        # LLVM's own reduction takes the lanes one by one.
        lanes = values[0]
        for bit in _LANE_BITS:
            partners = _partners(builder, lanes, bit)
            lanes = builder.select(builder.fcmp_ordered("<", lanes, partners), partners, lanes)
        return builder.extract_element(lanes, ir.IntType(32)(0))

    return types.float32(vector), emit


@primitive
def scratch(_: Any, count: Any) -> Any:
    """An unfilled array that starts on a cache line, and lasts as long as the function that asks for it."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        memory = builder.alloca(ir.FloatType(), values[0])
        memory.align = 64
        array = context.make_array(signature.return_type)(context, builder)
        item_bytes = context.get_constant(types.intp, 4)
        context.populate_array(
            array, data=memory, shape=values, strides=[item_bytes], itemsize=item_bytes, meminfo=None
        )
        return array._getvalue()

    return types.float32[::1](types.intp), emit


@primitive
def if_less(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.select(builder.fcmp_ordered("<", *values[:2]), *values[2:])

    return _VECTOR(left, right, then, otherwise), emit


@primitive
def _as_exponent(_: Any, vector: Any) -> Any:
    """Move each lane's lowest bits to where a float has its exponent."""

    def emit(_: Any, builder: Any, __: Any, values: Any) -> Any:
        return builder.bitcast(builder.shl(builder.bitcast(values[0], INTEGERS), INTEGERS([23] * LANES)), FLOATS)

    return _VECTOR(vector), emit


_BIASED_ROUNDER = _ROUNDER + 127
_EXP2_TERMS = tuple(
    np.polynomial.Chebyshev.interpolate(np.exp2, 6, [-0.5, 0.5]).convert(kind=np.polynomial.Polynomial).coef[::-1]
)


@inner
def exp2(x: Any) -> Any:
    """For x up to 127. Below -100 it is zero, since arithmetic on subnormal numbers is slow."""
    shifted = x + full(_BIASED_ROUNDER)
    fraction = x - (shifted - full(_BIASED_ROUNDER))
    power = full(_EXP2_TERMS[0])
    for term in _EXP2_TERMS[1:]:
        power = power * fraction + full(term)
    return if_less(x, full(-100), full(0), power * _as_exponent(shifted))


@inner
def nearest(x: Any) -> Any:
    """The nearest whole number, for magnitudes under 2**22."""
    return (x + full(_ROUNDER)) - full(_ROUNDER)


@inner
def larger(left: Any, right: Any) -> Any:
    return if_less(left, right, right, left)


@inner
def highest(numbers: Floats) -> float:
    """Of whole registers. It may pass over a NaN."""
    best = load(numbers, 0)
    for i in range(LANES, len(numbers), LANES):
        best = larger(best, load(numbers, i))
    top: float = highest_lane(best)
    return top


@inner
def sigmoid(x: Any) -> Any:
    return full(1) / (full(1) + exp2(larger(x, full(-60)) * full(-np.log2(np.e))))


@inner
def silu(x: Any) -> Any:
    return x * sigmoid(x)


@inner
def soft_cap(scores: Any, cap: float) -> Any:
    """A cap of 0 is none."""
    return _tanh(scores / full(cap)) * full(cap) if cap else scores


@inner
def _tanh(x: Any) -> Any:
    """Near zero the exponential form would cancel, so the series stands in."""
    square = x * x
    series = x + x * square * (full(-1 / 3) + square * (full(2 / 15) + square * full(-17 / 315)))
    exponential = full(2) / (full(1) + exp2(larger(x, full(-20)) * full(-2 * np.log2(np.e)))) - full(1)
    return if_less(square, full(0.04), series, exponential)
