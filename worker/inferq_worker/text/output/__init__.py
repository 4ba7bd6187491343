"""From an answer's bytes to its deltas: reasoning, stop strings and tool calls."""
