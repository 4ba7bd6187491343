"""The kinds embedding and rerank."""
