"""Single jobs on their way to Redis. It takes a window of each queue, so its memory does not grow with the backlog."""

from collections import defaultdict, deque

from inferq_shared.redis.broker import Broker

WINDOW = 2000


class Outbox:
    """Any thread may add. The rest is for the dispatcher's. If it is lost, rescue fills it again from the database."""

    def __init__(self, broker: Broker) -> None:
        self._broker = broker
        self._added: deque[tuple[str, int, str]] = deque()
        self._waiting: defaultdict[tuple[str, int], deque[str]] = defaultdict(deque)

    def add(self, queue: str, priority: int, job_id: str) -> None:
        self._added.append((queue, priority, job_id))

    def flush(self) -> None:
        self._sort_added()
        for (queue, priority), job_ids in list(self._waiting.items()):
            for _ in range(min(len(job_ids), WINDOW - self._broker.queues.count_messages(queue, [priority]))):
                self._broker.send(queue, [job_ids[0]], priority)
                job_ids.popleft()
            if not job_ids:
                del self._waiting[queue, priority]

    def job_ids(self, queue: str) -> list[deque[str]]:
        self._sort_added()
        return [job_ids for (name, _), job_ids in self._waiting.items() if name == queue]

    def put_first(self, queue: str, jobs: list[tuple[str, int]]) -> None:
        """Jobs that have already waited once, in order."""
        for job_id, priority in reversed(jobs):
            self._waiting[queue, priority].appendleft(job_id)

    def _sort_added(self) -> None:
        for _ in range(len(self._added)):
            queue, priority, job_id = self._added.popleft()
            self._waiting[queue, priority].append(job_id)
