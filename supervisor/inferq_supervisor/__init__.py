"""`inferq up` and `inferq worker`: child processes, replicas, loading on demand and memory budgets."""
