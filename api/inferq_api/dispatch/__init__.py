"""Background work: getting stored jobs to workers, and turning batch files into jobs and back."""
