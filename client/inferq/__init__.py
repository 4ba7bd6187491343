"""The inferq command line."""
