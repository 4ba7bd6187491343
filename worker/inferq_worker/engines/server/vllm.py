"""The command that starts vLLM for a model's settings."""

import json
import shutil
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.settings import ModelSettings
from inferq_worker.engines.weights import find_weights
from inferq_worker.engines.weights.integrity import read_json
from inferq_worker.machine.gpus import gpus_of

VARIABLES = {
    # It would otherwise report usage to its makers, and have its processes meet on the machine's public address.
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    # A request's and the model's own together. Its default is 4.
    "VLLM_MAX_STOP_STRINGS": "128",
}
# vLLM parses no calls and no reasoning unless it is told the format. These are its parsers' names, each after what a
# chat template of that format contains. The first that fits is taken.
_CALL_PARSERS = {
    ("<|channel|>", "<|call|>"): "openai",
    ("<|tool_call>",): "gemma4",
    ("<minimax:tool_call>",): "minimax_m2",
    ("<|tool_calls_section_begin|>",): "kimi_k2",
    ("<tool_call>", "<arg_key>"): "glm47",
    ("<tool_call>", "<function="): "qwen3_xml",
    ("<tool_call>", '"arguments"'): "hermes",
    ("[TOOL_CALLS]",): "mistral",
    ("<|start_header_id|>", '"parameters": '): "llama3_json",
}
_REASONING_PARSERS = {
    ("<|channel>",): "gemma4",
    ("<minimax:tool_call>",): "minimax_m2",
    ("<arg_key>", "enable_thinking"): "glm45",
    ("<|im_start|>", "<think>", "enable_thinking"): "qwen3",
}


def command_for(settings: ModelSettings) -> list[str]:
    program = settings.command or ["vllm"]
    if not shutil.which(program[0]):
        raise InferqError(
            f"There is no program {program[0]}. Install vLLM in an environment of its own, and name it: "
            'command = ["/opt/vllm/bin/vllm"]'
        )
    found = find_weights(settings)
    if "adapter" in found:
        raise InferqError("The vllm engine does not merge adapters. Merge it first, or use the transformers engine.")
    options = options_for(settings, _chat_template(found["model"]))
    return [*program, "serve", str(found["model"]), *(w for option in options.items() for w in _words(*option))]


def options_for(settings: ModelSettings, template: str) -> dict[str, Any]:
    own = {name.lstrip("-").replace("_", "-"): value for name, value in settings.engine_options.items()}
    if taken := own.keys() & {"host", "port", "uds", "api-key"}:
        raise InferqError(f"Bad setting engine_options.{min(taken)}: inferq chooses the address and the key")
    calls = own.get("tool-call-parser", _first_fitting(_CALL_PARSERS, template))
    gpus = len(gpus_of(settings, 0))
    made = {
        "host": "{host}",
        "port": "{port}",
        "served-model-name": "model",
        "dtype": settings.dtype,
        "trust-remote-code": settings.trust_remote_code or None,
        "chat-template": settings.chat_template,
        # Unset, vLLM refuses a model whose whole context does not fit.
        "max-model-len": settings.context_tokens or "auto",
        "kv-cache-memory-bytes": settings.kv_cache_mb and settings.kv_cache_mb * 2**20,
        "max-num-seqs": settings.slots,
        "tensor-parallel-size": gpus // own.get("pipeline-parallel-size", 1) // own.get("data-parallel-size", 1) or 1,
        "scheduling-policy": "priority",
        "enable-prompt-tokens-details": True,
        "disable-uvicorn-access-log": True,
        "tool-call-parser": calls,
        "enable-auto-tool-choice": bool(calls) or None,
        "reasoning-parser": _reasoning_parser(template),
    }
    return made | own


def _reasoning_parser(template: str) -> str | None:
    opening = template.rpartition("add_generation_prompt")[2]
    always = "<think>" in opening and "</think>" not in opening
    return _first_fitting(_REASONING_PARSERS, template) or ("deepseek_r1" if always else None)


def _first_fitting(parsers: dict[tuple[str, ...], str], template: str) -> str | None:
    return next((name for signs, name in parsers.items() if all(sign in template for sign in signs)), None)


def _chat_template(folder: Path) -> str:
    if (path := folder / "chat_template.jinja").exists():
        return path.read_text("utf-8")
    paths = (folder / name for name in ("chat_template.json", "tokenizer_config.json"))
    return next((str(read_json(path).get("chat_template") or "") for path in paths if path.exists()), "")


def _words(name: str, value: Any) -> list[str]:
    if value is None or value == "":
        return []
    if isinstance(value, bool):
        return [f"--{name}" if value else f"--no-{name}"]
    values = value if isinstance(value, list) else [value]
    return [f"--{name}", *(json.dumps(item) if isinstance(item, dict) else str(item) for item in values)]
