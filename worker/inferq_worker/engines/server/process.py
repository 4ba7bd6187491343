"""A server that the worker starts, and that ends when the worker does."""

import logging
import os
import re
import secrets
import socket
import subprocess
import threading
from collections import deque
from collections.abc import Mapping, Sequence
from contextlib import suppress

import psutil

from inferq_shared.errors import InferqError, describe_exit
from inferq_shared.process import start_reaper
from inferq_shared.settings.installation import is_loopback
from inferq_worker.machine.clock import awake_time

log = logging.getLogger(__name__)

HOST = "127.0.0.1"
# Where vLLM, llama-server and llama-cpp-python look. Unlike a command line, other users cannot read these.
_KEY_VARIABLES = ("VLLM_API_KEY", "LLAMA_API_KEY", "API_KEY")
_ERROR_NAME = re.compile(r"\b[A-Z]\w+Error\b|out of memory|GGML_ASSERT")
# It may be downloading a model.
_LONGEST_SILENCE_S = 3600
_KEPT_LINES, _SHOWN_LINES, _LINE_BYTES = 200, 3, 2000


class OwnedServer:
    def __init__(self, command: Sequence[str], threads: int, variables: Mapping[str, str], api_key: str | None) -> None:
        with socket.create_server((HOST, 0)) as free:
            self._port = free.getsockname()[1]
        self.url, self.api_key = f"http://{HOST}:{self._port}/v1", api_key or secrets.token_hex()
        # What it prints as it loads is logged. The rest may quote prompts, so only its errors' names are ever shown.
        self.loading = True
        self._heard_at = awake_time()
        self._lines: deque[str] = deque(maxlen=_KEPT_LINES)
        for name, value in {"port": self._port, "host": HOST, "api_key": self.api_key, "threads": threads}.items():
            command = [word.replace(f"{{{name}}}", str(value)) for word in command]
        inherited = {name: value for name, value in os.environ.items() if not name.lstrip("_").startswith("INFERQ_")}
        environment = {**variables, **inherited, **dict.fromkeys(_KEY_VARIABLES, self.api_key)}
        self._reaper = start_reaper()
        try:
            self._process = subprocess.Popen(
                command,
                env=environment,
                stdin=subprocess.DEVNULL,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                process_group=self._reaper.pid,
            )
        except OSError as error:
            raise InferqError(f"The server's program {command[0]} could not be started: {error.strerror}.") from None
        self._reader = threading.Thread(target=self._read_output, name="server output", daemon=True)
        self._reader.start()

    @property
    def processes(self) -> list[psutil.Process]:
        with suppress(psutil.Error):
            first = psutil.Process(self._process.pid)
            return [first, *first.children(recursive=True)]
        return []

    def require_running(self) -> None:
        if (status := self._process.poll()) is None:
            if self.loading and awake_time() - self._heard_at > _LONGEST_SILENCE_S:
                raise InferqError(f"The server has neither answered nor printed anything for {_LONGEST_SILENCE_S} s.")
            return
        self.kill()
        self._reader.join(1)
        if self.loading:
            # Its very last lines are often only a farewell.
            errors = [line for line in self._lines if "error" in line.lower()] or list(self._lines)
            said = " ".join(errors[-_SHOWN_LINES:])
        else:
            said = ", ".join(dict.fromkeys(_ERROR_NAME.findall("\n".join(self._lines))))
        raise InferqError(f"The server {describe_exit(status)}." + (f" It said: {said}" if said else ""))

    def require_loopback(self) -> None:
        for process in self.processes:
            with suppress(psutil.Error):
                for address in (c.laddr for c in process.net_connections("tcp") if c.status == psutil.CONN_LISTEN):
                    if address and address.port == self._port and not is_loopback(address.ip):
                        raise InferqError(
                            f"The server listens on {address.ip}, where other machines reach it. "
                            'Give its command the address "{host}".'
                        )

    def kill(self) -> None:
        if self._reaper.returncode is None:
            self._reaper.communicate()

    def _read_output(self) -> None:
        assert self._process.stdout
        while data := self._process.stdout.readline(_LINE_BYTES):
            if line := data.decode(errors="replace").replace(self.api_key, "…").strip():
                self._lines.append(line)
                if self.loading:
                    self._heard_at = awake_time()
                    log.info("server: %s", line)
