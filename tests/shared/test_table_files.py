"""Rows that are files, or that name them: folders, and --image-column."""

import os
import sys
from pathlib import Path

import pillow_heif
import pytest
from PIL import Image

from inferq_shared.errors import InferqError
from pictures import saved, square
from tabular import answered, data_of, image_of, prompts, records, rows


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def put(files):
    for name, data in files.items():
        Path(name).parent.mkdir(parents=True, exist_ok=True)
        Path(name).write_bytes(data if isinstance(data, bytes) else data.encode())


def tiff(*colours):
    first, *rest = (square(colour, 12) for colour in colours)
    return saved(first, "TIFF", save_all=True, append_images=rest)


def pdf(*pages):
    """PDFium finds the objects without a table of them."""
    kids = " ".join(f"{3 + 2 * n} 0 R" for n in range(len(pages)))
    objects = ["<< /Type /Catalog /Pages 2 0 R >>", f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>"]
    font = "<< /Font << /F << /Type /Font /Subtype /Type1 /BaseFont /Helvetica >> >> >>"
    for n, text in enumerate(pages):
        content = f"BT /F 12 Tf 20 50 Td ({text}) Tj ET"
        objects.append(
            f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 200 99] /Resources {font} /Contents {4 + 2 * n} 0 R >>"
        )
        objects.append(f"<< /Length {len(content)} >>\nstream\n{content}\nendstream")
    body = "".join(f"{n} 0 obj\n{text}\nendobj\n" for n, text in enumerate(objects, 1))
    return f"%PDF-1.4\n{body}trailer\n<< /Root 1 0 R >>\n%%EOF\n"


def centre(part):
    return image_of(part).getpixel((6, 6))


