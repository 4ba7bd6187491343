"""Background work: getting stored jobs to workers, batch files, webhooks and pruning."""
