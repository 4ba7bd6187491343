"""A worker's share of the machine: cores, GPUs and memory."""
