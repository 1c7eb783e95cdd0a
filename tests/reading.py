"""Reading files as a corpus does, short of tokenizing them, and making files to read."""

import io
import zipfile
from pathlib import Path

from tinygen.config.schema import DataConfig
from tinygen.data.download import silent
from tinygen.data.sources import find_sources
from tinygen.data.survey import survey

WORD = "http://schemas.openxmlformats.org/wordprocessingml/2006/main"


def read(source, content=None, **settings):
    """The documents and the notices. With `content`, it first writes the file."""
    if content is not None:
        Path(source).write_bytes(content if isinstance(content, bytes) else content.encode())
    data = DataConfig(source=str(source), **settings)
    found = survey(find_sources(data, silent), data, silent)
    documents = []
    for file in (measured.source for measured in found.train):
        parts = list(file.read(data))
        documents += parts if file.kind.is_records else ["".join(parts)]
    return documents, "\n".join(found.notes)


def documents(source, content=None, **settings):
    return read(source, content, **settings)[0]


def text(source, content=None, **settings):
    [document] = documents(source, content, **settings)
    return document


def zipped(parts):
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in parts.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def docx(body, name="word/document.xml"):
    return zipped({name: f'<w:document xmlns:w="{WORD}"><w:body>{body}</w:body></w:document>'})


def epub(*bodies, locked=None):
    """Its chapters are stored, named and listed in the opposite of their reading order."""
    page = (
        '<?xml version="1.0" encoding="UTF-8"?><html xmlns="http://www.w3.org/1999/xhtml">'
        '<head><title/><script src="a.js"/></head><body>{}</body></html>'
    )
    chapters = dict(enumerate(reversed(bodies)))
    kind = 'media-type="application/xhtml+xml"'
    items = "".join(f'<item id="c{n}" href="text/part%20{n}.xhtml" {kind}/>' for n in chapters)
    spine = "".join(f'<itemref idref="c{n}"/>' for n in reversed(chapters))
    parts = {
        "mimetype": "application/epub+zip",
        "META-INF/container.xml": (
            '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container"><rootfiles>'
            '<rootfile full-path="OPS/book.opf"/></rootfiles></container>'
        ),
        "OPS/book.opf": (
            f'<package xmlns="http://www.idpf.org/2007/opf"><manifest>{items}'
            f'<item id="nav" href="nav.xhtml" properties="nav" {kind}/>'
            f'<item id="toc" href="toc.xhtml" {kind}/><item id="spare" href="spare.xhtml" {kind}/>'
            '<item id="cover" href="cover.svg" media-type="image/svg+xml"/></manifest><spine>'
            f'<itemref idref="cover"/><itemref idref="nav"/><itemref idref="toc"/>{spine}</spine>'
            '<guide><reference type="toc" href="toc.xhtml"/></guide></package>'
        ),
        **{f"OPS/{name}.xhtml": page.format(name) for name in ("nav", "toc", "spare")},
        **{f"OPS/text/part {n}.xhtml": page.format(body) for n, body in chapters.items()},
    }
    if locked:
        parts["META-INF/encryption.xml"] = (
            '<encryption xmlns="http://www.w3.org/2001/04/xmlenc#">'
            f'<CipherReference URI="{locked}"/></encryption>'
        )
    return zipped(parts)
