"""Models' weights, packed for the CPU's integer products."""
