"""Live events, from Redis to the callers who follow a job."""
