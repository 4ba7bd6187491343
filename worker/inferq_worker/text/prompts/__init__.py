"""From a request to its prompt's tokens: templates and pictures."""
