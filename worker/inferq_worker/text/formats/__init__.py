"""How a model writes reasoning, content and tool calls, as data for the parsers and for grammars."""
