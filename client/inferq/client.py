"""The Python client."""

import itertools
import json
import math
import time
import uuid
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator
from contextlib import closing, contextmanager
from dataclasses import replace
from typing import Any, Self, TypedDict, TypeVar, cast
from urllib.parse import quote

import numpy as np
from httpx_sse import EventSource

from inferq.connection import connect
from inferq.job import Event, Job
from inferq.prompts import Prompt, request_body
from inferq.retries import TRANSIENT_CODES, Patience, with_retries
from inferq_shared.errors import InferqError, not_found
from inferq_shared.protocol.embedding.vectors import Vectors
from inferq_shared.protocol.jobs import LAST_PRIORITY, Json, Kind, Status
from inferq_shared.protocol.kinds import EMBEDDING, RERANK

# Short enough for a proxy's idle timeout.
_LONG_POLL_S = 25
_PAGE_JOBS = 100
_TEXTS_A_JOB, _EMBEDDING_JOBS_AHEAD = 256, 32
# Errors that every input of a map would get.
_FATAL_CODES = (*TRANSIENT_CODES, "invalid_api_key", "forbidden")

_Frame = TypeVar("_Frame")


class Model(TypedDict):
    id: str
    aliases: list[str]
    state: str
    resident: bool
    kinds: list[Kind]
    path: str | None
    error: Json | None


