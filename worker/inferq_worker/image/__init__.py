"""Image generation above the engine."""
