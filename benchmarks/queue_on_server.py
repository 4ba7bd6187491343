"""Time batches through inferq's server engine, and on the same server driven directly with as many requests at once."""

import argparse
import itertools
import json
import sys
from functools import partial

import compare
import llama_source
import servers
import workloads
from inferq_worker.machine.cpus import usable_cores


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, epilog="Other options go to workloads.py.")
    parser.add_argument("--model", default=workloads.SMALLEST_MODEL, help="a hub id or a folder")
    parser.add_argument("--vllm", metavar="PROGRAM", help="measure vLLM, and not llama-server")
    parser.add_argument("--slots", type=int, default=16)
    parser.add_argument("--threads", type=int, default=usable_cores(), help="llama-server's")
    parser.add_argument("--workloads", nargs="+", choices=compare.TUNED, default=list(compare.TUNED))
    parser.add_argument("--runs", type=int, default=3)
    args, workload_options = parser.parse_known_args()
    if args.vllm:
        flags = f"--dtype float32 --enforce-eager --max-model-len 4096 --kv-cache-memory-bytes {2**31}".split()
        command = [args.vllm, "serve", args.model, "--served-model-name", "model", "--host", "127.0.0.1", *flags]
        command += ["--enable-prompt-tokens-details", "--max-num-seqs", str(args.slots)]
    else:
        gguf = llama_source.gguf(args.model, "q8_0")
        command = [str(llama_source.server()), "-m", str(gguf), "-t", str(args.threads), "-np", str(args.slots)]
    queued = partial(servers.inferq, "model", command=[*command, "--port", "{port}"], slots=args.slots)
    contenders = {
        "through inferq": partial(compare.measure, queued, None),
        "directly": partial(compare.measure, partial(servers.warmed, command), args.slots),
    }
    seconds: dict[str, dict[str, float]] = {name: dict.fromkeys(args.workloads, 0) for name in contenders}
    # Which lines happen to end last changes a short batch's time by a tenth, so each run has other lines.
    for seed in range(args.runs):
        with workloads.written("--seed", str(seed), *workload_options) as folder:
            for workload, name in itertools.product(args.workloads, contenders):
                report = contenders[name](folder / f"{workload}.jsonl")
                print(name, json.dumps(report), file=sys.stderr, flush=True)
                seconds[name][workload] += report["seconds"] / args.runs
    compare.print_table(seconds, "directly")


if __name__ == "__main__":
    main()
