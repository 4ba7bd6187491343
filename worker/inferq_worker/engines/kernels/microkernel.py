"""The innermost loop of a matrix product: a few rows times one block of one panel, summed in 32-bit integers.

A word is 32 bits of a row: two 16-bit numbers or four 8-bit ones. One instruction takes the dot product of a word with
each of a register's columns. The weights' type chooses the instruction:

    int16   times 16-bit rows
    int8    widened, and then the same
    uint8   times 8-bit rows, with VNNI, which wants one side unsigned
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from inferq_worker.engines.kernels.compiler import call, primitive
from inferq_worker.engines.kernels.vectors import FEATURES, FLOATS, INTEGERS, LANES, broadcast

if "+avx2" not in FEATURES or (LANES == 16 and "+avx512bw" not in FEATURES):
    raise ImportError("the processor lacks AVX2")

HAS_VNNI = "+avx512vnni" in FEATURES
BLOCK_WORDS = 64
# A tile's sums fill three quarters of the registers.
PANEL = 2 * LANES
TILE_ROWS = 12 if LANES == 16 else 6

_LINE_BYTES = 64
_SIZE = ir.IntType(64)
_PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)


@primitive
def add_tile(_: Any, sums: Any, rows: Any, scales: Any, weights: Any, ahead: Any, stride: Any) -> Any:
    """sums[r] += scales[r] * (rows[r] @ weights), for at most TILE_ROWS rows.

    Takes [rows, PANEL], [rows, a block], [rows] and [words, PANEL, a word]. At word k it prefetches the weights that
    lie `ahead + k * stride` bytes on.
    """

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
        arrays = [context.make_array(signature.args[i])(context, builder, values[i]) for i in range(4)]
        count, words = (builder.extract_value(arrays[i].shape, 0) for i in (1, 3))
        done = builder.append_basic_block()
        switch = builder.switch(count, done)
        for number in range(1, TILE_ROWS + 1):
            switch.add_case(number, case := builder.append_basic_block())
            builder.position_at_end(case)
            _emit_tile(builder, number, weights.dtype, [array.data for array in arrays], words, *values[4:])
            builder.branch(done)
        builder.position_at_end(done)

    return types.none(sums, rows, scales, weights, types.intp, types.intp), emit


def _emit_tile(builder: Any, count: int, dtype: Any, pointers: Any, words: Any, ahead: Any, stride: Any) -> None:
    sums, rows, scales, weights = pointers
    stored = ir.VectorType(ir.IntType(8), 2 * LANES) if dtype == types.int8 else INTEGERS
    word_bytes = PANEL * (2 if dtype == types.int8 else 4)

    def at(pointer: Any, pointee: Any, index: Any, constant: int = 0) -> Any:
        return builder.gep(builder.gep(builder.bitcast(pointer, pointee.as_pointer()), [index]), [_SIZE(constant)])

    def prefetch(pointer: Any, index: Any, constant: int) -> None:
        read, first_level, data = (ir.IntType(32)(hint) for hint in (0, 3, 1))
        place = at(pointer, ir.IntType(8), index, constant)
        call(builder, "llvm.prefetch.p0", ir.VoidType(), place, read, first_level, data)

    totals = [[cgutils.alloca_once_value(builder, INTEGERS(None)) for _ in range(2)] for _ in range(count)]
    with cgutils.for_range(builder, words) as loop:
        for line in range(0, word_bytes, _LINE_BYTES):
            prefetch(weights, builder.add(ahead, builder.mul(loop.index, stride)), line)
        if count > TILE_ROWS // 2:
            prefetch(rows, builder.mul(loop.index, _SIZE(4 * count)), 4 * count * BLOCK_WORDS)
        columns = [builder.load(at(weights, stored, builder.mul(loop.index, _SIZE(2)), i), align=1) for i in range(2)]
        if dtype == types.int8:
            columns = [builder.bitcast(builder.sext(column, _PAIRS), INTEGERS) for column in columns]
        for row, pair in enumerate(totals):
            word = broadcast(builder, builder.load(at(rows, ir.IntType(32), loop.index, row * BLOCK_WORDS)))
            for column, total in zip(columns, pair, strict=True):
                builder.store(_add_dot_products(builder, dtype, builder.load(total), column, word), total)
    for row, pair in enumerate(totals):
        scale = broadcast(builder, builder.load(builder.gep(scales, [_SIZE(row)])))
        for i, total in enumerate(pair):
            place, new = at(sums, FLOATS, _SIZE(2 * row + i)), builder.sitofp(builder.load(total), FLOATS)
            fused = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, new, scale, builder.load(place, align=4))
            builder.store(fused, place, align=4)


def _add_dot_products(builder: Any, dtype: Any, total: Any, column: Any, word: Any) -> Any:
    if HAS_VNNI:
        name = "vpdpbusd" if dtype == types.uint8 else "vpdpwssd"
        return call(builder, f"llvm.x86.avx512.{name}.512", INTEGERS, total, column, word)
    name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
    pairs = (builder.bitcast(operand, _PAIRS) for operand in (column, word))
    return builder.add(total, call(builder, f"llvm.x86.{name}", INTEGERS, *pairs))
