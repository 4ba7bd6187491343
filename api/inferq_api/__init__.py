"""The gateway: it accepts jobs, dispatches them, and relays their events."""
