"""Embeddings and scores through a server: a scripted one for faults, and llama-server if it has been built."""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import numpy as np
import pytest

import llama_source
from counting import vector_of
from harness import Stack
from inferq import Client, InferqError
from subjects.embedders import TEXTS, minilm_gguf, minilm_vectors, tiny_cross_encoder_gguf


class Handler(BaseHTTPRequestHandler):
    """Answers in floats and in reverse order. A text of over 20 characters is too long."""

    def do_GET(self):
        self.send(200, {"data": [{"id": "only"}]})

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        texts = body.get("input") or body["documents"]
        if max(map(len, texts)) > 20:
            return self.send(400, {"error": {"message": "This model's maximum context length is 20 tokens."}})
        if status := self.server.faults.pop(texts[0], None):
            return self.send(status, {"error": "busy"})
        if self.path == "/v1/rerank":
            reply = {"results": [{"index": n, "relevance_score": len(text) - 1} for n, text in enumerate(texts)][::-1]}
        else:
            reply = {"data": [{"index": n, "embedding": vector_of(t).tolist()} for n, t in enumerate(texts)][::-1]}
        return self.send(200, {} if texts == ["lost"] else reply | {"usage": {"total_tokens": len(texts)}})

    def send(self, status, reply):
        self.send_response(status)
        self.end_headers()
        self.wfile.write(json.dumps(reply).encode())

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def scripted():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.faults = {}
        threading.Thread(target=server.serve_forever, args=[0.02], daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture(scope="module")
def client(scripted, tmp_path_factory):
    folder, url = tmp_path_factory.mktemp("pooling"), f"http://127.0.0.1:{scripted.server_port}/v1"
    models, logits = {kind: {"source": url, "kinds": [kind]} for kind in ("embedding", "rerank")}, None
    if llama_source.SERVER.exists():
        reranker, logits = tiny_cross_encoder_gguf(folder, token_types=1)
        for kind, path, flag in [("embedding", minilm_gguf(), "--embeddings"), ("rerank", reranker, "--reranking")]:
            command = [str(llama_source.SERVER), "-m", str(path), "--port", "{port}", "-t", "1", flag]
            models[f"llama-{kind}"] = {"command": command, "kinds": [kind]}
    stack = Stack(folder, models)
    try:
        client = Client(stack.start().url)
        client.logits = logits
        yield client
    finally:
        stack.stop()


def test_a_long_job_is_split_into_calls_that_outlast_faults(client, scripted):
    texts = [f"text {n}" for n in range(100)]
    scripted.faults |= {"text 0": 500, "text 32": 429}
    job = client.run(texts, kind="embedding", dimensions=2)
    expected = np.array([vector_of(text)[:2] for text in texts])
    np.testing.assert_allclose(job.embeddings, expected / np.linalg.norm(expected, axis=1)[:, None], rtol=1e-5)
    assert (job.result["usage"]["total_tokens"], scripted.faults) == (100, {})
    assert [result["index"] for result in client.rerank("q", ["bb", "a", "ccc"], top_n=2)] == [2, 0]


def test_the_input_that_a_server_finds_too_long_is_named_or_shortened(client):
    texts = ["a", "b", "c" * 25, "d"]
    assert client.run(texts, kind="embedding").error["param"] == "input[2]"
    partial = client.run(texts, kind="embedding", partial_results=True).result["data"]
    assert [bool(entry["embedding"]) for entry in partial] == [True, True, False, True]
    np.testing.assert_allclose(client.embed(texts, truncate=True)[2], vector_of("c" * 20), rtol=1e-6)


def test_what_a_server_cannot_do_is_an_error(client):
    for text, fields, reason in [("a", {"prompt_name": "q"}, "prompt_name"), ("lost", {}, "lacks an input's vector")]:
        with pytest.raises(InferqError, match=reason):
            client.embed(text, **fields)


@pytest.mark.skipif(not llama_source.SERVER.exists(), reason="needs llama-server")
def test_llama_server_gives_transformers_vectors_and_scores(client):
    assert (client.embed(TEXTS, model="llama-embedding") * minilm_vectors(TEXTS)).sum(1).min() > 0.9999
    assert (
        client.run("word " * 600, kind="embedding", model="llama-embedding").error["code"] == "context_length_exceeded"
    )
    assert client.run("word " * 600, kind="embedding", model="llama-embedding", truncate=True).result["data"][0][
        "truncated"
    ]
    scores = {
        result["index"]: result["relevance_score"] for result in client.rerank("a query", TEXTS, model="llama-rerank")
    }
    np.testing.assert_allclose([scores[n] for n in range(len(TEXTS))], client.logits, atol=0.01)
