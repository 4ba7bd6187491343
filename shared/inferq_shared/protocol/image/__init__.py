"""The kind image."""
