"""Learns what a chat template reads and writes, by rendering probes."""
