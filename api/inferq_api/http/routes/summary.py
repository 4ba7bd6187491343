"""/v1/summary: queues and totals as JSON, cheap enough to poll."""

import time
from collections import defaultdict

from fastapi import APIRouter

from inferq_api.http.dependencies import IsAdmin, Owner, TheGateway
from inferq_api.http.replies import Reply
from inferq_shared.protocol.jobs import Json
from inferq_shared.store import counters

router = APIRouter()


@router.get("/v1/summary")
def summary(gateway: TheGateway, owner: Owner, admin: IsAdmin) -> Reply:
    """An admin key gets the whole fleet's figures. Another gets the queues of its own jobs, and no totals."""
    queues: defaultdict[str, Json] = defaultdict(lambda: {"queued": 0, "running": 0, "oldest_queued_s": None})
    catalog = gateway.catalogs.recent()
    for model, status, count, age_s in gateway.depths.read(None if admin else owner):
        queues[model][status] = count
        if status == "queued":
            queues[model]["oldest_queued_s"] = age_s
            if waiting := catalog.why_waiting(model):
                queues[model]["waiting"] = waiting
    totals = None
    if admin:
        totals = dict.fromkeys(counters.TOTALS, 0)
        for _, name, total in gateway.database.read(counters.totals):
            if name in totals:
                totals[name] += int(total)
    return Reply({"object": "summary", "time": time.time(), "admin": admin, "queues": queues, "totals": totals})
