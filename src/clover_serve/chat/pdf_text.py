"""A program that reads a PDF on its input, and prints its pages' text, or the reason why it cannot, as JSON.

It runs as a process of its own, so that a PDF which is slow, vast or crashes the library cannot harm the server.
"""

import json
import resource
import sys
from contextlib import suppress

import pypdfium2 as pdfium

MAX_MEMORY = 2**31


def page_texts(data: bytes, max_pages: int, max_characters: int) -> list[str] | str:
    try:
        pdf = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        return "it is a PDF that needs a password" if locked else "it is a damaged PDF"
    if len(pdf) > max_pages:
        return f"it has more than {max_pages:,} pages"
    pdf.init_forms()
    texts = []
    for index in range(len(pdf)):
        if pdf.formenv:  # what was typed into a form is not part of the page until then
            pdf[index].flatten()
        texts.append(pdf[index].get_textpage().get_text_bounded())
        if (max_characters := max_characters - len(texts[-1])) < 0:
            return "it has too much text"
    return texts


if __name__ == "__main__":
    with suppress(ValueError):  # macOS takes no such limit
        resource.setrlimit(resource.RLIMIT_AS, (MAX_MEMORY, MAX_MEMORY))
    print(json.dumps(page_texts(sys.stdin.buffer.read(), *map(int, sys.argv[1:]))))
