"""The text of a text, Markdown or PDF file. PDF needs the extra [pdf]."""

import logging
from contextlib import closing
from pathlib import Path
from typing import Any

from inferq_shared.errors import InferqError
from inferq_shared.tables.formats.extras import import_extra
from inferq_shared.tables.formats.text import open_text

log = logging.getLogger(__name__)

SUFFIXES = (".txt", ".text", ".md", ".markdown", ".rst", ".pdf")


def is_pdf(path: Path) -> bool:
    return path.suffix.lower() == ".pdf"


def require_library() -> Any:
    return import_extra("pypdfium2", "pdf")


def text_of(path: Path, encoding: str | None) -> str:
    if is_pdf(path):
        return _pdf_text(path)
    with open_text(path, encoding) as file:
        return file.read().strip()


def _pdf_text(path: Path) -> str:
    pdfium = require_library()
    try:
        with path.open("rb") as file, closing(pdfium.PdfDocument(file)) as document:
            pages = [_page_text(page) for page in document]
    except pdfium.PdfiumError as error:
        raise InferqError(f"{path} is damaged, has a password, or is not a PDF. {error}") from None
    if any(pages) and not all(pages):
        numbers = ", ".join(str(number) for number, text in enumerate(pages, 1) if not text)
        log.warning(f"{path} has no text on these pages, which may be scans: {numbers}.")
    return "\n\n".join(filter(None, pages))


def _page_text(page: Any) -> str:
    with closing(page), closing(page.get_textpage()) as text:
        found: str = text.get_text_bounded()
    # PDFium puts \x02 for a hyphen that ends a line, and joins the lines.
    return found.replace("\r\n", "\n").replace("\x02", "-").strip()
