"""Compiles kernels, and runs them on torch's threads."""

import ctypes
import hashlib
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
import torch
from llvmlite import binding, ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic
from platformdirs import user_cache_path

Function = TypeVar("Function", bound=Callable[..., Any])

# Sums may be reordered, but NaN and infinity keep their meaning.
_OPTIONS = {"fastmath": {"reassoc", "contract", "nsz"}, "error_model": "numpy"}
# Without numba's allocator a view needs no reference count, for which threads would contend.
_INNER_OPTIONS = {**_OPTIONS, "_nrt": False, "no_cpython_wrapper": True, "no_cfunc_wrapper": True}
_INTEGER = ir.IntType(32)

# numba notices a change to a kernel's own file, and not to the files that it calls into.
_sources = b"".join(path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py")))
numba.config.CACHE_DIR = str(user_cache_path("inferq") / "kernels" / hashlib.sha256(_sources).hexdigest()[:16])
# numba's own threads would be a second pool, and each pool spins on the cores while the other works.
for _name in ("GOMP_parallel", "omp_get_max_threads"):
    binding.add_symbol(_name, ctypes.cast(ctypes.CDLL(torch._C.__file__)[_name], ctypes.c_void_p).value)
# Most loops here are a few registers long. Unrolled, they run no faster, and take twice as long to compile.
binding.set_option("", "-unroll-runtime=false")
thread_count = types.ExternalFunction("omp_get_max_threads", types.intc())


def kernel(function: Function) -> Function:
    """For Python to call. Nothing in a kernel checks bounds."""
    compiled = numba.njit(function, nogil=True, **_OPTIONS)
    # With no folder to write to, it is compiled at each start.
    with suppress(RuntimeError):
        compiled.enable_caching()
    return cast(Function, compiled)


def inner(function: Function) -> Function:
    """For kernels to call."""
    return cast(Function, numba.njit(function, forceinline=True, **_INNER_OPTIONS))


def primitive(function: Callable[..., Any]) -> Callable[..., Any]:
    """An operation written in LLVM's terms. It takes the arguments' types, and returns a signature and an emitter."""
    return cast(Callable[..., Any], intrinsic(function))


def parallel(function: Callable[..., None]) -> Callable[[int, tuple[Any, ...]], None]:
    """Turn `function(index, *arguments)` into one of `(count, arguments)`, whose indices the free threads take."""
    task = numba.njit(function, **_INNER_OPTIONS)

    @primitive
    def run(typing: Any, count: Any, arguments: Any) -> Any:
        signature = numba.typeof(task).get_call_type(typing, (types.intp, *arguments), {})
        compiled = task.overloads[signature.args]

        def emit(context: Any, builder: Any, _: Any, values: Any) -> None:
            context.add_linking_libs([compiled.library])
            zero, one = (context.get_constant(types.intp, number) for number in (0, 1))
            shared = cgutils.alloca_once_value(builder, cgutils.make_anonymous_struct(builder, [zero, *values]))
            name = builder.module.get_unique_name(function.__name__)
            thread = ir.Function(builder.module, ir.FunctionType(ir.VoidType(), [shared.type]), name)
            _emit_thread(context, thread, compiled)
            # Zero threads means as many as torch was told to use.
            threads = builder.zext(builder.icmp_signed("<=", values[0], one), _INTEGER)
            pointers = (builder.bitcast(pointer, cgutils.voidptr_t) for pointer in (thread, shared))
            call(builder, "GOMP_parallel", ir.VoidType(), *pointers, threads, _INTEGER(0))

        return types.none(types.intp, arguments), emit

    return run


def call(builder: Any, name: str, result: Any, *arguments: Any) -> Any:
    kind = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(cgutils.get_or_insert_function(builder.module, kind, name), arguments)


def _emit_thread(context: Any, thread: Any, task: Any) -> None:
    thread.linkage = "internal"
    builder = ir.IRBuilder(thread.append_basic_block())
    following, count, arguments = (cgutils.gep_inbounds(builder, thread.args[0], 0, field) for field in range(3))
    loop = builder.append_basic_block()
    builder.branch(loop)
    builder.position_at_end(loop)
    index = builder.atomic_rmw("add", following, context.get_constant(types.intp, 1), "monotonic")
    with builder.if_then(builder.icmp_signed(">=", index, builder.load(count))):
        builder.ret_void()
    unpacked = cgutils.unpack_tuple(builder, builder.load(arguments))
    context.call_internal_no_propagate(builder, task.fndesc, task.signature, [index, *unpacked])
    builder.branch(loop)
