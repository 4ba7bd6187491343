"""Jobs in brief, for lists that are polled: the start of the prompt, and no result."""

from functools import lru_cache

from inferq_shared.jobs import Job, Json
from inferq_shared.store import jobs
from inferq_shared.store.database import Database

_PREVIEW_CHARS = 200


class Previews:
    """A request never changes and can hold megabytes of pictures, so each is read once."""

    def __init__(self, database: Database) -> None:
        self._preview = lru_cache(4096)(lambda job_id: _prompt(database.read(jobs.request, job_id))[:_PREVIEW_CHARS])

    def brief(self, job: Job) -> Json:
        shown = {name: value for name, value in job.to_json().items() if name not in ("result", "cached")}
        return {**shown, "preview": self._preview(job.id)}


def _prompt(request: Json | None) -> str:
    """The text of the prompt, or of the user's last message. A prompt of tokens has none."""
    if not request:
        return ""
    said = [message["content"] for message in request.get("messages") or () if message["role"] == "user"]
    prompt = said[-1] if said else request.get("prompt") or ""
    parts = prompt if isinstance(prompt, list) else [prompt]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return " ".join(text for text in texts if isinstance(text, str))
