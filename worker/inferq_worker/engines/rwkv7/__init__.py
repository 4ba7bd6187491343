"""The rwkv engine."""
