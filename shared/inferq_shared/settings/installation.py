"""The settings of a whole installation."""

import ipaddress
import os
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork, field_validator

from inferq_shared.errors import InferqError
from inferq_shared.settings.model import ModelSettings

_HANDOVER_VARIABLE = "_INFERQ_SETTINGS"


class Address(BaseModel):
    """The settings that a client needs too."""

    model_config = ConfigDict(extra="forbid")

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    url: str | None = None
    api_key: str | None = Field(None, min_length=1, repr=False)

    @property
    def gateway_url(self) -> str:
        """Where this machine reaches its own gateway."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"


class Settings(Address):
    data_dir: Path = Path("inferq-data")
    database_url: str | None = Field(None, repr=False)
    redis_url: str | None = Field(None, pattern=r"^(rediss?|unix|sentinels?)://", repr=False)
    # How long a silent worker keeps its jobs. Too short, and a stalled worker's jobs run twice.
    lease_s: float = Field(6, ge=1)
    # How long a worker that is told to stop goes on with its jobs before it hands them back.
    drain_s: float = Field(10, ge=0)
    # An engine step that takes longer is taken for a hang, and the worker is replaced.
    hang_timeout_s: float = Field(600, gt=0)
    max_unfinished_jobs: int = Field(500_000, ge=1)
    max_subscribers: int = Field(10_000, ge=1)
    # Ended jobs, batches and files older than this are deleted. By default they are kept.
    keep_results_s: float | None = Field(None, gt=0)
    cors_origins: list[str] = []
    webhook_secret: str | None = Field(None, pattern=r"^whsec_[A-Za-z0-9+/]{32,}={0,2}$", repr=False)
    # How long a deterministic request's answer is reused for. 0 turns that off, except within a batch.
    reuse_answers_s: float = Field(3600, ge=0)
    # Private networks that users' URLs may reach. Each one is open to every caller.
    allowed_networks: list[IPvAnyNetwork] = []
    models: dict[str, ModelSettings] = {}
    # What one supervisor's workers may take together: of RAM, and of each GPU. Too little, and models keep swapping.
    memory_budget_mb: int | None = Field(None, ge=1)
    vram_budget_mb: int | None = Field(None, ge=1)

    @field_validator("models")
    @classmethod
    def _each_name_has_one_model(cls, models: dict[str, ModelSettings]) -> dict[str, ModelSettings]:
        named = {name: name for name in models}
        for name, model in models.items():
            for alias in model.aliases:
                if named.setdefault(alias, name) != name:
                    raise ValueError(f"{alias!r}, an alias of {name}, already names {named[alias]}")
        return models

    @property
    def broker_url(self) -> str:
        return self.redis_url or "redis://127.0.0.1:6379/0"

    def serving(self, names: list[str]) -> "Settings":
        """These settings with only the named models. A name that is not configured is a hub id or a path."""
        models = {name: self.models.get(name) or ModelSettings(source=name) for name in names}
        return self.model_copy(update={"models": models})

    def as_environment(self) -> dict[str, str]:
        """The environment for a child process, which reads it with `inherited_settings`."""
        return {**os.environ, _HANDOVER_VARIABLE: self.model_dump_json()}


def inherited_settings() -> Settings:
    return Settings.model_validate_json(os.environ[_HANDOVER_VARIABLE])


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"


def require_safe_address(settings: Settings, has_stored_keys: bool = False) -> None:
    if not settings.api_key and not has_stored_keys and not is_loopback(settings.host):
        raise InferqError(
            f"Listening on {settings.host} lets other machines in. Set INFERQ_API_KEY, or run: inferq keys create"
        )
