"""What goes through Redis: job ids for workers, and live events for gateways. All of it may be lost."""