class Client:
    """A gateway's jobs. Threads may share one client. Every failure is an InferqError.

    `url` and `api_key` default to the settings, which are read only for what is not given. Once the gateway has
    answered, a lost connection, a 429 or a 503 is tried again for `patience_s`.
    """

    def __init__(self, url: str | None = None, api_key: str | None = None, *, patience_s: float = 300) -> None:
        self._connection = connect(url, api_key)
        self._patience_s = patience_s
        self.url = self._connection.url

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._connection.close()

    def submit(
        self,
        prompt: Prompt,
        *,
        kind: Kind = "chat",
        system: str | None = None,
        priority: int | None = None,
        timeout_s: float | None = None,
        metadata: Json | None = None,
        webhook_url: str | None = None,
        wait_for_model: bool | None = None,
        idempotency_key: str | None = None,
        **fields: Any,
    ) -> Job:
        """Queue one job, however many tries that takes. `fields` go in the request: model, max_tokens and so on."""
        submission = {
            "kind": kind,
            "request": request_body(prompt, kind, system, fields),
            "priority": priority,
            "timeout_s": timeout_s,
            "metadata": metadata,
            "webhook_url": webhook_url,
            "wait_for_model": wait_for_model,
        }
        # Quoted, since a header holds only ASCII.
        key = quote(idempotency_key or uuid.uuid4().hex)
        headers = {"Idempotency-Key": key, "Content-Type": "application/json"}
        try:
            content = json.dumps(submission)
        except TypeError as error:
            raise InferqError(f"The request is not JSON: {error}.", "invalid_json") from None
        return Job.from_json(self._call("POST", "/v1/jobs", content=content, headers=headers))

    def run(self, prompt: Prompt, **options: Any) -> Job:
        """`submit`, then `wait`."""
        return self.wait(self.submit(prompt, **options))

    def get(self, job: Job | str) -> Job:
        return Job.from_json(self._call("GET", _path(job)))

    def wait(self, job: Job | str, wait_s: float = math.inf) -> Job:
        """The job once it has ended, however it ended, or as it stands after `wait_s`."""
        deadline = time.monotonic() + wait_s
        while True:
            poll_s = min(_LONG_POLL_S, max(0, deadline - time.monotonic()))
            job = Job.from_json(self._call("GET", _path(job), params={"wait": poll_s}))
            if job.ended or time.monotonic() >= deadline:
                return job

    def stream(self, job: Job | str) -> Generator[Event, None, None]:
        """The job's events from its beginning, each once, through lost connections. The last one holds the job."""
        patience, text = Patience(self._connection, self._patience_s), ""
        headers: dict[str, str] = {}
        for attempt in with_retries(patience):
            with attempt, self._connection.stream("GET", f"{_path(job)}/events", headers=headers) as response:
                patience.reset()
                # A keep-alive comment comes through as an event without data.
                for sent in (sent for sent in EventSource(response).iter_sse() if sent.data):
                    if sent.event == "error":
                        raise InferqError.from_json(sent.json()["error"])
                    event = Event(cast(Any, sent.event), sent.json(), text)
                    text = "" if event.name == "restart" else text + event.content
                    headers["Last-Event-ID"] = sent.id
                    yield replace(event, text=text)
                    if event.name == "done":
                        return
                raise InferqError(f"{self.url} closed the stream before the job ended.", "unavailable")

    def map(
        self,
        prompts: Iterable[Prompt],
        *,
        ahead: int = 256,
        priority: int = LAST_PRIORITY,
        idempotency_key: str | None = None,
        **options: Any,
    ) -> Generator[Job, None, None]:
        """An ended job for each prompt, in order, with `ahead` of them submitted at a time. `options` are `submit`'s.

        A prompt that is refused gives a failed job. Leaving early cancels the jobs that were submitted ahead, unless
        there is an `idempotency_key`, with which the same call picks them up.
        """
        if isinstance(prompts, str):
            raise InferqError("map takes many prompts. For one, use run.", param="prompts")
        pending: deque[Job] = deque()

        def first() -> Job:
            job = pending[0] if pending[0].ended else _or_refusal(self.wait, pending[0])
            pending.popleft()
            return job

        with self.cancelling(() if idempotency_key else pending):
            for index, prompt in enumerate(prompts):
                key = idempotency_key and f"{idempotency_key}-{index}"
                pending.append(_or_refusal(self.submit, prompt, priority=priority, idempotency_key=key, **options))
                if len(pending) >= ahead:
                    yield first()
            while pending:
                yield first()

    def embed(self, texts: str | Iterable[str], **options: Any) -> Vectors:
        """A row for each text, or one vector for a string. `options` are `submit`'s. The first failure is raised."""
        options = {"kind": EMBEDDING.name, "encoding_format": "base64", **options}
        if isinstance(texts, str):
            vector: Vectors = self.run(texts, **options).embeddings[0]
            return vector
        remaining, found = iter(texts), list[Vectors]()
        groups = iter(lambda: list(itertools.islice(remaining, _TEXTS_A_JOB)), [])
        if not options.get("model") and (first := next(groups, None)):
            # Left to choose again, the gateway could take a model that has loaded since, whose vectors do not compare.
            key = options.get("idempotency_key")
            own: dict[str, Any] = {**options, "idempotency_key": key and f"{key}-first"}
            (job,) = self.map([first], **own)
            options["model"], found = job.model, [job.embeddings]
        with closing(self.map(groups, **{"ahead": _EMBEDDING_JOBS_AHEAD, **options})) as jobs:
            try:
                found.extend(job.embeddings for job in jobs)
            except InferqError as error:
                raise error.prefixed(f"Of the texts from {sum(map(len, found)):,} on: " if found else "") from None
        return np.concatenate(found) if found else np.empty((0, 0), np.float32)

    def rerank(self, query: str, documents: Iterable[str], **options: Any) -> list[Json]:
        """Each document's `index`, `relevance_score` and `document`, the best first. `options` are `submit`'s."""
        if isinstance(documents, str):
            raise InferqError("rerank takes a list of documents.", param="documents")
        return list(self.run(query, kind=RERANK.name, documents=list(documents), **options).response()["results"])

    def table(self, frame: _Frame, prompt: str, **options: Any) -> _Frame:
        """A pandas or Polars frame with a prompt's answer for each row. `inferq.batch.frames.table` has the options."""
        from inferq.batch.frames import table

        return table(self._connection, frame, prompt, **options)

    def cancel(self, job: Job | str) -> Job:
        """A job that has already ended stays as it is."""
        return Job.from_json(self._call("POST", f"{_path(job)}/cancel"))

    @contextmanager
    def cancelling(self, jobs: Iterable[Job]) -> Iterator[None]:
        """If the block is left by an exception, Ctrl-C included, cancel what `jobs` holds by then."""
        try:
            yield
        except BaseException:
            # Newest first, so that cancelling one does not start the next. One try each: the caller wants to leave.
            for job in reversed([job for job in jobs if not job.ended]):
                try:
                    self._connection.call("POST", f"{_path(job)}/cancel")
                except InferqError as error:
                    if error.code in _FATAL_CODES:
                        break
            raise

    def jobs(
        self,
        *,
        status: Status | None = None,
        kind: Kind | None = None,
        model: str | None = None,
        batch_id: str | None = None,
        limit: int | None = None,
    ) -> Iterator[Job]:
        """Newest first, read a page at a time."""
        filters = {"status": status, "kind": kind, "model": model, "batch_id": batch_id}
        params: Json = {name: value for name, value in filters.items() if value is not None}
        left = math.inf if limit is None else limit
        while left > 0:
            page = self._call("GET", "/v1/jobs", params={**params, "limit": min(left, _PAGE_JOBS)})
            yield from map(Job.from_json, page["data"])
            left = left - len(page["data"]) if page["has_more"] else 0
            params["after"] = page["last_id"]

    def models(self) -> list[Model]:
        return list(self._call("GET", "/v1/models")["data"])

    def workers(self) -> list[Json]:
        return list(self._call("GET", "/v1/workers")["data"])

    def _call(self, method: str, path: str, **options: Any) -> Any:
        retrying = with_retries(Patience(self._connection, self._patience_s))
        return retrying(self._connection.call, method, path, **options)


def _path(job: Job | str) -> str:
    job_id = job if isinstance(job, str) else job.id
    # These would name another route.
    if not job_id.strip("."):
        raise not_found("job", job_id)
    return f"/v1/jobs/{quote(job_id, safe='')}"


def _or_refusal(call: Callable[..., Job], *arguments: Any, **options: Any) -> Job:
    try:
        return call(*arguments, **options)
    except InferqError as error:
        if error.code in _FATAL_CODES:
            raise
        return Job.refused(error)
