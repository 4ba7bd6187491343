"""The HTTP interface: access, limits, wire formats and routes."""
