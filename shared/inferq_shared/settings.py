"""Settings, from the command line, then `INFERQ_*` variables and `.env`, then `inferq.toml`."""

import ipaddress
import os
import re
import tomllib
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from dotenv import load_dotenv
from pydantic import BaseModel, ConfigDict, Field, IPvAnyNetwork, ValidationError, field_validator, model_validator
from pydantic_settings import BaseSettings, PydanticBaseSettingsSource, SettingsConfigDict, SettingsError

from inferq_shared.errors import InferqError

STARTER_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_HANDOVER_VARIABLE = "_INFERQ_SETTINGS"


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str
    engine: str = ""
    # One for every replica, or a list with an entry for each.
    device: str | Annotated[list[str], Field(min_length=1)] | None = None
    dtype: Literal["float32", "float16", "bfloat16"] | None = None
    # Cores such as "0-3,8", which the replicas split among them, or a list with an entry for each.
    cpus: str | Annotated[list[str], Field(min_length=1)] | None = None
    # Unset, it follows the number of busy workers on the same cores.
    threads: int | None = Field(None, ge=1)
    replicas: int = Field(1, ge=1)
    # Set, the model loads at its first job and unloads after this long without one. Unset, it is resident.
    idle_unload_s: float | None = Field(None, ge=0)
    # What one replica takes on its device, for the budgets. Unset, it is what the workers last reported.
    memory_mb: int | None = Field(None, ge=1)
    # How long the model keeps its memory, while it has work, from one that waits for it. Less means more swaps.
    turn_s: float = Field(60, gt=0)
    context_tokens: int | None = Field(None, ge=2)
    kv_cache_mb: int | None = Field(None, ge=1)
    # Jobs computed at once. Fewer lowers throughput; more slows each stream.
    slots: int = Field(64, ge=1)
    # Prompt tokens in one engine step. Running streams pause for the length of a step.
    step_tokens: int = Field(512, ge=1)
    # The most tokens guessed ahead from earlier text. It changes speed, never an answer.
    draft_tokens: int = Field(8, ge=0, le=32)
    # A Jinja template, or the path of a file that ends in .jinja.
    chat_template: str | None = None
    system_prompt: str | None = None
    # Request fields, for requests that leave them out.
    defaults: dict[str, Any] = {}

    # transformers
    int8: bool = False
    load_in_4bit: bool = False
    trust_remote_code: bool = False
    # llama-cpp
    gpu_layers: int | None = Field(None, ge=-1)
    mmproj: str | None = None
    # rwkv
    strategy: str | None = Field(None, pattern=r"^(cpu|cuda(:\d+)?) (fp32|fp16|bf16)$")
    # stable-diffusion: the parts of a model that comes in several files. `source` is then its diffusion model.
    components: dict[Literal["clip_l", "clip_g", "t5xxl", "llm", "vae"], str] = {}

    def device_of(self, replica: int = 0) -> str | None:
        return self.device[replica] if isinstance(self.device, list) else self.device

    def named_device(self, replica: int) -> str | None:
        """The replica's device, whichever setting names it."""
        return self.device_of(replica) or (self.strategy and self.strategy.split()[0])

    def cpus_of(self, replica: int) -> list[int] | None:
        if not isinstance(self.cpus, str):
            return _parse_cpus(self.cpus[replica]) if self.cpus else None
        cpus = _parse_cpus(self.cpus)
        start, end = (len(cpus) * index // self.replicas for index in (replica, replica + 1))
        return cpus[start : max(end, start + 1)]

    def placed(self, **options: list[str] | None) -> "ModelSettings":
        """These settings with the command line's `device` and `cpus`, each given once, or once for each replica."""
        given = {name: values if len(values) > 1 else values[0] for name, values in options.items() if values}
        recount = {"replicas"} if any(isinstance(value, list) for value in given.values()) else None
        try:
            return ModelSettings.model_validate(self.model_dump(exclude=recount) | given)
        except ValidationError as error:
            raise InferqError(f"Bad setting {InferqError.from_validation(error.errors())}") from None

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str | list[str] | None) -> str | list[str] | None:
        for device in [value] if isinstance(value, str) else value or []:
            if not re.fullmatch(r"cpu|cuda(:[0-9]+)?", device):
                raise ValueError(f"expected cpu, cuda or a GPU such as cuda:0, not {device!r}")
        return value

    @field_validator("cpus")
    @classmethod
    def _check_cpus(cls, value: str | list[str] | None) -> str | list[str] | None:
        for cpus in [value] if isinstance(value, str) else value or []:
            _parse_cpus(cpus)
        return value

    @model_validator(mode="after")
    def _count_replicas(self) -> Self:
        for name, value in (("device", self.device), ("cpus", self.cpus)):
            if isinstance(value, list) and "replicas" not in self.model_fields_set:
                self.replicas = len(value)
            if isinstance(value, list) and len(value) != self.replicas:
                raise ValueError(f"{name} lists {len(value)} replicas, but there are {self.replicas}")
        return self

    @model_validator(mode="after")
    def _infer_engine(self) -> Self:
        if not self.engine:
            self.engine = _engine_for(self)
        if self.engine == "stable-diffusion" and "slots" not in self.model_fields_set:
            # Images are drawn one at a time, so holding more jobs would only keep them from other workers.
            self.slots = 1
        for name, engine in _ENGINE_OF_SETTING.items():
            if getattr(self, name) != ModelSettings.model_fields[name].default and self.engine != engine:
                raise ValueError(f"{name} is a setting of the {engine} engine, and this model's is {self.engine}")
        return self


