"""Finding a model's files, on disk and on a mock hub."""

import hashlib
import json
import os
import re
import subprocess
import sys
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import unquote, urlsplit

import numpy as np
import pytest
import safetensors.numpy

from harness import free_port, inferq
from inferq_shared.errors import InferqError
from inferq_worker.engines.weights.files import find_file, find_mmproj, identify

SPLIT = ["Q8_0/m-Q8_0-00001-of-00002.gguf", "Q8_0/m-Q8_0-00002-of-00002.gguf"]
REPOSITORIES = {
    "owner/many": ["README.md", "m-Q4_K.gguf", "m-Q4_K_M.gguf", "m.BF16.gguf", "m_f16.gguf", "mmproj-F16.gguf", *SPLIT],
    "owner/one": ["README.md", "only.gguf", "mmproj-only.gguf", "world.pth"],
    "owner/private": ["secret.gguf"],
    "owner/dynamic": ["m-Q4_K_M.gguf", "m-UD-Q4_K_M.gguf", "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf"],
    "owner/base": ["config.json", "model.safetensors", "pytorch_model.bin", "tokenizer.json"],
    "owner/lora": ["adapter_config.json", "adapter_model.safetensors", "training_args.bin"],
    "owner/exl2": ["config.json", "model.safetensors"],
    "owner/t5": ["config.json", "model.safetensors"],
    "owner/diffusers": ["model_index.json", "unet/config.json", "v1-5.safetensors"],
}
TENSORS = safetensors.numpy.save({"a": np.zeros(1)}).decode()
CONTENTS = {
    "owner/base/config.json": '{"model_type": "llama"}',
    "owner/base/model.safetensors": TENSORS,
    "owner/lora/adapter_config.json": '{"peft_type": "LORA", "base_model_name_or_path": "owner/base"}',
    "owner/lora/adapter_model.safetensors": TENSORS,
    "owner/exl2/config.json": '{"model_type": "llama", "quantization_config": {"quant_method": "exl2"}}',
    "owner/t5/config.json": '{"model_type": "t5"}',
}
TOKEN = "hf_for_the_mock_hub"
# huggingface_hub reads its environment as it is imported.
FIND = """
import json, sys
from inferq_shared.errors import InferqError
from inferq_worker.engines.weights.files import find_file
from inferq_worker.engines.weights.checkpoints import find_checkpoint
from inferq_worker.engines.weights.files import find_mmproj

def find(source, suffix):
    try:
        if suffix == "checkpoint":
            return str(find_checkpoint(source))
        return (find_mmproj(source) if suffix == "mmproj" else find_file(source, suffix)).read_text()
    except InferqError as error:
        return str(error)

print(json.dumps([find(*arguments) for arguments in json.loads(sys.argv[1])]))
"""


class Hub(BaseHTTPRequestHandler):
    """A file that is not in CONTENTS holds its own name."""

    def do_GET(self):
        parts = unquote(urlsplit(self.path).path).removeprefix("/api/models").strip("/").split("/")
        repository, action, name = "/".join(parts[:2]), parts[2:3], "/".join(parts[4:])
        files = REPOSITORIES.get(repository)
        if self.server.status == "silent":
            self.rfile.read(1)
        elif self.server.status:
            self.reply(self.server.status, "")
        elif not files or ("private" in repository and self.headers["Authorization"] != f"Bearer {TOKEN}"):
            self.reply(401, "", {"X-Error-Code": "RepoNotFound"})
        elif action == ["tree"]:
            sizes = {f: len(CONTENTS.get(f"{repository}/{f}", f)) for f in files}
            self.reply(200, json.dumps([{"type": "file", "path": f, "size": sizes[f], "oid": "0" * 40} for f in files]))
        elif action in ([], ["revision"]):
            self.reply(
                200, json.dumps({"id": repository, "sha": "a" * 40, "siblings": [{"rfilename": f} for f in files]})
            )
        elif name not in files:
            self.reply(404, "", {"X-Error-Code": "EntryNotFound"})
        else:
            if self.command == "GET":
                self.server.downloads.append(name)
            body = CONTENTS.get(f"{repository}/{name}", name)
            self.reply(200, body, {"ETag": f'"{hashlib.sha1(body.encode()).hexdigest()}"', "X-Repo-Commit": "a" * 40})

    do_HEAD = do_GET

    def reply(self, status, body, headers=None):
        self.send_response(status)
        for name, value in {"Content-Length": str(len(body)), **(headers or {})}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(body.encode() if self.command == "GET" else b"")

    def log_message(self, *arguments):
        pass


@pytest.fixture
def hub(tmp_path):
    def find(*sources, **variables):
        inherited = {k: v for k, v in os.environ.items() if not k.startswith(("HF_", "HUGGING"))}
        arguments = json.dumps([source if isinstance(source, tuple) else (source, ".gguf") for source in sources])
        command = [sys.executable, "-c", FIND, arguments]
        return json.loads(
            subprocess.check_output(command, cwd=tmp_path, env={**inherited, **server.own, **variables}, timeout=20)
        )

    with ThreadingHTTPServer(("127.0.0.1", 0), Hub) as server:
        server.own = {
            "HF_ENDPOINT": f"http://127.0.0.1:{server.server_port}",
            "HF_HOME": str(tmp_path),
            "no_proxy": "*",
        }
        server.downloads, server.find, server.status = [], find, None
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield server
        server.shutdown()


