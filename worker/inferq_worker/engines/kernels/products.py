"""Grouped matrix products: float16 weights, packed in panels, under 32-bit arithmetic."""

from typing import Any

import numpy as np
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numpy.typing import NDArray

from inferq_worker.engines.common.cells import Indices
from inferq_worker.engines.kernels.compiler import call, inner, kernel, parallel, primitive
from inferq_worker.engines.kernels.vectors import FEATURES, FLOATS, LANES, Floats, broadcast

if binding.get_process_triple().startswith("x86") and "+f16c" not in FEATURES:
    raise ImportError("the processor cannot convert float16")

# The bits of float16 numbers, for which numba has no type.
Halves = NDArray[np.int16]

# A micro-tile's sums fill three quarters of the registers.
_TILE_ROWS = 6
_TILE_VECTORS = 4 if LANES == 16 else 2
PANEL = _TILE_VECTORS * LANES
_PREFETCH_BYTES = 2048


@kernel
def multiply(rows: Floats, sources: Indices, bounds: Indices, panels: Halves) -> Floats:
    """Result r is rows[sources[r]] times matrix m, for r from bounds[m] to bounds[m + 1].

    The matrices are [matrices, outputs / PANEL, inputs, PANEL].
    """
    out = np.empty((len(sources), panels.shape[1] * PANEL), np.float32)
    used = np.flatnonzero(bounds[1:] != bounds[:-1])
    _multiply(len(used) * panels.shape[1], (rows, sources, bounds, used, panels, out))
    return out


@parallel
def _multiply(
    task: int, rows: Floats, sources: Indices, bounds: Indices, used: Indices, panels: Halves, out: Floats
) -> None:
    matrix, panel = used[task // panels.shape[1]], task % panels.shape[1]
    first, last = bounds[matrix], bounds[matrix + 1]
    for remaining in range(-(-(last - first) // _TILE_ROWS), 0, -1):
        count = -(-(last - first) // remaining)
        _any_tile(count, (rows, sources[first:], panels[matrix, panel], out[first, panel * PANEL :], out.shape[1]))
        first += count


def _tile(count: int) -> Any:
    """The micro-kernel: `count` rows times one panel. Results go to `out`, each row `stride` after the last."""

    @primitive
    def run(_: Any, rows: Any, sources: Any, panel: Any, out: Any, stride: Any) -> Any:
        def emit(context: Any, builder: Any, signature: Any, values: Any) -> None:
            arrays = zip(signature.args[:4], values, strict=False)
            rows, sources, panel, out = (context.make_array(kind)(context, builder, array) for kind, array in arrays)
            depth, number = builder.extract_value(panel.shape, 0), ir.IntType(64)

            def at(pointer: Any, place: Any, pointee: Any) -> Any:
                return builder.bitcast(builder.gep(pointer, [place], inbounds=True), pointee.as_pointer())

            indices = (builder.load(builder.gep(sources.data, [number(row)])) for row in range(count))
            inputs = [builder.gep(rows.data, [builder.mul(index, depth)]) for index in indices]
            sums = [[cgutils.alloca_once_value(builder, FLOATS(None)) for _ in range(_TILE_VECTORS)] for _ in inputs]
            with cgutils.for_range(builder, depth) as loop:
                line = builder.gep(panel.data, [builder.mul(loop.index, number(PANEL))])
                for ahead in range(_PREFETCH_BYTES // 2, _PREFETCH_BYTES // 2 + PANEL, 32):
                    hints = (ir.IntType(32)(hint) for hint in (0, 3, 1))
                    call(builder, "llvm.prefetch.p0", ir.VoidType(), at(line, number(ahead), ir.IntType(8)), *hints)
                halves = (at(line, number(i), ir.VectorType(ir.HalfType(), LANES)) for i in range(0, PANEL, LANES))
                weights = [builder.fpext(builder.load(half, align=2), FLOATS) for half in halves]
                for pointer, row in zip(inputs, sums, strict=True):
                    value = broadcast(builder, builder.load(builder.gep(pointer, [loop.index])))
                    for weight, total in zip(weights, row, strict=True):
                        fused = call(builder, f"llvm.fmuladd.v{LANES}f32", FLOATS, value, weight, builder.load(total))
                        builder.store(fused, total)
            for place, row in enumerate(sums):
                line = builder.gep(out.data, [builder.mul(values[4], number(place))])
                for i, total in enumerate(row):
                    builder.store(builder.load(total), at(line, number(i * LANES), FLOATS), align=4)

        return types.none(rows, sources, panel, out, types.intp), emit

    return run


_TILE_1, _TILE_2, _TILE_3, _TILE_4, _TILE_5, _TILE_6 = map(_tile, range(1, _TILE_ROWS + 1))


@inner
def _any_tile(count: int, arguments: Any) -> None:
    if count == 6:
        _TILE_6(*arguments)
    elif count == 5:
        _TILE_5(*arguments)
    elif count == 4:
        _TILE_4(*arguments)
    elif count == 3:
        _TILE_3(*arguments)
    elif count == 2:
        _TILE_2(*arguments)
    else:
        _TILE_1(*arguments)
