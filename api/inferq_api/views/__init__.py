"""Stored jobs and batches as callers see them."""
