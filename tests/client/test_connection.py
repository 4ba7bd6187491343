"""Where a client finds its gateway, and what it leaves alone."""

import os

import pytest

from inferq import Client, InferqError
from inferq_shared.settings import find_gateway

pytestmark = pytest.mark.usefixtures("clean_start")


def test_a_client_that_is_given_its_url_and_key_reads_no_settings(tmp_path):
    (tmp_path / ".env").write_bytes(b"\xff")
    (tmp_path / "inferq.toml").write_text("not toml")
    os.environ["INFERQ_PORT"] = "tcp://10.0.0.1:80"
    assert Client("http://127.0.0.1:9", "key").url == "http://127.0.0.1:9"
    os.environ |= {"INFERQ_URL": "http://127.0.0.1:7", "INFERQ_API_KEY": "key"}
    assert Client().url == "http://127.0.0.1:7"


def test_a_client_reads_the_files_for_what_it_lacks_and_changes_no_variable(tmp_path):
    (tmp_path / ".env").write_text("\ufeffINFERQ_API_KEY=from-dotenv\r\nINFERQ_URL=\r\nSECRET=1\r\n")
    (tmp_path / "inferq.toml").write_text('port = 9\napi_key = "from-toml"\n[models.unfinished]\n')
    before = dict(os.environ)
    assert find_gateway(None, None) == ("http://127.0.0.1:9", "from-dotenv")
    assert (Client().url, os.environ) == ("http://127.0.0.1:9", before)
    os.environ |= {"INFERQ_PORT": "7", "INFERQ_API_KEY": "from-variable"}
    assert find_gateway(None, None) == ("http://127.0.0.1:7", "from-variable")


@pytest.mark.parametrize(("text", "cause"), [("port =", r"inferq\.toml"), ('port = "high"', "port")])
def test_a_bad_setting_that_a_client_needs_is_named(tmp_path, text, cause):
    (tmp_path / "inferq.toml").write_text(text)
    with pytest.raises(InferqError, match=cause):
        Client()
