"""What crosses the API: jobs, their kinds, and each kind's requests and results."""
