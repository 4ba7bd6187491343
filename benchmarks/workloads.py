"""Write the benchmark workloads as OpenAI batch files (JSON Lines).

    workloads.py OUT_DIR --model NAME [--seed N] [--scale X] [--text FILE]

Each file has the shape, and the line order, that a plain script would give it.
The prose is Python's own reference manual unless --text names another source.
"""

import argparse
import base64
import io
import json
import random
import re
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

SMALLEST_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"

Body = dict[str, Any]

RUBRICS = {
    "tone": ["formal", "casual", "neutral"],
    "audience": ["beginner", "expert", "general"],
    "purpose": ["definition", "warning", "example"],
    "clarity": ["clear", "unclear", "mixed"],
}
QUESTIONS = [
    "What is this text about?",
    "Name one rule that the text states.",
    "Who would need to read this?",
    "Which term matters most here, and why?",
    "Give this text a title.",
    "What could a reader get wrong?",
]
RECORD = {
    "type": "object",
    "properties": {
        "main_subject": {"type": "string", "maxLength": 40},
        "intended_audience": {"enum": RUBRICS["audience"]},
        "statement_purpose": {"enum": RUBRICS["purpose"]},
        "mentions_an_error": {"type": "boolean"},
        "needs_human_review": {"type": "boolean"},
    },
    "additionalProperties": False,
}
RECORD["required"] = list(RECORD["properties"])


class Prose:
    """Hands out passages of a text, never the same sentence twice."""

    def __init__(self, text: str, rng: random.Random) -> None:
        sentences = re.split(r"(?<=\.) ", " ".join(text.split()))
        plain = {s for s in sentences if re.fullmatch(r"[A-Z][\w ,;'()\"-]{50,260}\.", s)}
        self.unused = rng.sample(sorted(plain), len(plain))

    def take(self, words: int) -> str:
        passage: list[str] = []
        while len(passage) < words:
            if not self.unused:
                raise SystemExit("the text is too short for this --scale: name a longer one with --text")
            passage += self.unused.pop().split()
        return " ".join(passage)


def ask(user: Any, max_tokens: int, system: str | None = None, **options: Any) -> Body:
    messages = [{"role": "system", "content": system}] if system else []
    messages.append({"role": "user", "content": user})
    return {"messages": messages, "max_tokens": max_tokens, "temperature": 0, **options}


def classify(prose: Prose, rng: random.Random, scale: float) -> Iterator[Body]:
    """Every row is judged under each of four few-shot rubrics."""
    systems = [
        f"Judge the {name} of a sentence. Answer with one of: {', '.join(labels)}.\n\n"
        + "\n\n".join(f"Sentence: {prose.take(10)}\nAnswer: {rng.choice(labels)}" for _ in range(12))
        for name, labels in RUBRICS.items()
    ]
    for _ in range(round(24 * scale)):
        row = prose.take(10)
        for system in systems:
            yield ask(f"Sentence: {row}\nAnswer:", 6, system)


def docqa(prose: Prose, rng: random.Random, scale: float, words: int = 400) -> Iterator[Body]:
    """Six questions about each document."""
    for _ in range(round(8 * scale)):
        document = prose.take(words)
        for question in QUESTIONS:
            yield ask(f"{document}\n\n{question}", 32, "Answer from the text.")


def extract(prose: Prose, rng: random.Random, scale: float) -> Iterator[Body]:
    """One JSON record, held to a schema, from each row."""
    system = f"Describe the sentence as JSON that follows this schema: {json.dumps(RECORD)}"
    schema = {"type": "json_schema", "json_schema": {"name": "record", "schema": RECORD, "strict": True}}
    for _ in range(round(48 * scale)):
        yield ask(prose.take(10), 160, system, response_format=schema)


def rewrite(prose: Prose, rng: random.Random, scale: float) -> Iterator[Body]:
    """Light edits, whose output mostly repeats the input."""
    for _ in range(round(24 * scale)):
        yield ask(f"Fix the spelling in this text and change nothing else:\n\n{prose.take(55)}", 96)


def chat(prose: Prose, rng: random.Random, scale: float) -> Iterator[Body]:
    """Sampled answers to unrelated prompts: nothing to share."""
    for _ in range(round(32 * scale)):
        prompt = f"{prose.take(10)} Explain at length what that means."
        yield ask(prompt, 96, temperature=0.7, top_p=0.9, seed=rng.randrange(2**31))


def vision(prose: Prose, rng: random.Random, scale: float) -> Iterator[Body]:
    """Four questions about each picture."""
    from PIL import Image, ImageDraw

    for _ in range(round(3 * scale)):
        picture = Image.new("RGB", (512, 512), "white")
        x, y = rng.randrange(40, 200), rng.randrange(40, 200)
        draw = ImageDraw.Draw(picture)
        rng.choice([draw.ellipse, draw.rectangle])((x, y, x + 260, y + 260), rng.choice(["red", "green", "blue"]))
        png = io.BytesIO()
        picture.save(png, "PNG")
        url = "data:image/png;base64," + base64.b64encode(png.getvalue()).decode()
        for question in ["What colour is the shape?", "What shape is it?", "Is there any text?", "Describe it."]:
            yield ask([{"type": "image_url", "image_url": {"url": url}}, {"type": "text", "text": question}], 16)


@contextmanager
def written(*options: str) -> Iterator[Path]:
    """A folder of every workload, for a model called "model"."""
    with tempfile.TemporaryDirectory() as folder:
        main([folder, "--model", "model", "--vision-model", "model", *options])
        yield Path(folder)


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("out", type=Path)
    parser.add_argument("--model", required=True)
    parser.add_argument("--vision-model", help="also write vision.jsonl for this model (needs Pillow)")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--text", type=Path)
    parser.add_argument("--shuffle", action="store_true", help="put the lines in random order")
    parser.add_argument("--document-words", type=int, default=400, help="the length of docqa's documents")
    args = parser.parse_args(arguments)

    text = args.text.read_text("utf-8") if args.text else " ".join(topics.values())
    models = dict.fromkeys([classify, docqa, extract, rewrite, chat], args.model)
    if args.vision_model:
        models[vision] = args.vision_model
    args.out.mkdir(parents=True, exist_ok=True)
    for workload, model in models.items():
        rng = random.Random(f"{workload.__name__}{args.seed}")
        options = {"words": args.document_words} if workload is docqa else {}
        bodies = list(workload(Prose(text, rng), rng, args.scale, **options))
        if args.shuffle:
            rng.shuffle(bodies)
        with (args.out / f"{workload.__name__}.jsonl").open("w", encoding="utf-8") as file:
            for n, body in enumerate(bodies):
                line = {"custom_id": f"{workload.__name__}-{n}", "method": "POST", "url": "/v1/chat/completions"}
                print(json.dumps({**line, "body": {"model": model, **body}}), file=file)


if __name__ == "__main__":
    main()
