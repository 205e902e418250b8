"""Files to attach."""

import base64
import io

from PIL import Image


def pdf(*pages, field=None):
    """A PDF with a line of text on each page, and on the first a form's field that has been filled in."""
    font = "/Resources << /Font << /F 3 0 R >> >>"
    kids = " ".join(f"{6 + 2 * at} 0 R" for at in range(len(pages)))

    def stream(text, more=""):
        drawn = f"BT /F 12 Tf 5 5 Td ({text}) Tj ET"
        return f"<< {more} /Length {len(drawn)} >>\nstream\n{drawn}\nendstream"

    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {'/AcroForm << /Fields [4 0 R] >>' if field else ''} >>",
        f"<< /Type /Pages /Count {len(pages)} /Kids [{kids}] >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica >>",
        f"<< /Subtype /Widget /FT /Tx /T (a) /V ({field}) /F 4 /Rect [0 50 200 80] /AP << /N 5 0 R >> >>",
        stream(field, f"/Subtype /Form /BBox [0 0 200 30] {font}"),
    ]
    for at, text in enumerate(pages):
        widgets = "/Annots [4 0 R]" if field and not at else ""
        page = f"/Type /Page /Parent 2 0 R /MediaBox [0 0 600 100] {font} {widgets}"
        objects += [f"<< {page} /Contents {7 + 2 * at} 0 R >>", stream(text)]
    body, offsets = "%PDF-1.4\n", []
    for number, content in enumerate(objects, 1):
        offsets.append(len(body))
        body += f"{number} 0 obj\n{content}\nendobj\n"
    table = f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n" + "".join(
        f"{at:010} 00000 n \n" for at in offsets
    )
    return f"{body}{table}trailer << /Size {len(objects) + 1} /Root 1 0 R >>\nstartxref\n{len(body)}\n%%EOF".encode()


def scan():
    Image.new("L", (40, 40)).save(saved := io.BytesIO(), "PDF")
    return saved.getvalue()


def file_url(data, kind="application/pdf"):
    return f"data:{kind};base64,{base64.b64encode(data).decode()}"


def file_part(data, name="a.pdf", kind="application/pdf"):
    return {"type": "file", "file": {"filename": name, "file_data": file_url(data, kind)}}
