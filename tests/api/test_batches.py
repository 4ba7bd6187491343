import json

import openai
import pytest
from openai.types import Batch, FileObject

from harness import jsonl, line, text_of, until
from scripted import chat


def lines(count):
    return [line(n, chat(f"answer {n}")) for n in range(count)]


def test_a_file_is_uploaded_listed_read_and_deleted(stack):
    data = bytes(range(256)) * 10_000
    file = stack.openai.files.create(file=("данные.jsonl", data), purpose="batch")
    assert (FileObject.model_validate(file.to_dict()).bytes, file.filename) == (len(data), "данные.jsonl")
    assert stack.openai.files.retrieve(file.id) == next(iter(stack.openai.files.list(purpose="batch"))) == file
    assert list(stack.openai.files.list(order="asc", limit=1))[-1] == file
    assert stack.openai.files.content(file.id).content == data
    assert stack.openai.files.delete(file.id).deleted
    assert file not in list(stack.openai.files.list())
    with pytest.raises(openai.NotFoundError):
        stack.openai.files.content(file.id)


def test_a_batch_gives_every_answer_in_input_order_with_counts_and_usage(stack):
    batch = stack.run_batch(lines(100), metadata={"night": "1"})
    Batch.model_validate(batch.to_dict())
    assert (batch.status, batch.error_file_id, batch.expires_at) == ("completed", None, None)
    assert batch.request_counts.to_dict() == {"total": 100, "completed": 100, "failed": 0}
    assert list(stack.answers_of(batch).items()) == [(str(n), f"answer {n}") for n in range(100)]
    records = stack.records(batch.output_file_id)
    usages = [record["response"]["body"]["usage"] for record in records]
    assert batch.usage.total_tokens == sum(usage["total_tokens"] for usage in usages)
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert batch.usage.input_tokens_details.cached_tokens == cached > 0
    assert next(iter(stack.openai.batches.list(limit=1))).metadata == {"night": "1"}
    assert text_of(stack.events(records[3]["id"])) == "answer 3"


def test_interleaved_prefixes_are_each_computed_once(stack):
    def body(n):
        return chat(messages=[{"role": "system", "content": f"{n % 30:02}" * 200}, {"role": "user", "content": str(n)}])

    usage = stack.run_batch([line(n, body(n)) for n in range(120)]).usage
    assert usage.input_tokens - usage.input_tokens_details.cached_tokens < 30 * 420 + 120 * 20


def test_a_bad_line_fails_alone(stack):
    bad = {
        "long": (chat("x" * 9000), "9012 tokens"),
        "model": (chat("x", model="other"), "scripted"),
        "field": (chat("x", temperature="hot"), "temperature"),
        "engine": (chat({"raise": "boom"}), "boom"),
        "surrogate": (chat("\ud83d"), "surrogate"),
        "body": (None, "body"),
    }
    records = [line("first", chat("a")), *(line(name, body) for name, (body, _) in bad.items())]
    batch = stack.run_batch([*records, line("url", chat("x"), "/v1/embeddings"), line("last", chat("z"))])
    assert batch.request_counts.to_dict() == {"total": 9, "completed": 2, "failed": 7}
    assert stack.answers_of(batch) == {"first": "a", "last": "z"}
    errors = {record["custom_id"]: record for record in stack.records(batch.error_file_id)}
    for name, (_, cause) in {**bad, "url": (None, "url")}.items():
        assert cause in errors[name]["response"]["body"]["error"]["message"]
    assert stack.job(errors["long"]["id"])["attempts"] == 1


def test_a_batch_whose_lines_are_all_bad_still_ends(stack):
    batch = stack.run_batch([line(1, {})])
    assert (batch.status, batch.output_file_id, batch.request_counts.failed) == ("completed", None, 1)


