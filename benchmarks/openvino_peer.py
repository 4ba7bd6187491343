"""Time a batch file on OpenVINO GenAI, as a library: openvino_peer.py MODEL GGUF FILE [PROPERTY=VALUE...]

It prints the seconds and the answers' tokens, as JSON. Loading and tokenizing are not timed.
"""

import json
import os
import sys
import time
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
from transformers import AutoTokenizer

# OpenVINO sends usage statistics unless it is told that this is an automated run.
os.environ["CI"] = "true"
import openvino
import openvino_genai as genai


def generation(body: dict[str, Any]) -> genai.GenerationConfig:
    config = genai.GenerationConfig(max_new_tokens=body["max_tokens"], apply_chat_template=False)
    if body["temperature"]:
        config.do_sample, config.temperature, config.top_p = True, body["temperature"], body["top_p"]
        config.rng_seed = body["seed"]
    if "response_format" in body:
        schema = json.dumps(body["response_format"]["json_schema"]["schema"])
        config.structured_output_config = genai.StructuredOutputConfig(json_schema=schema)
    return config


def leaders(prompts: list[list[int]]) -> list[list[int]]:
    """One prompt for each long shared prefix. Sent together, every prompt would compute its prefix again."""
    length = min(map(len, prompts)) // 2
    counts = Counter(tuple(prompt[:length]) for prompt in prompts)
    return list({start: p for p in prompts if counts[start := tuple(p[:length])] > 1}.values())


def main(model: str, gguf: str, file: str, *properties: str) -> None:
    tokenizer = AutoTokenizer.from_pretrained(model)
    bodies = [json.loads(line)["body"] for line in Path(file).read_bytes().splitlines()]
    prompts = tokenizer.apply_chat_template([b["messages"] for b in bodies], add_generation_prompt=True)["input_ids"]
    scheduler = genai.SchedulerConfig()
    scheduler.cache_size, scheduler.enable_prefix_caching, scheduler.max_num_batched_tokens = 2, True, 512
    pipeline = genai.ContinuousBatchingPipeline(gguf, scheduler, "CPU", dict(p.split("=") for p in properties))

    def generate(inputs: list[list[int]], configs: list[genai.GenerationConfig]) -> Any:
        return pipeline.generate([openvino.Tensor(np.array([tokens])) for tokens in inputs], configs)

    one_token = genai.GenerationConfig(max_new_tokens=1)
    generate([[10] * 64], [one_token])
    start = time.perf_counter()
    if first := leaders(prompts):
        generate(first, [one_token] * len(first))
    results = generate(prompts, list(map(generation, bodies)))
    seconds = round(time.perf_counter() - start, 2)
    print(json.dumps({"seconds": seconds, "answers": [result.m_generation_ids[0] for result in results]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
