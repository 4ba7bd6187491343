"""A worker: one resident model behind a Celery consumer."""
