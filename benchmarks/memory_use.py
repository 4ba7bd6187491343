"""A worker's peak memory while it loads a model and fills its KV cache, above what its libraries take. Linux only."""

import argparse
import re
from importlib import import_module
from pathlib import Path

from huggingface_hub import snapshot_download

from inferq_shared.settings import ModelSettings
from inferq_worker.engines.base import Feed
from inferq_worker.engines.loading import load_model
from inferq_worker.machine.cpus import usable_cores
from inferq_worker.machine.memory import keep_freed_memory, return_freed_memory
from inferq_worker.machine.placement import Share
from workloads import SMALLEST_MODEL


def megabytes(field: str) -> int:
    return int(re.findall(rf"{field}:\s+(\d+)", Path("/proc/self/status").read_text())[0]) // 1024


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=SMALLEST_MODEL, help="a hub id or a folder")
    parser.add_argument("--kv-cache-mb", type=int, default=256)
    parser.add_argument("--int8", action="store_true")
    args = parser.parse_args()
    folder = Path(
        args.model if Path(args.model).is_dir() else snapshot_download(args.model, allow_patterns="*.safetensors")
    )
    weights = sum(path.stat().st_size for path in folder.glob("*.safetensors")) // 2**20
    keep_freed_memory()
    import_module("inferq_worker.engines.hf.load")
    import_module("transformers.modeling_utils")
    import_module("inferq_worker.engines.kernels.attention")
    libraries = megabytes("VmRSS")
    settings = ModelSettings(source=args.model, kv_cache_mb=args.kv_cache_mb, int8=args.int8)
    engine = load_model(settings, Share(usable_cores(), 0)).engine
    return_freed_memory()
    print(f"Libraries: {libraries} MB. Weights: {weights} MB. KV cache: {args.kv_cache_mb} MB.")
    print(f"Loaded: {megabytes('VmRSS') - libraries} MB, after a peak of {megabytes('VmHWM') - libraries} MB.")
    length = settings.step_tokens
    for slot in range(min(engine.slots, engine.free_tokens // length)):
        engine.feed([Feed(slot, 0, range(10, 10 + length), logits=settings.slots)])
    print(f"Full: {megabytes('VmRSS') - libraries} MB, after a peak of {megabytes('VmHWM') - libraries} MB.")


if __name__ == "__main__":
    main()
