"""/v1/embeddings and /v1/rerank, as calls, jobs and batch lines."""

import json
import sqlite3
from contextlib import closing

import numpy as np
import pytest

from counting import CONTEXT, vector_of
from harness import line, until
from inferq import Client, InferqError
from subjects.embedders import MINILM, TEXTS, minilm_vectors

LONG = "x" * CONTEXT
RANKING = {"query": "abc", "documents": ["xyz", {"text": "cab"}, "", "a"]}


def assert_vectors(found, texts):
    np.testing.assert_allclose(found, list(map(vector_of, texts)), rtol=1e-6)


def test_a_real_embedder_is_inferred_and_gives_the_stock_models_vectors(new_stack):
    stack = new_stack({"mini": {"source": MINILM, "device": "cpu", "aliases": ["text-embedding-3-small"]}}).start()
    texts = [*TEXTS, "Café 東京 🙂", "word " * 300]
    reply = stack.openai.embeddings.create(model="text-embedding-3-small", input=texts, extra_body={"truncate": True})
    assert (np.array([item.embedding for item in reply.data]) * minilm_vectors(texts)).sum(1).min() > 0.9999
    by_ids = stack.openai.embeddings.create(model="text-embedding-3-small", input=[101, 1062, 102]).data[0].embedding
    assert np.dot(by_ids, reply.data[2].embedding) > 0.9999
    assert stack.http.get("/v1/models/mini").json()["kinds"] == ["embedding"]
    assert stack.http.post("/v1/embeddings", json={"input": texts}).json()["error"]["param"] == "input[5]"


@pytest.mark.parametrize("form", [{}, {"encoding_format": "float"}])
def test_the_openai_package_reads_both_encodings(pooling_stack, form):
    reply = pooling_stack.openai.embeddings.create(model="counter", input=["a", "bcd"], user="me", **form)
    assert_vectors([item.embedding for item in reply.data], ["a", "bcd"])
    assert ([item.index for item in reply.data], reply.model, reply.usage.total_tokens) == ([0, 1], "counter", 8)


def test_a_shortened_vector_has_length_one(pooling_stack):
    (item,) = pooling_stack.openai.embeddings.create(model="counter", input="ab", dimensions=2).data
    np.testing.assert_allclose(item.embedding, vector_of("ab")[:2] / np.linalg.norm(vector_of("ab")[:2]), rtol=1e-6)


def test_vectors_are_stored_in_base64_and_every_route_gives_the_numbers(pooling_stack):
    stack, headers = pooling_stack, {"Idempotency-Key": "numbers"}
    submission = {"kind": "embedding", "request": {"input": "abc"}}
    job_id = stack.http.post("/v1/jobs", json=submission, headers=headers).json()["id"]
    views = [stack.ended(job_id), stack.jobs()[0], stack.events(job_id)[-1]["data"]]
    views += [stack.http.post(f"/v1/jobs/{job_id}/cancel").json()]
    views += [stack.http.post("/v1/jobs", json=submission, headers=headers).json()]
    assert_vectors([view["result"]["data"][0]["embedding"] for view in views], ["abc"] * 5)
    assert stack.jobs(brief=True)[0]["preview"] == "abc"
    with closing(sqlite3.connect(next((stack.folder / "inferq-data").glob("*.db")))) as database:
        (stored,) = database.execute("select result from jobs where id = ?", [job_id]).fetchone()
    assert len(json.loads(stored)["data"][0]["embedding"]) == 24


@pytest.mark.parametrize("path", ["/v1/rerank", "/v2/rerank"])
def test_documents_come_back_best_first(pooling_stack, path):
    results = pooling_stack.http.post(path, json=RANKING).json()["results"]
    ranked = [(result["index"], result["relevance_score"], result["document"]["text"]) for result in results]
    assert ranked == [(1, 3, "cab"), (3, 1, "a"), (0, 0, "xyz"), (2, 0, "")]
    fields = {"top_n": 1, "return_documents": False, "max_tokens_per_doc": 2}
    results = pooling_stack.http.post(path, json=RANKING | fields).json()["results"]
    assert results == [{"index": 1, "relevance_score": 2, "truncated": True}]


@pytest.mark.parametrize(
    ("path", "body", "code", "param"),
    [
        *(
            ("embeddings", {"input": value}, "invalid_request", "input")
            for value in ("", [], ["a", ""], ["a", [1]], [[]], [1, "a"], [-1], [True], [[1.5]], 3, ["a"] * 2049, [7])
        ),
        ("embeddings", {"input": ["a", LONG]}, "context_length_exceeded", "input[1]"),
        ("embeddings", {"input": "a", "dimensions": 5}, "invalid_request", "dimensions"),
        ("embeddings", {"input": "a", "prompt_name": "other"}, "invalid_request", "prompt_name"),
        ("embeddings", {"input": "a", "truncate_prompt_tokens": 2}, "invalid_request", "truncate_prompt_tokens"),
        ("embeddings", {"input": "a", "normalize": False}, "unsupported_parameter", "normalize"),
        ("embeddings", {"input": "a", "model": "matcher"}, "unsupported_kind", "model"),
        ("rerank", {"query": "a", "documents": [LONG]}, "context_length_exceeded", "documents[0]"),
        ("rerank", {"query": "a", "documents": [{"image": "x"}]}, "invalid_request", "documents"),
        ("rerank", {"query": "a", "documents": []}, "invalid_request", "documents"),
    ],
)
def test_a_bad_request_is_refused_by_name(pooling_stack, path, body, code, param):
    response = pooling_stack.http.post(f"/v1/{path}", json=body)
    assert (response.status_code, response.json()["error"]["code"], response.json()["error"]["param"]) == (
        400,
        code,
        param,
    )


def test_both_kinds_run_as_batch_lines_and_a_bad_line_fails_alone(pooling_stack):
    stack, url = pooling_stack, "/v1/embeddings"
    batch = stack.run_batch([line(n, {"input": text}, url) for n, text in enumerate(["a", LONG, "bc"])], endpoint=url)
    found = [record["response"]["body"]["data"][0]["embedding"] for record in stack.records(batch.output_file_id)]
    assert_vectors(found, ["a", "bc"])
    assert (batch.request_counts.failed, batch.usage.input_tokens) == (1, 7)
    batch = stack.run_batch([line(1, RANKING, "/v1/rerank")], endpoint="/v1/rerank")
    assert stack.records(batch.output_file_id)[0]["response"]["body"]["results"][0]["index"] == 1


def test_a_running_job_is_cancelled_and_the_next_one_runs(pooling_stack, gate):
    job_id = pooling_stack.submit({"input": f"@{gate}"}, kind="embedding")
    until(lambda: pooling_stack.job(job_id)["status"] == "running")
    pooling_stack.http.post(f"/v1/jobs/{job_id}/cancel")
    gate.touch()
    assert pooling_stack.run({"input": "a"}, kind="embedding")["status"] == "succeeded"
    assert pooling_stack.job(job_id)["status"] == "cancelled"


def test_the_client_embeds_any_number_of_texts_and_reranks(pooling_stack):
    client, texts = Client(pooling_stack.url), [f"text {n}" for n in range(600)]
    assert_vectors(client.embed(iter(texts)), texts)
    assert_vectors([client.embed("a", prompt_name="query")], ["q: a"])
    assert [result["index"] for result in client.rerank("ab", ["x", "ba", "a"])] == [1, 2, 0]
    with pytest.raises(InferqError, match=r"from 512 on: input\[88\] is too long"):
        client.embed([*texts, LONG])
