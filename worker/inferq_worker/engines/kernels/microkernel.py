"""The innermost loop of every matrix product: a tile of a few rows times a panel of two registers of columns.

A word is 32 bits of a row: a float, two 16-bit integers or four 8-bit ones. One instruction takes the dot product of a
word with each of a register's columns. The columns' type chooses the instruction:

    float32   times float32 rows
    int16     times 16-bit rows
    int8      widened, and then the same
    uint8     times 8-bit rows, with VNNI, which wants one side unsigned
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir
from numba import types
from numba.core import cgutils

from inferq_worker.engines.kernels.compiler import call, primitive
from inferq_worker.engines.kernels.vectors import FEATURES, FLOATS, INTEGERS, LANES, broadcast, emit_prefetch

HAS_INTEGER_PRODUCTS = ("+avx512bw" if LANES == 16 else "+avx2") in FEATURES
HAS_VNNI = "+avx512vnni" in FEATURES
PANEL = 2 * LANES
# A tile's sums fill three quarters of the registers.
TILE_ROWS = 12 if LANES == 16 else 6

_LINE_BYTES = 64
_SIZE = ir.IntType(64)
_PAIRS = ir.VectorType(ir.IntType(16), 2 * LANES)


class _Layout(NamedTuple):
    """In words: from one row to the next, and from one of a row's words to the next. Constants take no register."""

    row_stride: int
    word_stride: int


def tile_product(row_stride: int, word_stride: int, counts: Sequence[int]) -> Callable[..., None]:
    """Compiles `add_tile(sums, rows, scales, columns, words, prefetch)` for rows in this layout.

    It does sums[r] += scales[r] * (rows[r] @ columns), for a number of scales that is one of `counts`. `sums` is
    [rows, PANEL] and `columns` is [words, PANEL, a word]. Unless `prefetch` is None, step k asks for the columns that
    lie `prefetch[0] + k * prefetch[1]` bytes on, and for a share of the next tile's rows.
    """

    @primitive
    def add_tile(_: Any, sums: Any, rows: Any, scales: Any, columns: Any, words: Any, prefetch: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            arrays = [context.make_array(signature.args[i])(context, builder, values[i]) for i in range(4)]
            ahead = None if prefetch == types.none else cgutils.unpack_tuple(builder, values[5])
            tile = _Tile(builder, _Layout(row_stride, word_stride), columns.dtype, [array.data for array in arrays])
            done = builder.append_basic_block()
            switch = builder.switch(builder.extract_value(arrays[2].shape, 0), done)
            for count in counts:
                switch.add_case(count, case := builder.append_basic_block())
                builder.position_at_end(case)
                tile.emit(count, values[4], ahead)
                builder.branch(done)
            builder.position_at_end(done)

        return types.none(sums, rows, scales, columns, types.intp, prefetch), emit

    return add_tile


class _Tile:
    def __init__(self, builder: Any, layout: _Layout, dtype: Any, pointers: list[Any]) -> None:
        self._builder, self._layout, self._dtype = builder, layout, dtype
        self._sums, self._rows, self._scales, self._columns = pointers
        self._register = FLOATS if dtype == types.float32 else INTEGERS
        # Without the instructions, integer kernels still compile, and are never called.
        self._possible = dtype == types.float32 or HAS_INTEGER_PRODUCTS

    def emit(self, count: int, words: Any, ahead: Any) -> None:
        builder, register = self._builder, self._register
        totals = [[cgutils.alloca_once_value(builder, register(None)) for _ in range(2)] for _ in range(count)]
        with cgutils.for_range(builder, words if self._possible else _SIZE(0)) as loop:
            if ahead:
                self._prefetch(count, loop.index, *ahead)
            columns = [self._column(loop.index, half) for half in range(2)]
            for row, pair in enumerate(totals if self._possible else ()):
                place = builder.mul(loop.index, _SIZE(self._layout.word_stride))
                pointer = self._at(self._rows, register.element, place, row * self._layout.row_stride)
                word = broadcast(builder, builder.load(pointer))
                for column, total in zip(columns, pair, strict=True):
                    builder.store(self._add_dot_products(builder.load(total), column, word), total)
        for row, pair in enumerate(totals):
            scale = broadcast(builder, builder.load(builder.gep(self._scales, [_SIZE(row)])))
            for half, total in enumerate(pair):
                new = builder.load(total) if register == FLOATS else builder.sitofp(builder.load(total), FLOATS)
                place = self._at(self._sums, FLOATS, _SIZE(2 * row + half))
                builder.store(self._multiply_add(new, scale, builder.load(place, align=4)), place, align=4)

    def _column(self, word: Any, half: int) -> Any:
        builder, widened = self._builder, self._dtype == types.int8
        stored = ir.VectorType(ir.IntType(8), 2 * LANES) if widened else self._register
        column = builder.load(self._at(self._columns, stored, builder.mul(word, _SIZE(2)), half), align=1)
        return builder.bitcast(builder.sext(column, _PAIRS), INTEGERS) if widened else column

    def _add_dot_products(self, total: Any, column: Any, word: Any) -> Any:
        builder = self._builder
        if self._dtype == types.float32:
            return self._multiply_add(column, word, total)
        if HAS_VNNI:
            name = "vpdpbusd" if self._dtype == types.uint8 else "vpdpwssd"
            return call(builder, f"llvm.x86.avx512.{name}.512", INTEGERS, total, column, word)
        name = "avx512.pmaddw.d.512" if LANES == 16 else "avx2.pmadd.wd"
        pairs = (builder.bitcast(operand, _PAIRS) for operand in (column, word))
        return builder.add(total, call(builder, f"llvm.x86.{name}", INTEGERS, *pairs))

    def _multiply_add(self, *operands: Any) -> Any:
        return call(self._builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, *operands)

    def _prefetch(self, count: int, word: Any, start: Any, stride: Any) -> None:
        builder, byte = self._builder, ir.IntType(8)
        lines = range(0, PANEL * (2 if self._dtype == types.int8 else 4), _LINE_BYTES)
        offset = builder.add(start, builder.mul(word, stride))
        # More requests can be on their way from memory to the second-level cache than to the first.
        for line in lines:
            emit_prefetch(builder, self._at(self._columns, byte, offset, line), level=2)
        if count > TILE_ROWS // 2:
            share = builder.mul(word, _SIZE(4 * count))
            emit_prefetch(builder, self._at(self._rows, byte, share, 4 * count * self._layout.row_stride), level=1)

    def _at(self, pointer: Any, pointee: Any, index: Any, constant: int = 0) -> Any:
        builder = self._builder
        return builder.gep(builder.gep(builder.bitcast(pointer, pointee.as_pointer()), [index]), [_SIZE(constant)])