def test_a_file_is_chosen_by_its_name_its_quantisation_or_being_the_only_one(hub):
    expected = {
        "owner/many:Q4_K": "m-Q4_K.gguf",
        "owner/many:q4_k_m": "m-Q4_K_M.gguf",
        "owner/many:F16": "m_f16.gguf",
        "owner/many/m.BF16.gguf": "m.BF16.gguf",
        "owner/one": "only.gguf",
        "owner/dynamic:UD-Q4_K_XL": "UD-Q4_K_XL/m-UD-Q4_K_XL.gguf",
        "owner/dynamic:UD-Q4_K_M": "m-UD-Q4_K_M.gguf",
        "owner/dynamic:Q4_K_M": "m-Q4_K_M.gguf",
        ("owner/one", ".pth"): "world.pth",
        ("owner/many:F16", "mmproj"): "mmproj-F16.gguf",
        ("owner/one", "mmproj"): "mmproj-only.gguf",
    }
    assert hub.find(*expected) == hub.downloads == list(expected.values())


def test_every_part_of_a_split_file_is_downloaded_once(hub):
    assert hub.find("owner/many:Q8_0", f"owner/many/{SPLIT[1]}") == [SPLIT[0]] * 2
    assert hub.downloads == SPLIT


def test_a_name_that_fits_no_file_or_several_is_refused_with_the_choices(hub):
    several, none, missing, unknown = hub.find("owner/many", "owner/one:Q2_K", "owner/one/other.gguf", "owner/nothing")
    assert several.endswith(f"There are: {SPLIT[0]}, m-Q4_K.gguf, m-Q4_K_M.gguf, m.BF16.gguf, m_f16.gguf.")
    assert none.endswith("There are: only.gguf.")
    assert "lacks other.gguf" in missing
    assert "no access to a repository owner/nothing" in unknown
    assert hub.downloads == []


def test_pull_fetches_an_adapter_with_its_base_and_no_weights_that_cannot_run(hub, tmp_path):
    run = inferq(
        "pull", "owner/exl2", "owner/t5", "owner/diffusers", "owner/one", "owner/lora", cwd=tmp_path, **hub.own
    )
    reasons = ["quantised with exl2", "is an encoder-decoder", "is a diffusers pipeline", "such as owner/one/only.gguf"]
    assert [reason for reason in reasons if reason not in run.stderr] == []
    assert re.fullmatch(r"owner/lora: \S*owner--base\S*, \S*owner--lora\S*\n", run.stdout)
    weights = [name for name in hub.downloads if not name.endswith(".json")]
    assert weights == ["adapter_model.safetensors", "model.safetensors"]


def test_a_private_repository_needs_hf_token(hub):
    assert all("set HF_TOKEN" in error for error in hub.find("owner/private", "owner/private/secret.gguf"))
    assert hub.find("owner/private", HF_TOKEN=TOKEN) == ["secret.gguf"]


def test_what_was_downloaded_is_found_without_the_hub(hub):
    sources = ["owner/many:Q8_0", "owner/many/m-Q4_K.gguf", "owner/one"]
    found = hub.find(*sources)
    assert hub.find(*sources, HF_HUB_OFFLINE="1") == found == [SPLIT[0], "m-Q4_K.gguf", "only.gguf"]


@pytest.mark.parametrize("status", [429, 500, "silent", "closed"])
def test_what_was_downloaded_does_not_wait_for_a_hub_that_is_in_trouble(hub, tmp_path, status):
    folder = tmp_path / "hub/models--owner--checkpoint"
    (snapshot := folder / "snapshots" / ("a" * 40)).mkdir(parents=True)
    (folder / "refs").mkdir()
    (folder / "refs/main").write_text("a" * 40)
    for name in ("config.json", "model.safetensors"):
        (snapshot / name).touch()
    sources = ["owner/many:Q8_0", "owner/many/m-Q4_K.gguf"]
    found, hub.status = hub.find(*sources), status
    closed = {"HF_ENDPOINT": f"http://127.0.0.1:{free_port()}"} if status == "closed" else {}
    assert hub.find(*sources, ("owner/checkpoint", "checkpoint"), **closed) == [*found, str(snapshot)]


def test_a_mistyped_path_is_not_taken_for_a_repository(hub, tmp_path):
    (tmp_path / "models").mkdir()
    paths = ["models/typo.gguf", "typo.gguf", str(tmp_path / "a/b.gguf"), "./a/b.gguf"]
    assert hub.find(*paths) == [f"There is no file {Path(path)}." for path in paths]


def test_a_folder_or_any_part_leads_to_the_first_part_if_all_are_there(tmp_path):
    first, second, mmproj = (tmp_path / Path(name).name for name in [*SPLIT, "mmproj.gguf"])
    for path in first, second, mmproj:
        path.touch()
    assert find_file(str(tmp_path), ".gguf") == find_file(str(second)) == first
    assert find_mmproj(str(tmp_path)) == find_file(str(mmproj)) == mmproj
    second.unlink()
    with pytest.raises(InferqError, match=f"no file .*{second.name}"):
        find_file(str(first))


def test_an_identity_changes_with_a_file_and_not_with_their_order(tmp_path):
    first, second = tmp_path / "a", tmp_path / "b"
    first.write_text("a")
    second.write_text("b")
    before = identify([first, second])
    assert identify([second, first]) == before
    second.write_text("bb")
    assert identify([first, second]) != before
