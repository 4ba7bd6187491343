"""Delivers webhooks, signed as Standard Webhooks, at least once."""

import asyncio
import ipaddress
import logging
from contextlib import suppress
from datetime import UTC, datetime

import httpx
import standardwebhooks

from inferq_api.views.batches import batch_to_json
from inferq_api.views.jobs import for_sending
from inferq_api.views.responses import read_response
from inferq_shared import jsontext, outbound
from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import DEFAULT_OWNER, Json
from inferq_shared.protocol.responses.ids import RESPONSE_PREFIX
from inferq_shared.settings import Settings
from inferq_shared.store import batches, jobs, responses, webhooks
from inferq_shared.store.database import Database

log = logging.getLogger(__name__)

RETRY_DELAYS_S = (1, 5, 30, 300, 1800, 2 * 3600, 5 * 3600, 10 * 3600, 24 * 3600)
_TIMEOUT_S = 15
_AT_ONCE = 64
_CHECK_INTERVAL_S = 0.5


class Webhooks:
    def __init__(self, database: Database, settings: Settings) -> None:
        self._database = database
        self._settings = settings
        self._sending: set[asyncio.Task[None]] = set()

    def check(self, url: str | None) -> None:
        """Refuse at submission what plainly cannot be delivered. A host name is judged at each delivery."""
        try:
            parsed = httpx.URL(url or "https://unused")
            if parsed.scheme not in ("http", "https") or not parsed.host:
                raise ValueError
        except (httpx.InvalidURL, ValueError):
            raise InferqError("webhook_url: expected an http(s) URL", param="webhook_url") from None
        with suppress(ValueError):
            address = ipaddress.ip_address("127.0.0.1" if parsed.host == "localhost" else parsed.host)
            if not outbound.is_permitted(str(address), self._settings.allowed_networks):
                raise InferqError(f"webhook_url: {outbound.not_public(parsed.host)}", param="webhook_url")

    def secret(self, owner: str) -> str:
        configured = self._settings.webhook_secret if owner == DEFAULT_OWNER else None
        return configured or self._database.write(webhooks.secret, owner)

    async def run(self) -> None:
        while True:
            with suppress(InferqError):
                room = _AT_ONCE - len(self._sending)
                if room and await asyncio.to_thread(self._database.read, webhooks.any_due):
                    for webhook in await asyncio.to_thread(
                        self._database.write, webhooks.take_due, room, 2 * _TIMEOUT_S
                    ):
                        self._sending.add(task := asyncio.create_task(self._deliver(webhook)))
                        task.add_done_callback(self._sending.discard)
            if self._sending:
                await asyncio.wait(self._sending, timeout=_CHECK_INTERVAL_S)
            else:
                await asyncio.sleep(_CHECK_INTERVAL_S)

    async def _deliver(self, webhook: webhooks.Webhook) -> None:
        retry_in_s = None
        try:
            await asyncio.wait_for(self._post(webhook), _TIMEOUT_S)
        except (InferqError, TimeoutError) as error:
            retry_in_s = next(iter(RETRY_DELAYS_S[webhook.tries - 1 :]), None)
            plan = f"Trying again in {retry_in_s} s." if retry_in_s else "Giving up."
            # Not the URL, which often holds a token.
            log.warning("The webhook for %s failed: %s. %s", webhook.subject_id, str(error) or "no answer", plan)
        with suppress(InferqError):
            await asyncio.to_thread(self._database.write, webhooks.settle, webhook.id, retry_in_s)

    async def _post(self, webhook: webhooks.Webhook) -> None:
        body, headers = await asyncio.to_thread(self._sign, webhook)
        allowed = self._settings.allowed_networks
        async with outbound.request("POST", httpx.URL(webhook.url), allowed, headers, content=body) as response:
            if not response.is_success:
                raise InferqError(f"the server answered {response.status_code}")

    def _sign(self, webhook: webhooks.Webhook) -> tuple[bytes, dict[str, str]]:
        event = {"id": webhook.id, "object": "event", "type": webhook.event, "created_at": int(webhook.created_at)}
        ended_at = datetime.fromtimestamp(webhook.created_at, UTC).isoformat()
        body = jsontext.dump({**event, "timestamp": ended_at, "data": self._subject(webhook.subject_id, webhook.owner)})
        now = datetime.now(UTC)
        return body, {
            "Content-Type": "application/json",
            "webhook-id": webhook.id,
            "webhook-timestamp": str(int(now.timestamp())),
            "webhook-signature": standardwebhooks.Webhook(self.secret(webhook.owner)).sign(
                webhook.id, now, body.decode()
            ),
        }

    def _subject(self, subject_id: str, owner: str) -> Json:
        try:
            if subject_id.startswith("batch_"):
                return batch_to_json(self._database.read(batches.get, subject_id, None))
            if subject_id.startswith(RESPONSE_PREFIX):
                return self._database.read(read_response, self._database.read(responses.get_job, subject_id, owner))
            return for_sending(self._database.read(jobs.get, subject_id, None)).to_json()
        except InferqError as error:
            if error.code != "not_found":
                raise
            return {"id": subject_id, "deleted": True}