@pytest.mark.parametrize(
    ("data", "number", "code"),
    [
        (jsonl(lines(1)) + b"\n[]\n", 3, "invalid_line"),
        (jsonl(lines(2) + lines(1)), 3, "duplicate_custom_id"),
        (jsonl(lines(1)) + b'{"custom_id": "1", ', 2, "invalid_json"),
        (jsonl([{"body": chat("x")}]), 1, "invalid_custom_id"),
        (jsonl(lines(1)).decode().encode("utf-16"), 1, "invalid_json"),
        (jsonl({"custom_id": str(n)} for n in range(50_001)), 50_001, "too_large"),
        (b"", 1, "empty_file"),
        (b"\xef\xbb\xbf\r\n\n", 1, "empty_file"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_broken_file_fails_before_any_inference_and_names_the_line(stack, data, number, code):
    batch = stack.run_batch(data)
    assert (batch.status, batch.errors.data[0].line, batch.errors.data[0].code) == ("failed", number, code)
    assert stack.jobs(batch_id=batch.id) == []


def test_a_file_as_windows_saves_it_gives_the_same_answers(stack):
    text = "a\u2028b\x85c\x00"
    records = [json.dumps(line(name, chat(text)), ensure_ascii=False) for name in ("x\x00", "é")]
    batch = stack.run_batch(("\ufeff" + "\r\n\r\n  \r\n".join(records)).encode())
    assert stack.answers_of(batch) == {"x\x00": text, "é": text}


def test_a_batch_outlives_its_input_file_and_its_output_outlives_the_batch(stack):
    batch_id = stack.start_batch(lines(2000))
    stack.openai.files.delete(stack.batch(batch_id).input_file_id)
    batch = stack.ended_batch(batch_id)
    assert stack.http.delete(f"/v1/batches/{batch_id}").json()["deleted"]
    assert (stack.jobs(batch_id=batch_id), len(stack.answers_of(batch))) == ([], 2000)


def test_a_cancelled_batch_keeps_what_it_finished(stack, gate):
    batch_id = stack.start_batch([line("done", chat("yes")), *(line(n, chat({"wait": gate})) for n in range(3))])
    until(lambda: stack.batch(batch_id).request_counts.completed)
    assert stack.http.delete(f"/v1/batches/{batch_id}").status_code == 409
    assert stack.http.delete(f"/v1/jobs/{stack.jobs(batch_id=batch_id)[0]['id']}").status_code == 409
    assert stack.openai.batches.cancel(batch_id).status == "cancelling"
    batch = stack.ended_batch(batch_id)
    assert (batch.status, stack.answers_of(batch)) == ("cancelled", {"done": "yes"})
    assert [record["error"]["code"] for record in stack.records(batch.error_file_id)] == ["batch_cancelled"] * 3


def test_a_single_job_overtakes_a_batch_that_fills_the_worker(stack, gate):
    batch_id = stack.start_batch([line(n, chat("a", {"wait": gate}, "b")) for n in range(40)])
    until(lambda: len(stack.jobs(batch_id=batch_id, status="running")) == 8)
    assert stack.openai.chat.completions.create(**chat("first")).choices[0].message.content == "first"
    gate.touch()
    assert set(stack.answers_of(stack.ended_batch(batch_id)).values()) == {"ab"}


def test_batches_take_turns(stack, gate):
    long_id = stack.start_batch([line(n, chat({"wait": gate})) for n in range(200)])
    short_id = stack.start_batch(lines(4))
    until(lambda: stack.batch(short_id).status == "in_progress")
    gate.touch()
    assert stack.ended_batch(long_id).status == stack.ended_batch(short_id).status == "completed"
    starts = sorted(job["started_at"] for job in stack.jobs(batch_id=long_id))
    assert max(job["started_at"] for job in stack.jobs(batch_id=short_id)) < starts[100]


@pytest.mark.parametrize("endpoint", ["/chat/completions", "/v1/chat/completions"])
def test_azures_urls_which_lack_the_version_are_taken(stack, endpoint):
    urls = {"azure": "/chat/completions", "openai": "/v1/chat/completions", "other": "/completions"}
    batch = stack.run_batch([line(name, chat(name), url) for name, url in urls.items()], endpoint=endpoint)
    assert (stack.answers_of(batch), batch.request_counts.failed) == ({"azure": "azure", "openai": "openai"}, 1)


def test_files_and_a_batchs_output_say_when_they_expire(stack):
    hour = {"anchor": "created_at", "seconds": 3600}
    upload = stack.openai.files.create(file=("a", b"x"), purpose="batch", expires_after=hour)
    batch = stack.run_batch([*lines(1), line("bad", {})], output_expires_after=hour)
    made = [stack.openai.files.retrieve(file_id) for file_id in (batch.output_file_id, batch.error_file_id)]
    assert [file.expires_at - file.created_at for file in (upload, *made)] == [3600] * 3
    assert stack.openai.files.retrieve(batch.input_file_id).expires_at is None


def test_an_expired_file_is_gone(stack):
    file = stack.openai.files.create(file=b"x", purpose="batch", expires_after={"anchor": "created_at", "seconds": 1})
    until(lambda: stack.http.get(f"/v1/files/{file.id}/content").status_code == 404)
    assert file not in list(stack.openai.files.list())


@pytest.mark.parametrize(
    ("policy", "named"),
    [
        ({"anchor": "last_active_at", "seconds": 9}, "anchor"),
        ({"anchor": "created_at"}, "seconds"),
        ({"seconds": 0}, "seconds"),
    ],
)
def test_a_bad_expiry_is_refused_by_name(stack, policy, named):
    with pytest.raises(openai.BadRequestError, match=named):
        stack.openai.files.create(file=b"x", purpose="batch", expires_after=policy)
    with pytest.raises(openai.BadRequestError, match=named):
        stack.start_batch(lines(1), output_expires_after=policy)


def test_a_batch_for_another_endpoint_or_a_missing_file_is_refused(stack):
    with pytest.raises(openai.BadRequestError, match="/v1/chat/completions"):
        stack.start_batch(lines(1), endpoint="/v1/moderations")
    with pytest.raises(openai.NotFoundError):
        stack.openai.batches.create(input_file_id="file-0", endpoint="/v1/completions", completion_window="24h")
    with pytest.raises(openai.BadRequestError, match="purpose"):
        stack.openai.files.create(file=b"x", purpose="fine-tune")


def test_an_idempotency_key_gives_the_same_batch_and_refuses_another_request(stack):
    file_id = stack.openai.files.create(file=jsonl(lines(1)), purpose="batch").id

    def create(key, endpoint="/v1/chat/completions"):
        new = {"input_file_id": file_id, "endpoint": endpoint, "metadata": {"night": "1"}}
        return stack.http.post("/v1/batches", json=new, headers={"Idempotency-Key": key})

    assert create("one").json()["id"] == create("one").json()["id"] != create("two").json()["id"]
    assert create("one", "/v1/completions").status_code == 409
