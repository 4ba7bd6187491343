"""One model's settings."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator, model_validator
from pydantic_settings import SettingsError

from inferq_shared.errors import InferqError
from inferq_shared.protocol.embedding.kinds import POOLING_KINDS
from inferq_shared.protocol.jobs import Kind
from inferq_shared.protocol.kinds import KINDS
from inferq_shared.settings.engines import ENGINES, PLUG_IN, EngineSpec

STARTER_MODEL = "HuggingFaceTB/SmolLM2-360M-Instruct"
# The device of a model that a running server computes.
REMOTE = "remote"
# A repository, and perhaps a quantisation's tag or a file in it. A relative path may look the same.
_HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*(:[\w.-]+|/.+)?")


class ModelSettings(BaseModel):
    model_config = ConfigDict(extra="forbid")

    source: str
    engine: str = ""
    # Further names for the same workers.
    aliases: list[Annotated[str, Field(min_length=1)]] = []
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
    # A PEFT adapter's folder or hub id, which is merged into `source`.
    adapter: str | None = Field(None, min_length=1)
    # A much smaller model of the same vocabulary. It speeds up a job that runs alone, and changes no answer.
    draft_model: str | None = Field(None, min_length=1)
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
    # Both lower the GPU memory that a drawing takes. Offloading keeps weights in RAM between their uses.
    flash_attention: bool = False
    offload: bool = False
    # server: the program that the worker starts, in place of a URL as `source`. For vllm, what stands for `vllm`.
    command: list[str] = []
    upstream_model: str | None = Field(None, min_length=1)
    upstream_api_key: str | None = Field(None, pattern=r"^[!-~]+$", repr=False)
    # vllm: options of `vllm serve`.
    engine_options: dict[str, Any] = {}
    # The jobs that it takes, for the gateway to know early. Unset, a checkpoint's own files say, or else they are text.
    kinds: Annotated[list[Kind], Field(min_length=1)] | None = None

    @property
    def engine_spec(self) -> EngineSpec:
        return ENGINES.get(self.engine, PLUG_IN)

    @property
    def possible_kinds(self) -> tuple[Kind, ...]:
        """What the model may take, as far as that is known without loading it."""
        return self.engine_spec.kinds(self)

    @property
    def pooling_kind(self) -> Kind | None:
        """Embedding or rerank, if `kinds` declares one."""
        return next((kind for kind in self.kinds or () if kind in POOLING_KINDS), None)

    @property
    def hub_id(self) -> str | None:
        """The model's name on the hub. With an adapter merged in, it is no longer the model that `source` names."""
        source = self.adapter or self.source
        return source if _HUB_ID.fullmatch(source) else None

    def device_of(self, replica: int = 0) -> str | None:
        return self.device[replica] if isinstance(self.device, list) else self.device

    def named_device(self, replica: int) -> str | None:
        """The replica's device, whichever setting names it."""
        if self.engine == "server" and not self.command:
            return REMOTE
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
        with naming_bad_settings():
            return ModelSettings.model_validate(self.model_dump(exclude=recount) | given)

    @model_validator(mode="before")
    @classmethod
    def _command_needs_no_source(cls, data: Any) -> Any:
        return {"source": "", **data} if isinstance(data, dict) and data.get("command") else data

    @field_validator("device")
    @classmethod
    def _check_device(cls, value: str | list[str] | None) -> str | list[str] | None:
        for device in [value] if isinstance(value, str) else value or []:
            if not re.fullmatch(r"cpu|cuda(:[0-9]+(,[0-9]+)*)?", device):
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
        self.engine = self.engine or next(name for name, spec in ENGINES.items() if spec.implied_by(self))
        for owner, spec in reversed({**ENGINES, "plug-in": PLUG_IN}.items()):
            for name in set(spec.settings) - set(self.engine_spec.settings):
                if getattr(self, name) != ModelSettings.model_fields[name].default:
                    raise ValueError(f"{name} is a setting of the {owner} engine, and this model's is {self.engine}")
        if "," in "".join(self.device or ()) and not self.engine_spec.spans_gpus:
            raise ValueError("one model on several GPUs needs the engine vllm or server. For replicas, give a list")
        self.engine_spec.check(self)
        if "slots" not in self.model_fields_set:
            self.slots = self.engine_spec.slots or max(KINDS[kind].slots for kind in self.possible_kinds)
        return self


def gpus_in(device: str) -> list[str]:
    """Each as cuda:N."""
    kind, _, numbers = device.partition(":")
    return [] if kind in ("cpu", REMOTE) else [f"cuda:{number}" for number in (numbers or "0").split(",")]


def _parse_cpus(text: str) -> list[int]:
    cpus: set[int] = set()
    for span in text.split(","):
        ends = re.fullmatch(r"([0-9]{1,4})(?:-([0-9]{1,4}))?", span)
        if not ends or not (found := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise ValueError(f"expected cores such as 0-3,8, not {text!r}")
        cpus.update(found)
    return sorted(cpus)


@contextmanager
def naming_bad_settings() -> Iterator[None]:
    try:
        yield
    except ValidationError as error:
        raise InferqError(f"Bad setting {InferqError.from_validation(error.errors())}") from None
    except SettingsError as error:
        raise InferqError(f"Bad setting: {error}") from None
