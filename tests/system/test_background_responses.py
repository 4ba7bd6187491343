import itertools

from harness import ask, job_id_of, until


def text_in(events):
    return "".join(event.get("delta", "") for event in events)


def begin(stack, gate):
    """A background response that waits in mid-answer, and its events so far."""
    response = stack.openai.responses.create(**ask({"random": 12}, {"wait": gate}, {"random": 4}, background=True))
    with stack.follow_response(response.id) as events:
        return response, list(itertools.islice(events, 5 + 12))


def test_a_background_response_survives_kill_9_of_the_gateway_and_the_worker(new_stack, gate):
    stack = new_stack(lease_s=1).start()
    response, seen = begin(stack, gate)
    for process in ("inferq_api", "inferq_worker"):
        stack.kill(process)
    until(lambda: stack.answers("/health") and stack.job(job_id_of(response))["attempts"] == 2)
    with stack.follow_response(response.id, starting_after=seen[-1]["sequence_number"]) as events:
        gate.touch()
        seen += events
    final = stack.openai.responses.retrieve(response.id)
    assert (final.status, len(final.output_text), text_in(seen)) == ("completed", 16, final.output_text)
    assert [event["sequence_number"] for event in seen] == list(range(len(seen)))
    assert stack.response_events(response.id) == seen


def test_with_its_tokens_gone_too_a_response_begins_again_and_its_stream_is_never_spliced(
    new_stack, redis_server, gate
):
    stack = new_stack(lease_s=1, redis_url=redis_server.url).start()
    response, before = begin(stack, gate)
    with stack.follow_response(response.id) as events:
        assert list(itertools.islice(events, len(before))) == before
        redis_server.client.flushall()
        stack.kill("inferq_worker")
        error = next(events)
        gate.touch()
        live = [error, *events]
    again = stack.response_events(response.id)
    text = stack.openai.responses.retrieve(response.id).output_text
    assert (text_in(again), len(text), text.startswith(text_in(before))) == (text, 16, False)
    resumed = [stack.response_events(response.id, starting_after=e["sequence_number"]) for e in (before[-1], error)]
    for error, last in (live, *resumed):
        assert (error["code"], last["response"]) == ("worker_lost", again[-1]["response"])
    # A reader who had none of the first answer, or has some of the second, carries on.
    for index in (2, 8):
        assert stack.response_events(response.id, starting_after=again[index]["sequence_number"]) == again[index + 1 :]
