"""CPU kernels for work that takes torch a chain of operators. numba compiles them for the processor at hand."""
