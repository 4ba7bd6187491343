"""Embedding speed, latency, memory and storage, beside sentence-transformers and ONNX Runtime.

    embeddings.py speed      inputs a second and one query's latency, the queue included
    embeddings.py agreement  the distance from sentence-transformers' vectors and scores
    embeddings.py memory     each process's peak, and the bytes stored, as `inferq batch --embed` grows

The first two need the extra [bench]. The prose is Python's own reference manual unless --text names another source.
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import psutil
from huggingface_hub import hf_hub_download
from openai import OpenAI

import servers
from inferq import Client
from workloads import Prose

MODEL, ONNX_MODEL = "sentence-transformers/all-MiniLM-L6-v2", "Xenova/all-MiniLM-L6-v2"
EMBEDDERS = [MODEL, "intfloat/e5-small-v2", "sentence-transformers/all-mpnet-base-v2"]
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How does a generator keep its state between calls?"

Embed = Callable[[list[str]], np.ndarray]


def passages(text: str, count: int) -> list[str]:
    """Of one to three sentences."""
    rng = random.Random(0)
    sentences = Prose(text, rng).unused
    return [" ".join(rng.sample(sentences, rng.randint(1, 3))) for _ in range(count)]


def with_sentence_transformers(name: str = MODEL) -> Embed:
    from sentence_transformers import SentenceTransformer

    return SentenceTransformer(name, device="cpu").encode


def with_onnx_runtime(batch_size: int) -> Embed:
    """In batches of like lengths, as sentence-transformers makes them."""
    import onnxruntime
    from tokenizers import Tokenizer

    session = onnxruntime.InferenceSession(hf_hub_download(ONNX_MODEL, "onnx/model.onnx"))
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    tokenizer.enable_truncation(256)
    tokenizer.enable_padding()

    def embed(texts: list[str]) -> np.ndarray:
        order, pooled = sorted(range(len(texts)), key=lambda n: len(texts[n])), []
        for start in range(0, len(texts), batch_size):
            batch = tokenizer.encode_batch_fast([texts[n] for n in order[start : start + batch_size]])
            ids, mask = np.array([item.ids for item in batch]), np.array([item.attention_mask for item in batch])
            states = session.run(None, {"input_ids": ids, "attention_mask": mask, "token_type_ids": ids * 0})[0]
            pooled.append((mask[:, None].astype(np.float32) @ states)[:, 0])
        vectors = np.concatenate(pooled)[np.argsort(order)]
        return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)

    return embed


def with_openai(client: OpenAI) -> Embed:
    return lambda texts: np.array([item.embedding for item in client.embeddings.create(model="m", input=texts).data])


def url_of(client: OpenAI) -> str:
    return str(client.base_url).removesuffix("/v1/")


def timed(embed: Embed, texts: list[str]) -> tuple[float, np.ndarray]:
    started_at = time.perf_counter()
    vectors = embed(texts)
    return time.perf_counter() - started_at, vectors


def latency_ms(embed: Embed) -> float:
    """Of queries that come one at a time, with a pause after each."""
    return 1000 * statistics.median(time.sleep(0.05) or timed(embed, [QUERY])[0] for _ in range(21))


def speed(texts: list[str], rounds: int) -> None:
    with servers.inferq("m", source=MODEL, device="cpu") as client:
        ways = {
            "sentence-transformers": with_sentence_transformers(),
            "ONNX Runtime, 32 at once": with_onnx_runtime(32),
            "ONNX Runtime, 8 at once": with_onnx_runtime(8),
            "inferq, `/v1/embeddings`": with_openai(client),
            "inferq, `Client.embed`": Client(url_of(client)).embed,
        }
        latencies = {name: latency_ms(embed) for name, embed in ways.items()}
        runs = [{name: timed(embed, texts) for name, embed in ways.items()} for _ in range(rounds)]
        tokens = client.embeddings.create(model="m", input=texts).usage.prompt_tokens
    print(f"{len(texts):,} inputs, {tokens:,} tokens\n")
    print("| | Seconds, median | Range | One query, ms | Least cosine |\n|---|---|---|---|---|")
    for name in ways:
        seconds = [run[name][0] for run in runs]
        cosine = least_cosine(runs[0][name][1], runs[0]["sentence-transformers"][1])
        spread = f"{min(seconds):.2f} to {max(seconds):.2f}"
        print(f"| {name} | {statistics.median(seconds):.2f} | {spread} | {latencies[name]:.1f} | {cosine:.6f} |")


def least_cosine(left: np.ndarray, right: np.ndarray) -> float:
    left, right = (vectors.astype(np.float64) for vectors in (left, right))
    return float(((left * right).sum(1) / np.linalg.norm(left, axis=1) / np.linalg.norm(right, axis=1)).min())


def agreement(texts: list[str]) -> None:
    from sentence_transformers import CrossEncoder

    texts = [*texts, " ".join(texts[:40]), "a", " Café naïve 東京 🙂\n"]
    for name in [*EMBEDDERS, RERANKER]:
        with servers.inferq("m", source=name, device="cpu") as gateway:
            client = Client(url_of(gateway))
            if name == RERANKER:
                results = sorted(client.rerank(QUERY, texts, truncate=True), key=lambda result: result["index"])
                expected = CrossEncoder(name, device="cpu").predict([(QUERY, text) for text in texts])
                figure = f"scores within {abs(expected - [result['relevance_score'] for result in results]).max():.4f}"
            else:
                cosine = least_cosine(client.embed(texts, truncate=True), with_sentence_transformers(name)(texts))
                figure = f"least cosine {cosine:.7f}"
            print(f"| {name} | {figure} | {client.models()[0]['path']} |", flush=True)


def memory(texts: list[str], source: str, sizes: list[int]) -> None:
    print("| Rows | Seconds | Command, MB | Gateway, MB | Worker, MB | Database, bytes a row | Parquet, bytes a row |")
    print("|---|---|---|---|---|---|---|")
    for rows in sizes:
        with servers.inferq("m", source=source, device="cpu") as client, tempfile.TemporaryDirectory() as name:
            with (Path(name) / "in.txt").open("w", encoding="utf-8") as file:
                file.writelines(f"{row} {texts[row % len(texts)]}\n" for row in range(rows))
            gateway, worker = map(_descendant, ("inferq_api", "inferq_worker"))
            options = ["in.txt", "-o", "out.parquet", "--embed", "--truncate", "--url", url_of(client)]
            started_at = time.perf_counter()
            command = psutil.Popen([sys.executable, "-m", "inferq", "batch", *options], cwd=name)
            peaks = _peaks_mb(command, gateway, worker)
            seconds = time.perf_counter() - started_at
            stored = sum(
                file.stat().st_size for file in Path(gateway.cwd(), "inferq-data").glob("*.*") if file.is_file()
            )
            sizes_a_row = (stored // rows, Path(name, "out.parquet").stat().st_size // rows)
            print(f"| {rows:,} | {seconds:.1f} | {' | '.join(map(str, [*peaks, *sizes_a_row]))} |", flush=True)


def _descendant(module: str) -> psutil.Process:
    return next(child for child in psutil.Process().children(recursive=True) if module in child.cmdline())


def _peaks_mb(command: psutil.Popen, *others: psutil.Process) -> list[int]:
    peaks = [0] * (1 + len(others))
    while command.poll() is None:
        with suppress(psutil.NoSuchProcess):
            sizes = [process.memory_info().rss // 2**20 for process in (command, *others)]
            peaks = list(map(max, peaks, sizes))
        time.sleep(0.1)
    if command.returncode:
        raise subprocess.CalledProcessError(command.returncode, "inferq batch")
    return peaks


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("what", choices=["speed", "agreement", "memory"])
    parser.add_argument("--text", type=Path)
    parser.add_argument("--inputs", type=int, default=1000)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--rows", type=int, nargs="+", default=[100_000, 1_000_000], help="for memory")
    parser.add_argument("--source", default=MODEL, help="for memory: a smaller model makes it quicker")
    options = parser.parse_args()
    texts = passages(options.text.read_text("utf-8") if options.text else " ".join(topics.values()), options.inputs)
    match options.what:
        case "speed":
            speed(texts, options.rounds)
        case "agreement":
            agreement(texts)
        case "memory":
            memory(texts, options.source, options.rows)


if __name__ == "__main__":
    main()
