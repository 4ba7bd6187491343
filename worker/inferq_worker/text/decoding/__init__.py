"""From a prompt's tokens to an answer's: scheduling, sampling and grammars."""
