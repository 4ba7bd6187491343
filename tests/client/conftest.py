import pytest


@pytest.fixture
def sent(stack):
    """The number of lines in each batch that the test has made, oldest first."""

    def batches():
        return stack.http.get("/v1/batches", params={"limit": 1000}).json()["data"]

    earlier = {batch["id"] for batch in batches()}
    return lambda: [b["request_counts"]["total"] for b in reversed(batches()) if b["id"] not in earlier]


@pytest.fixture
def state(tmp_path, monkeypatch):
    """The folder that holds the pending files of runs with no output file."""
    monkeypatch.setattr("inferq.batch.resume.user_state_path", lambda *_, **__: tmp_path)
    return tmp_path / "runs"
