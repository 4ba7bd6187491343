"""Text generation above the engines: prompts, scheduling, sampling and output."""
