"""The gateway: HTTP routes, the stream relay, and dispatch."""
