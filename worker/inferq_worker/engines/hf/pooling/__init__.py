"""Embedders and cross-encoders: models that read an input once, and pool it into a vector or a score."""
