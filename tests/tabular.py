"""Tables for tests, with no gateway: the requests that they make, and the output for given answers."""

import base64
import csv
import io
import json
from pathlib import Path

from PIL import Image

from inferq_shared.errors import InferqError
from inferq_shared.tables.options import BatchOptions
from inferq_shared.tables.rows import Rows


def rows(name, data=None, output="out.csv", prompt="{text}", **options):
    if data is not None:
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())
    return Rows(BatchOptions(Path(name), Path(output), prompt, **options))


def bodies(work):
    return [json.loads(request.line())["body"] for request in work.requests()]


def prompts(work):
    return [body["messages"][-1]["content"] for body in bodies(work)]


def answered(work, *answers):
    """The output's bytes. An answer is its text, or fields of its choice. A line that cannot be made takes none."""
    left = iter(answers)

    def record_of(request):
        try:
            request.line()
        except InferqError as error:
            return json.dumps({"error": error.to_json()})
        given = {"message": {"content": answer}} if isinstance(answer := next(left), str) else answer
        body = {"choices": [{"finish_reason": "stop", **given}], "usage": {"completion_tokens": 4}}
        return json.dumps({"error": None, "response": {"body": body}})

    work.write(Path("draft"), record_of)
    return Path("draft").read_bytes()


def records(data):
    return list(csv.DictReader(io.StringIO(data.decode("utf-8-sig"), newline="")))


def data_of(part):
    return base64.b64decode(part["image_url"]["url"].partition(",")[2])


def image_of(part):
    return Image.open(io.BytesIO(data_of(part)))