def test_each_page_of_a_tiff_is_a_row():
    put({"in/a.png": b"png", "in/b.tif": tiff("red", "blue"), "in/c.tif": tiff("lime")})
    work = rows("in", prompt="Page {page}")
    sent = prompts(work)
    assert [centre(picture) for picture, _ in sent[1:3]] == [(255, 0, 0), (0, 0, 255)]
    assert (sent[2][1]["text"], data_of(sent[3][0])) == ("Page 2", tiff("lime"))
    assert [(row["file"], row["page"], row["answer"]) for row in records(answered(work, *"wxyz"))] == [
        ("a.png", "1", "w"),
        ("b.tif", "1", "x"),
        ("b.tif", "2", "y"),
        ("c.tif", "1", "z"),
    ]


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_tiff_that_has_lost_pages_fails_its_row():
    whole = tiff("red", "blue")
    put({"in/cut.tif": whole[: len(whole) // 2]})
    (row,) = records(answered(rows("in", prompt="What?")))
    assert "cut.tif is damaged" in row["error"]


def test_a_heic_photo_is_sent_as_it_is():
    Path("in").mkdir()
    pillow_heif.from_pillow(square("red", 64)).save("in/red.HEIC")
    ((picture, _),) = prompts(rows("in", prompt="What?"))
    assert data_of(picture) == Path("in/red.HEIC").read_bytes()


def test_every_file_without_a_row_is_named_with_the_reason(caplog):
    put({"in/a.png": "", "in/notes.md": "", "in/b.docx": "", "in/.hidden": "", "in/out.csv": "", "other/c.png": ""})
    Path("in/linked").symlink_to("../other")
    os.mkfifo("in/pipe.png")
    assert len(prompts(rows("in", output="in/out.csv", prompt="What?"))) == 1
    assert sorted(caplog.messages) == [
        "Leaving out .hidden: hidden, or made by the system.",
        "Leaving out b.docx: not a known kind of photo or document (.docx).",
        "Leaving out linked: a link to a folder is not followed.",
        "Leaving out notes.md: documents are read only when the prompt has {text}.",
        "Leaving out pipe.png: not an ordinary file.",
    ]


def test_a_folder_of_documents_is_a_row_a_file(caplog):
    texts = {"in/1.txt": "café\r\nau lait".encode("utf-16"), "in/2.md": "- item", "in/3.pdf": pdf("One", "", "Three")}
    faulty = {"in/4.pdf": saved(square("red"), "PDF"), "in/5.pdf": "junk", "in/6.txt": " ", "in/7.txt": b"caf\xe9s"}
    put({**texts, **faulty, "in/photo.png": ""})
    output = records(answered(rows("in", prompt="{file}: {text}"), *"abc"))
    assert [(row["file"], row["text"], row["answer"]) for row in output[:3]] == [
        ("1.txt", "café\nau lait", "a"),
        ("2.md", "'- item", "b"),
        ("3.pdf", "One\n\nThree", "c"),
    ]
    reasons = ["Skipped: the PDF has no text", "is damaged", "Skipped: the file is empty", "not UTF-8"]
    assert [reason in row["error"] for reason, row in zip(reasons, output[3:], strict=True)] == [True] * 4
    assert ("may be scans: 2." in caplog.text, "Leaving out photo.png" in caplog.text) == (True, True)


def test_a_prompt_for_documents_must_ask_for_their_text():
    put({"in/a.txt": "a"})
    with pytest.raises(InferqError, match=r"with \{text\}"):
        rows("in", prompt="Sum up {file}.")


@pytest.mark.parametrize(
    ("module", "extra", "names"),
    [("pypdfium2", "pdf", ("in", "out.csv")), ("pyarrow.parquet", "parquet", ("a.csv", "out.parquet"))],
)
def test_a_missing_extra_is_named_before_anything_is_sent(monkeypatch, module, extra, names):
    put({"in/a.pdf": pdf("a"), "a.csv": "text\na"})
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(InferqError, match=rf"pip install '\.\[{extra}\]'$"):
        rows(names[0], output=names[1])


def test_an_image_column_takes_paths_and_urls(tmp_path):
    put({"data/pics/a.png": "beside", "pics/a.png": "hidden by the other", "b c.png": "current"})
    url = "https://example.com/a.png?size=2"
    cells = ["pics/a.png", r"pics\a.png", "b c.png", tmp_path / "b c.png", (tmp_path / "b c.png").as_uri(), url]
    work = rows("data/a.csv", "\n".join(map(str, ["Image", *cells])), prompt="What? {image}", image_column="image")
    pictures, texts = zip(*prompts(work), strict=True)
    assert [data_of(part) for part in pictures[:-1]] == [b"beside"] * 2 + [b"current"] * 3
    assert (pictures[-1]["image_url"]["url"], {part["text"] for part in texts}, work.kind) == (url, {"What?"}, "vision")


def test_a_row_whose_picture_is_missing_says_so():
    put({"a.png": "png"})
    work = rows("a.csv", "text,image\n,a.png\nb,gone.png\nc,\n", image_column="image")
    assert [(row["answer"], row["error"][:33]) for row in records(answered(work, "seen"))] == [
        ("seen", ""),
        ("", "There is no picture gone.png besi"),
        ("", "Skipped: the row names no picture"),
    ]


def test_a_row_that_names_a_tiff_sends_all_its_pages():
    put({"a.tif": tiff("red", "blue")})
    ((*pages, _),) = prompts(rows("a.csv", "image\na.tif", prompt="What?", image_column="image"))
    assert list(map(centre, pages)) == [(255, 0, 0), (0, 0, 255)]


def test_a_changed_picture_is_another_line():
    def key():
        return next(rows("a.csv", "image\na.png", prompt="What?", image_column="image").requests()).key

    Image.new("RGB", (1, 1)).save("a.png")
    before = key()
    assert key() == before
    Image.new("RGB", (99, 99)).save("a.png")
    assert key() != before


@pytest.mark.parametrize("cell", ["red.png", "my photos/1.JPG", "https://example.com/1.webp?w=2", "data:image/png;x"])
def test_a_prompt_that_names_a_column_of_pictures_is_refused_unless_they_are_meant_as_text(cell):
    put({"my photos/1.JPG": ""})
    with pytest.raises(InferqError, match="--image-column 'image'"):
        rows("a.csv", f"id,image\n1,{cell}\n2,", prompt="What colour is it? {image}")
    assert prompts(rows("a.csv", prompt="{image}", paths_as_text=True)) == [cell]


def test_text_that_mentions_a_picture_is_only_text():
    assert len(prompts(rows("a.csv", "text\nSee the attached photo.jpg\nIt broke\nscan.png"))) == 3
