"""Engines: the only code that imports a model library. settings/engines.py in the shared package lists them."""
