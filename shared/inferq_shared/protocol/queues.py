"""The names of the queues, which both the database and Redis hold."""


def model_queue(model: str) -> str:
    """Single jobs wait here for any worker of the model."""
    return f"inferq.model.{model}"


def worker_queue(worker_id: str) -> str:
    """Batch lines go to one chosen worker, so that neighbours share its prefix cache."""
    return f"inferq.{worker_id}"
