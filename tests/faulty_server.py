"""An OpenAI-compatible server that fails on request. It echoes the last message, a word to a chunk."""

import json
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from harness import free_port

PROBE = "Hi"


class FaultyServer:
    """`on_request(handler, text)` may answer in its place, and then returns True. Probes of health skip it."""

    def __init__(self):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/v1"
        self._http = None
        self.reset()

    def reset(self):
        self.owned_by, self.models, self.status = "somebody", ["only"], 200
        self.on_request = lambda handler, text: False
        self.bodies, self.keys = [], []

    @property
    def texts(self):
        return [body["messages"][-1]["content"] for body in self.bodies]

    def start(self):
        self._http = _Http(("127.0.0.1", self.port), _Handler)
        self._http.mock = self
        threading.Thread(target=self._http.serve_forever, args=[0.02], daemon=True).start()
        return self

    def stop(self):
        self._http.shutdown()
        self._http.server_close()


class _Http(ThreadingHTTPServer):
    request_queue_size = 256
    block_on_close = False


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        mock = self.server.mock
        mock.keys.append(self.headers["Authorization"])
        cards = [{"id": name, "owned_by": mock.owned_by} for name in mock.models]
        self.send({"data": cards}) if self.path == "/v1/models" else self.fail(404)

    def do_POST(self):
        mock = self.server.mock
        self.body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        text = self.body["messages"][-1]["content"]
        with suppress(ConnectionError):
            if mock.status != 200:
                return self.fail(mock.status)
            if text != PROBE:
                mock.bodies.append(self.body)
            if text == PROBE or not mock.on_request(self, text):
                self.answer(text if isinstance(text, str) else "a picture")
        return None

    def answer(self, text, finish=True):
        usage = {"prompt_tokens": 5, "completion_tokens": len(text.split())}
        if not self.body.get("stream"):
            return self.send({"choices": [{"message": {"content": text}, "finish_reason": "stop"}], "usage": usage})
        self.open_stream()
        for place, word in enumerate(text.split()):
            self.chunk({"choices": [{"delta": {"content": " " * bool(place) + word}}]})
        if finish:
            self.chunk({"choices": [{"delta": {}, "finish_reason": "stop"}]})
            self.chunk({"choices": [], "usage": usage})
            self.wfile.write(b"data: [DONE]\n\n")
        return True

    def open_stream(self):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        self.end_headers()

    def chunk(self, value):
        self.wfile.write(f"data: {json.dumps(value)}\n\n".encode())

    def fail(self, status, message="No.", **headers):
        return self.send({"error": {"message": message}}, status, **headers)

    def send(self, value, status=200, **headers):
        data = value if isinstance(value, bytes) else json.dumps(value).encode()
        self.send_response(status)
        for name, header in {"Content-Length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), header)
        self.end_headers()
        self.wfile.write(data)
        return True

    def wait_for_hang_up(self):
        with suppress(ConnectionError):
            self.rfile.read(1)
        return True

    def log_message(self, *_):
        pass
