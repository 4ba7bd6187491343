"""Models for the tests. Each engine's are apart, so that one can be used without the others' libraries."""