_ENGINE_OF_SETTING = {
    "dtype": "transformers",
    "int8": "transformers",
    "load_in_4bit": "transformers",
    "trust_remote_code": "transformers",
    "gpu_layers": "llama-cpp",
    "mmproj": "llama-cpp",
    "strategy": "rwkv",
    "components": "stable-diffusion",
}


def _parse_cpus(text: str) -> list[int]:
    cpus: set[int] = set()
    for span in text.split(","):
        ends = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", span)
        if not ends or not (found := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise ValueError(f"expected cores such as 0-3,8, not {text!r}")
        cpus.update(found)
    return sorted(cpus)


def _engine_for(model: ModelSettings) -> str:
    source = model.source.lower().rstrip("/")
    if model.components or source.endswith((".safetensors", ".ckpt")):
        return "stable-diffusion"
    if source.endswith(".pth"):
        return "rwkv"
    return "llama-cpp" if source.endswith("gguf") or re.search(r":\w+$", source) else "transformers"


class Settings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    host: str = "127.0.0.1"
    port: int = Field(8000, ge=1, le=65535)
    url: str | None = None
    api_key: str | None = Field(None, min_length=1, repr=False)
    data_dir: Path = Path("inferq-data")
    database_url: str | None = Field(None, repr=False)
    redis_url: str | None = Field(None, pattern=r"^(rediss?|unix)://", repr=False)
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

    @property
    def gateway_url(self) -> str:
        """Where this machine reaches its own gateway."""
        host = {"0.0.0.0": "127.0.0.1", "::": "::1"}.get(self.host, self.host)
        return f"http://[{host}]:{self.port}" if ":" in host else f"http://{host}:{self.port}"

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


class _EnvironmentOverFile(BaseSettings, Settings):
    model_config = SettingsConfigDict(env_prefix="INFERQ_", env_nested_delimiter="__", env_ignore_empty=True)

    @classmethod
    def settings_customise_sources(
        cls,
        settings_cls: type[BaseSettings],
        init_settings: PydanticBaseSettingsSource,
        env_settings: PydanticBaseSettingsSource,
        dotenv_settings: PydanticBaseSettingsSource,
        file_secret_settings: PydanticBaseSettingsSource,
    ) -> tuple[PydanticBaseSettingsSource, ...]:
        return env_settings, init_settings


def load_settings(config: Path | None = None, **options: Any) -> Settings:
    """`options` are the command line's; None means not given."""
    path = config or Path("inferq.toml")
    try:
        # Into the environment, so that workers also see variables such as HF_TOKEN.
        load_dotenv(".env", encoding="utf-8-sig")
    except ValueError as error:
        raise InferqError(f"Cannot read .env: {error}") from None
    try:
        from_file = tomllib.loads(path.read_text("utf-8-sig")) if config or path.exists() else {}
    except (OSError, ValueError) as error:
        raise InferqError(f"Cannot read {path}: {error}") from None
    given = {name: value for name, value in options.items() if value is not None}
    try:
        return Settings.model_validate(_EnvironmentOverFile(**from_file).model_dump() | given)
    except ValidationError as error:
        raise InferqError(f"Bad setting {InferqError.from_validation(error.errors())}") from None
    except SettingsError as error:
        raise InferqError(f"Bad setting: {error}") from None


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
