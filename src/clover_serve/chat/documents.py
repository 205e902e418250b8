"""The text of an attached file, which is plain text or a PDF."""

import base64
import json
import subprocess
import sys
from pathlib import Path

from clover_serve.chat.limits import MAX_CHARACTERS, MAX_PDF_PAGES, MAX_PDF_SECONDS
from clover_serve.util.errors import RequestError
from clover_serve.util.files import as_text


class UnreadableError(RequestError):
    """An attachment cannot be read. The message says why, as in "it is a damaged PDF"."""


def document_text(encoded: str) -> str:
    """The text of a file that is given in base64. Raises UnreadableError."""
    try:
        data = base64.b64decode("".join(encoded.split()).rstrip("=") + "==", altchars="-_", validate=False)
    except ValueError:
        raise UnreadableError("it is not valid base64") from None
    text = _pdf_text(data) if data[:1024].lstrip().startswith(b"%PDF-") else _plain_text(data)
    return text.replace("\r\n", "\n")


def _plain_text(data: bytes) -> str:
    try:
        if "\0" not in (text := as_text(data)):
            return text
    except UnicodeError:
        pass
    raise UnreadableError("it is neither a PDF nor text in UTF-8 or UTF-16")


def _pdf_text(data: bytes) -> str:
    program = Path(__file__).with_name("pdf_text.py")
    command = [sys.executable, "-P", str(program), str(MAX_PDF_PAGES), str(MAX_CHARACTERS)]
    try:
        done = subprocess.run(command, input=data, capture_output=True, timeout=MAX_PDF_SECONDS, check=True)
    except subprocess.TimeoutExpired:
        raise UnreadableError(f"it takes more than {MAX_PDF_SECONDS} seconds to read") from None
    except subprocess.CalledProcessError:
        raise UnreadableError("it is a damaged PDF") from None
    if isinstance(pages := json.loads(done.stdout), str):
        raise UnreadableError(pages)
    if not any(page.strip() for page in pages):
        raise UnreadableError("it is a PDF with no text, such as a scan")
    return "\n\n".join(
        f"[Page {number}]\n{page}"
        if page.strip()
        else f"[Page {number} has no text. You cannot see its pictures.]"
        for number, page in enumerate(pages, 1)
    )
