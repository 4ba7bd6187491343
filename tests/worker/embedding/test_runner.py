import sys
from dataclasses import fields

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

import counting
from counting import CONTEXT, END, START, vector_of
from inferq_shared.errors import InferqError
from inferq_shared.ids import new_id
from inferq_shared.protocol.embedding.vectors import from_json, to_decimals
from inferq_shared.protocol.jobs import Job
from inferq_shared.settings import ModelSettings
from inferq_worker.embedding import queue
from inferq_worker.embedding.planner import Planner
from inferq_worker.embedding.runner import EmbeddingRunner
from inferq_worker.engines.base import Attempt, Frame


class Bench:
    def __init__(self, defaults=None, **options):
        self.steps = []
        settings = ModelSettings(source="none", defaults=defaults or {})
        self.runner = EmbeddingRunner(counting.model(steps=self.steps, **options), settings)

    def submit(self, body, **facts):
        given = {"id": new_id("job_"), "priority": 5, "owner": "", **facts}
        attempt = Attempt(Job(**{field.name: given.get(field.name) for field in fields(Job)}), None)
        self.runner.submit({attempt: self.runner.prepare(attempt.job, body)})
        return attempt

    def finish(self, attempt):
        while not attempt.outcome.done():
            self.runner.step()
        return attempt.outcome.result()

    def data(self, **body):
        return self.finish(self.submit(body)).result["data"]


def test_one_step_holds_the_inputs_of_many_jobs_and_each_gets_its_own_vectors():
    bench, inputs = Bench(), [["a", "bb"], ["ccc"], ["dddd", "e"]]
    for attempt, texts in zip([bench.submit({"input": texts}) for texts in inputs], inputs, strict=True):
        found = [from_json(entry["embedding"]) for entry in bench.finish(attempt).result["data"]]
        np.testing.assert_allclose(found, list(map(vector_of, texts)), rtol=1e-6)
    assert len(bench.steps) == 1


def test_an_urgent_job_overtakes_a_long_one_and_a_cancelled_one_stops():
    bench = Bench(step_tokens=6)
    long = bench.submit({"input": ["l"] * 50}, priority=9)
    bench.runner.step()
    assert bench.finish(bench.submit({"input": ["u"] * 4}, priority=0)).result
    long.hand_back()
    bench.runner.step()
    assert bench.steps == [["l", "l"], ["u", "u"], ["u", "u"]]


@pytest.mark.parametrize(("priority", "least", "most"), [(5, 95, 105), (9, 20, 40)])
def test_another_key_gets_its_share_even_if_each_step_is_one_input(priority, least, most):
    bench = Bench(step_tokens=1)
    bench.submit({"input": ["a"] * 500}, owner="first")
    bench.submit({"input": ["b"] * 500}, owner="second", priority=priority)
    for _ in range(200):
        bench.runner.step()
    assert least <= bench.steps.count(["b"]) <= most


def test_a_timeout_counts_from_a_jobs_first_input(monkeypatch):
    bench = Bench(step_tokens=1)
    monkeypatch.setattr(queue, "awake_time", lambda: len(bench.steps))
    slow, waiting = (bench.submit({"input": ["a"] * count}, timeout_s=3) for count in (9, 2))
    assert (bench.finish(slow).error["code"], len(bench.steps)) == ("timeout", 4)
    assert bench.finish(waiting).result


def test_an_input_that_breaks_the_engine_fails_only_its_own_job():
    bench = Bench()
    outcomes = list(map(bench.finish, [bench.submit({"input": ["a", text]}) for text in "b!?c"]))
    assert [outcome.error and outcome.error["code"] for outcome in outcomes] == [None, *["engine_error"] * 2, None]


def test_a_request_prevails_over_the_defaults_and_bad_defaults_are_refused_at_load():
    bench, long = Bench({"truncate_prompt_tokens": 6, "prompt_name": "query"}), "x" * CONTEXT
    np.testing.assert_allclose(from_json(bench.data(input=long)[0]["embedding"]), vector_of("q: x"), rtol=1e-6)
    with pytest.raises(InferqError, match="too long"):
        bench.data(input=long, truncate=False)
    for defaults in ({"dimensions": 5}, {"prompt_name": "other"}, {"temperature": 0}):
        with pytest.raises(InferqError, match=f"Bad setting defaults.{next(iter(defaults))}"):
            Bench(defaults)


def test_a_huge_text_is_not_read_to_its_end_and_is_never_cut_silently():
    seen = []
    bench = Bench(tokenize=lambda texts: seen.extend(texts) or [[97]] * len(texts))
    with pytest.raises(InferqError, match="characters"):
        bench.data(input=" " * 10**6 + "a")
    assert bench.data(input=" " * 10**6 + "a", truncate=True)[0]["truncated"]
    assert max(map(len, seen)) < 10**5


@given(st.integers(1, 15), st.integers(0, 15), st.integers(5, 20))
def test_a_pair_is_cut_as_the_tokenizers_library_cuts_it(query, document, limit):
    tokenizer = Tokenizer(models.WordLevel({"q": ord("q"), "d": ord("d")}))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.enable_truncation(limit - 3)
    body = {"query": "q" * query, "documents": ["d" * document], "truncate_prompt_tokens": limit}
    tokens = Planner(counting.model("rerank"), {}).plan(body).inputs[0].tokens
    assert [token for token in tokens if token < START] == tokenizer.encode("q " * query, "d " * document).ids


def test_token_ids_are_the_models_own_only_if_they_show_it_or_the_request_says_so():
    bench = Bench()
    assert bench.data(input=[START, 104, 105, END]) == bench.data(input="hi")
    assert bench.data(input=[[START, *[104] * 300, END]], truncate=True) == bench.data(input="h" * 300, truncate=True)
    assert bench.data(input=[104, 105], token_encoding="model") and bench.steps[-1] == [""]
    for unsure, ids in [(bench, [104, 105]), (Bench(frame=Frame([0], [], [2])), [0, 104, 2])]:
        with pytest.raises(InferqError, match="check_embedding_ctx_length=False"):
            unsure.data(input=ids)
    with pytest.raises(InferqError, match="no token 256"):
        bench.data(input=[START, 256, END])


def test_token_ids_under_an_openai_name_are_decoded_by_tiktoken(monkeypatch):
    tiktoken = pytest.importorskip("tiktoken")
    # The real vocabulary is a download.
    ranks = {bytes([byte]): 255 - byte for byte in range(256)}
    encoding = tiktoken.Encoding("small", pat_str=".", mergeable_ranks=ranks, special_tokens={})
    monkeypatch.setattr(tiktoken, "get_encoding", {"cl100k_base": encoding}.get)
    bench, ids = Bench(), encoding.encode("hello")
    assert bench.data(input=[ids], model="text-embedding-3-small") == bench.data(input="hello")
    assert bench.data(input=ids, token_encoding="cl100k_base") == bench.data(input="hello")
    with pytest.raises(InferqError, match="cl100k_base lacks"):
        bench.data(input=[999], token_encoding="cl100k_base")


def test_without_tiktokens_vocabulary_its_ids_are_refused(monkeypatch):
    monkeypatch.setitem(sys.modules, "tiktoken", None)
    with pytest.raises(InferqError, match="cannot load cl100k_base"):
        Bench().data(input=[104, 105], model="text-embedding-ada-002")


@given(st.lists(st.floats(width=32, allow_nan=False, allow_infinity=False), min_size=1))
def test_decimals_give_back_the_same_float32(numbers):
    vector = np.array(numbers, np.float32)
    assert (from_json(to_decimals(vector)) == vector).all()
