"""Embedding and reranking above the engine."""
