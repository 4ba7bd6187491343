"""What `inferq chat` reads from standard input, beside an argument."""

import os
import pty
import sys
import threading

import pytest

from inferq import Client
from inferq.cli import app, chat


@pytest.fixture
def ask(stack, monkeypatch, capsys):
    """Gives the prompt that the model got, and the command's remarks."""
    monkeypatch.setattr(chat, "_STDIN_WAIT_S", 0.01)
    asked, submit = [], Client.submit

    def record(client, body, **options):
        asked.append(body["messages"][0]["content"])
        return submit(client, body, **options)

    monkeypatch.setattr(Client, "submit", record)

    def ask(descriptor, *options):
        monkeypatch.setattr(sys, "argv", ["inferq", "chat", "Why?", "--url", stack.url, *options])
        with os.fdopen(descriptor) as stdin, pytest.raises(SystemExit):
            monkeypatch.setattr(sys, "stdin", stdin)
            app.main()
        output, remarks = capsys.readouterr()
        assert output == "ok\n"
        return asked.pop(), remarks

    return ask


@pytest.fixture
def file(tmp_path):
    (tmp_path / "text").write_bytes("café\nau lait\n".encode("utf-8-sig"))
    return os.open(tmp_path / "text", os.O_RDONLY)


def test_a_file_follows_the_argument(ask, file):
    assert ask(file) == ("Why?\n\ncafé\nau lait", "")


def test_it_can_be_left_unread(ask, file):
    assert ask(file, "--no-stdin") == ("Why?", "")


def test_a_file_that_a_shell_loop_is_reading_is_left_to_it(ask, file):
    os.read(file, 9)
    assert ask(file) == ("Why?", "")


@pytest.mark.parametrize("mode", [os.O_RDONLY, os.O_WRONLY])
def test_an_empty_or_unreadable_input_adds_nothing(ask, mode):
    assert ask(os.open(os.devnull, mode)) == ("Why?", "")


def test_an_idle_pipe_is_given_up_with_a_remark(ask):
    reading, writing = os.pipe()
    with os.fdopen(writing, "w"):
        prompt, remarks = ask(reading)
    assert (prompt, "--stdin waits" in remarks) == ("Why?", True)


def test_a_slow_pipe_can_be_waited_for(ask):
    reading, writing = os.pipe()
    threading.Timer(0.5, lambda: (os.write(writing, b"late"), os.close(writing))).start()
    assert ask(reading, "--stdin") == ("Why?\n\nlate", "")


def test_a_terminal_is_never_read(ask):
    keyboard, terminal = pty.openpty()
    with os.fdopen(keyboard, "wb", buffering=0) as keys:
        keys.write(b"typed ahead\n")
        assert ask(terminal, "--stdin") == ("Why?", "")
