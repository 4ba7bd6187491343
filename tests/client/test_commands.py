"""`inferq chat`, `image`, `jobs`, `models` and `status`, against real processes."""

import json
import os
import pty
import signal
import subprocess
import sys
from contextlib import contextmanager

import pytest
from PIL import Image

from harness import INFERQ, SCRIPTED, Stack, content, environment, free_port
from inferq.cli import app
from scripted import chat, script
from subjects.diffusion import save_checkpoint

HOSTILE = "[red]:fox:\x1b]0;title\x07"
HOSTILE_SHOWN = r"[red]:fox:\x1b]0;title\x07"


@pytest.fixture(scope="module")
def several(tmp_path_factory):
    folder = tmp_path_factory.mktemp("several")
    source, defaults = save_checkpoint(folder / "tiny.safetensors"), {"size": "32x16", "steps": 1}
    painter = {"source": source, "engine": "stable-diffusion", "threads": 1, "defaults": defaults}
    terse = {**SCRIPTED["scripted"], "defaults": {"max_tokens": 2}}
    stack = Stack(folder, {**SCRIPTED, "terse": terse, "a/tiny": painter, "b/tiny": painter})
    try:
        yield stack.start()
    finally:
        stack.stop()


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs a command in this process, which saves starting Python. Gives its exit status, output and errors."""

    def run(stack, *arguments):
        monkeypatch.chdir(tmp_path)
        monkeypatch.setenv("INFERQ_URL", stack.url)
        monkeypatch.setattr(sys, "argv", ["inferq", *map(str, arguments)])
        with pytest.raises(SystemExit) as ended:
            app.main()
        return ended.value.code or 0, *capsys.readouterr()

    return run


@contextmanager
def started(stack, *arguments, stream=subprocess.PIPE):
    variables = environment(INFERQ_URL=stack.url, TERM="dumb")
    # Tests that run in a shell's background inherit an ignored SIGINT.
    options = {"preexec_fn": lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)}
    options |= dict.fromkeys(("stdin", "stdout", "stderr"), stream)
    with subprocess.Popen([*INFERQ, *arguments], cwd=stack.folder, env=variables, **options) as process:
        try:
            yield process
        finally:
            process.kill()


def read_until(terminal, ending):
    seen = b""
    while not seen.endswith(ending.encode()):
        seen += os.read(terminal, 1)
    return seen.decode()


def test_help_imports_nothing_heavy():
    command = [sys.executable, "-X", "importtime", "-m", "inferq", "--help"]
    shown = subprocess.run(command, env=environment(), capture_output=True, text=True, check=True)
    imported = {line.split()[-1] for line in shown.stderr.splitlines()}
    assert ("chat" in shown.stdout, imported & {"httpx", "pydantic", "sqlalchemy", "numpy"}) == (True, set())


def test_chat_passes_its_options_on(stack, run):
    assert run(stack, "chat", "Hello", "--system", script("abcdef"), "--max-tokens", 4) == (0, "abcd\n", "")
    job = json.loads(run(stack, "chat", script({"random": 6}), "--temperature", 0, "--json")[1])
    assert (content(job), job) == ("aaaaaa", stack.job(job["id"]))


def test_chat_keeps_reasoning_out_of_the_answer(stack, run):
    assert run(stack, "chat", script("<think>hm</think>", "yes")) == (0, "yes\n", "hm\n")


def test_a_key_that_cannot_be_sent_is_refused_and_not_shown(stack, run, monkeypatch):
    monkeypatch.setenv("INFERQ_API_KEY", "secret\n")
    status, _, error = run(stack, "models")
    assert (status, "INFERQ_API_KEY" in error, "secret" in error) == (1, True, False)


def test_chat_reads_standard_input_and_gives_a_pipe_the_exact_text(stack):
    with started(stack, "chat") as process:
        assert process.communicate(script(HOSTILE).encode("utf-8-sig")) == (f"{HOSTILE}\n".encode(), b"")


def test_chat_streams_and_ctrl_c_cancels_its_job(stack, gate):
    with started(stack, "chat", script("early", {"wait": gate})) as process:
        assert process.stdout.read(5) == b"early"
        process.send_signal(signal.SIGINT)
        assert (process.wait(), process.stderr.read()) == (130, b"")
    assert stack.jobs(limit=1)[0]["status"] == "cancelled"


def test_a_conversation_on_a_terminal_remembers_finished_turns_and_shows_escapes_as_text(stack, gate):
    terminal, theirs = pty.openpty()
    with started(stack, "chat", stream=theirs) as process:
        os.close(theirs)
        read_until(terminal, "> ")
        os.write(terminal, script("AB", "CD", {"wait": gate}).encode() + b"\n")
        read_until(terminal, "ABCD")
        process.send_signal(signal.SIGINT)
        assert "Cancelled." in read_until(terminal, "> ")
        # The engine follows the first script in the conversation, so the second answer shows what is remembered.
        for question in (script(HOSTILE), "And again?"):
            os.write(terminal, question.encode() + b"\n")
            assert f"\n{HOSTILE_SHOWN}\r\n" in read_until(terminal, "\n> ")
        os.write(terminal, b"\x04")
        assert process.wait() == 0
    os.close(terminal)


def test_several_models_answer_side_by_side(several, run):
    status, shown, _ = run(several, "chat", script(HOSTILE), "-m", "scripted", "-m", "terse")
    headings, _, answers = ([cell.strip() for cell in row.split("│")] for row in shown.splitlines())
    assert (status, headings, answers) == (0, ["scripted", "terse"], [HOSTILE_SHOWN, "[r"])
    jobs = json.loads(run(several, "chat", script("abcd"), "-m", "terse", "-m", "scripted", "--json")[1])
    assert [content(job) for job in jobs] == ["ab", "abcd"]


def test_a_model_that_is_refused_leaves_no_other_running(stack, run, gate):
    status, _, error = run(stack, "chat", script({"wait": gate}), "-m", "scripted", "-m", "missing")
    assert (status, "no model 'missing'" in error, stack.jobs(limit=1)[0]["status"]) == (1, True, "cancelled")


def test_image_writes_a_png_and_overwrites_it_only_when_forced(several, run, tmp_path):
    (file := tmp_path / "fox.png").write_text("precious")
    assert run(several, "image", "a fox", "-o", file) == (
        1,
        "",
        f"inferq: {file} exists. Add --force to overwrite it.\n",
    )
    assert file.read_text() == "precious"
    assert run(several, "image", "a fox", "-o", file, "--force", "--size", "16x16")[:2] == (0, f"{file}\n")
    assert Image.open(file).size == (16, 16)


def test_each_models_images_get_names_of_their_own(several, run, tmp_path):
    arguments = "image", "a fox", "-m", "a/tiny", "-m", "b/tiny", "-n", 2, "--seed", 7, "-o", "fox.png", "--json"
    images = [image for job in json.loads(run(several, *arguments)[1]) for image in job["result"]["data"]]
    assert images == [{"seed": 6 + n, "file": f"fox-{model}_tiny-{n}.png"} for model in "ab" for n in (1, 2)]
    assert [Image.open(tmp_path / image["file"]).size for image in images] == [(32, 16)] * 4


def test_jobs_are_listed_shown_and_cancelled(stack, run, gate):
    done = stack.run(chat("the answer"), metadata={"note": "[red]\x9b"})
    waiting = stack.submit(chat({"wait": gate}))
    assert [row.split()[0] for row in run(stack, "jobs", "--limit", 2)[1].splitlines()] == ["ID", waiting, done["id"]]
    assert json.loads(run(stack, "jobs", "--status", "succeeded", "--limit", 1, "--json")[1]) == [done]
    assert json.loads(run(stack, "jobs", "--json", "show", done["id"])[1]) == done
    shown = run(stack, "jobs", "show", done["id"])[1]
    assert (r"[red]\x9b" in shown, shown.endswith("\nthe answer\n")) == (True, True)
    assert run(stack, "jobs", "cancel", waiting, done["id"])[1].split() == [
        waiting,
        "cancelled",
        done["id"],
        "succeeded",
    ]


def test_models_and_status_show_what_is_served(several, run, gate):
    assert run(several, "models")[1].splitlines()[3].split() == ["a/tiny", "ready", "image", "-", "-"]
    assert json.loads(run(several, "models", "--json")[1]) == several.http.get("/v1/models").json()["data"]
    several.wait_for_text(several.submit(chat("a", {"wait": gate})))
    status = json.loads(run(several, "status", "--json")[1])
    assert status["models"][0] == {"model": "scripted", "state": "ready", "queued": 0, "running": 1}
    assert (status["ready"], len(status["workers"])) == (True, 4)
    assert ["scripted", "ready", "0", "1"] in [row.split() for row in run(several, "status")[1].splitlines()]


@pytest.mark.parametrize(
    ("arguments", "status", "cause"),
    [
        (["chat", "x" * 9000], 1, "context"),
        (["chat", " "], 1, "prompt is empty"),
        (["chat", "Hello", "--temperature", "9"], 1, "temperature"),
        (["chat", "Hello", "--image", "inferq.png"], 2, "inferq.png"),
        (["chat", "Hello", "--max-token", "9"], 2, "--max-tokens"),
        (["image"], 2, "Missing argument"),
        (["image", "a fox"], 1, "No model takes image jobs"),
        (["image", "a fox", "-o", "fox.jpg"], 1, ".png"),
        (["image", "a fox", "-o", "missing/fox.png"], 1, "folder missing"),
        (["jobs", "--status", "done"], 1, "succeeded"),
        (["jobs", "show", "job?1"], 1, "no job 'job?1'"),
        (["jobs", "show", ""], 1, "no job"),
        (["status", "--url", "NOWHERE"], 1, "Is inferq up?"),
    ],
)
def test_a_failure_is_one_line_that_names_its_cause(stack, run, arguments, status, cause):
    ended, shown, error = run(stack, *(word.replace("NOWHERE", f"127.0.0.1:{free_port()}") for word in arguments))
    assert (ended, shown, error.count("\n")) == (status, "", 1)
    assert cause in error
