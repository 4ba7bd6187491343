"""Learns what a running server is, and what it takes."""

import io
from contextlib import suppress
from dataclasses import dataclass, replace

from PIL import Image

from inferq_shared.errors import InferqError
from inferq_shared.protocol.jobs import Json, Kind
from inferq_shared.protocol.text.kinds import text_kinds
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.server.bodies import Bodies
from inferq_worker.engines.server.dialects import DIALECTS, LLAMA_SERVER, PLAIN, VLLM
from inferq_worker.engines.server.health import probe
from inferq_worker.engines.server.messages import data_url
from inferq_worker.engines.server.upstream import ServerFault, Upstream
from inferq_worker.text.picture import Picture

_LISTED_MODELS = 10


@dataclass(frozen=True)
class Server:
    upstream: Upstream
    bodies: Bodies
    slots: int
    kinds: tuple[Kind, ...]


async def discover(upstream: Upstream, settings: ModelSettings, takes_priority: bool) -> Server:
    """Raises ServerFault while the server cannot answer."""
    card = await find_card(upstream, settings)
    dialect, model = DIALECTS.get(str(card.get("owned_by")), PLAIN), card["id"]
    await probe(upstream, model)
    slots, vision = 1 if dialect.takes_one_request else settings.slots, True
    if dialect is LLAMA_SERVER:
        # A proxy may pass on only /v1.
        with suppress(ServerFault, InferqError):
            properties = await upstream.ask("../props")
            slots = min(slots, properties.get("total_slots") or slots)
            vision = (properties.get("modalities") or {}).get("vision", True)
    elif dialect is VLLM:
        vision = await _takes_pictures(upstream, model)
    bodies = Bodies(replace(dialect, takes_priority=takes_priority), model, card.get("max_model_len"))
    return Server(upstream, bodies, slots, text_kinds(vision))


async def find_card(upstream: Upstream, settings: ModelSettings) -> Json:
    cards: list[Json] = [card for card in (await upstream.ask("models")).get("data") or () if isinstance(card, dict)]
    if wanted := settings.upstream_model:
        # Ollama lists llama3 as llama3:latest. The probe shows whether the server knows the name.
        return (cards[0] if cards else {}) | {"id": wanted}
    if len(cards) != 1:
        names = ", ".join(str(card.get("id")) for card in cards[:_LISTED_MODELS])
        raise InferqError(f"The server lists {len(cards)} models. Set upstream_model to one: {names or 'it has none'}.")
    return cards[0]


async def _takes_pictures(upstream: Upstream, model: str) -> bool:
    Image.new("RGB", (64, 64)).save(file := io.BytesIO(), "PNG")
    content = [{"type": "image_url", "image_url": {"url": data_url(Picture(file.getvalue()))}}]
    try:
        body = {"model": model, "messages": [{"role": "user", "content": content}], "max_tokens": 1}
        await upstream.ask("chat/completions", body)
    except InferqError:
        return False
    return True
