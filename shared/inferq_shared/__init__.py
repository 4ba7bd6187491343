"""What the gateway, the workers and the command line have in common."""
