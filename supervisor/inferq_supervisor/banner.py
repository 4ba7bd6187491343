"""What `inferq up` prints once it can be used."""

import json
import shlex
from collections.abc import Sequence

import httpx

from inferq_shared.protocol.kinds import KINDS
from inferq_shared.settings import Settings
from inferq_shared.store.supervisors import SupervisorRecord


def print_if_ready(settings: Settings, records: Sequence[SupervisorRecord], needs_key: bool) -> bool:
    """Ready means that the gateway answers, that every resident model has loaded or failed, and that not all failed."""
    url = settings.gateway_url
    usable = next((record for record in records if not record.error), None)
    if not usable or any(r.state == "loading" and not r.error for r in records if r.resident) or not _answers(url):
        return False
    kind = KINDS[(usable.kinds or usable.possible_kinds)[0]]
    key = ' -H "Authorization: Bearer $INFERQ_API_KEY"' if needs_key else ""
    curl = f"curl -sN {url}{kind.endpoint}{key} -d {shlex.quote(json.dumps({'model': usable.model, **kind.example}))}"
    print(f"\ninferq is ready at {url}, which is also its dashboard. Try:\n\n  {curl}\n", flush=True)
    return True


def _answers(url: str) -> bool:
    try:
        # Plain HTTP to this machine, so no certificates need loading.
        return httpx.get(f"{url}/health", trust_env=False, verify=False).is_success
    except httpx.TransportError:
        return False
