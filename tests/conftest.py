import itertools
import os
from pathlib import Path

import pytest
from hypothesis import settings

import counting
from harness import Stack
from services import INITDB, Postgres, RedisServer

pytest.register_assert_rewrite("conformance")
if not Path("/dev/nvidiactl").exists():
    # Triton reads this when it is imported, which other libraries do.
    os.environ["TRITON_INTERPRET"] = "1"
# Tests run side by side, and threads that spin while they wait for each other are then many times slower.
os.environ.setdefault("GOMP_SPINCOUNT", "1000")
settings.register_profile("inferq", derandomize=True, deadline=None, database=None)
settings.load_profile("inferq")


@pytest.fixture(scope="session")
def stack(tmp_path_factory):
    """One scripted stack, for tests that break nothing."""
    stack = Stack(tmp_path_factory.mktemp("stack"))
    try:
        yield stack.start()
    finally:
        stack.stop()
    assert "Traceback" not in stack.log.read_text()


@pytest.fixture(scope="session")
def pooling_stack(tmp_path_factory):
    """Likewise, with an embedder and a reranker."""
    stack = Stack(tmp_path_factory.mktemp("pooling"), counting.MODELS)
    try:
        yield stack.start()
    finally:
        stack.stop()
    assert "Traceback" not in stack.log.read_text()


@pytest.fixture
def new_stack(tmp_path):
    """Makes stacks that are not yet started, and stops them afterwards."""
    stacks, numbers = [], itertools.count()

    def make(*args, **kwargs):
        stacks.append(Stack(tmp_path / f"stack{next(numbers)}", *args, **kwargs))
        return stacks[-1]

    yield make
    for stack in stacks:
        stack.stop()
        print(stack.log.read_text() if stack.log.exists() else "")


@pytest.fixture
def gate(tmp_path):
    """A scripted answer waits for this file. It appears at the end of the test, so that no job is left waiting."""
    path = tmp_path / "gate"
    yield path
    path.touch()


@pytest.fixture(scope="session")
def postgres():
    if not INITDB:
        pytest.skip("needs PostgreSQL's server")
    server = Postgres().start()
    yield server
    server.remove()


@pytest.fixture
def redis_server(tmp_path):
    server = RedisServer(tmp_path)
    server.start()
    yield server
    server.kill()


@pytest.fixture
def clean_start(tmp_path, monkeypatch):
    """An empty folder and an empty environment."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", {})
