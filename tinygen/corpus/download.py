"""Fetches a corpus once, and never leaves half of one."""

import gzip
import hashlib
import re
import string
import zlib
from pathlib import Path, PurePosixPath
from urllib.parse import quote, unquote, urlsplit

from tinygen import files, phrases
from tinygen.corpus.progress import Progress
from tinygen.errors import TinygenError, UsageError

TIMEOUT_SECONDS = 30


def download_path(url: str, folder: Path) -> Path:
    """Named for the whole URL, since half the corpora on the web are called input.txt."""
    if not re.match("https?://", url, re.IGNORECASE):
        raise UsageError(f"Cannot fetch {url}. Give an http or https URL, or a local path.")
    name = PurePosixPath(unquote(re.split("[?#]", url)[0])).name
    tag = hashlib.sha256(url.encode()).hexdigest()[:8]
    return folder / f"{tag}-{re.sub(r'[^A-Za-z0-9._-]', '_', name)[-80:]}"


def download(url: str, folder: Path, sha256: str | None, progress: Progress) -> Path:
    path = download_path(url, folder)
    if not path.exists():
        with files.staged(path) as draft:
            _fetch(url, draft, path.suffix.lower() == ".gz", progress)
            check_sha256(draft, sha256, url, "Nothing was kept.")
    else:
        check_sha256(path, sha256, str(path), "Delete it to download it again.")
    return path


def check_sha256(path: Path, expected: str | None, name: str, advice: str = "") -> None:
    if expected and (actual := files.sha256(path)) != expected:
        raise TinygenError(
            f"{name} has SHA-256 {actual}, but data.sha256 is {expected}. "
            f"If the file was meant to change, update data.sha256. {advice}".strip()
        )


def _fetch(url: str, path: Path, keep_packed: bool, progress: Progress) -> None:
    from http.client import HTTPException
    from urllib.request import Request, urlopen

    with path.open("wb") as file:
        try:
            request = Request(
                quote(url, safe=string.punctuation), headers={"User-Agent": "tinygen"}
            )
            with urlopen(request, timeout=TIMEOUT_SECONDS) as response:
                _refuse_web_page(url, response.headers.get_content_type())
                # Object stores send what was uploaded compressed, whatever the client accepts.
                packed = response.headers["Content-Encoding"] == "gzip" and not keep_packed
                body = gzip.GzipFile(fileobj=response) if packed else response
                total = None if packed else response.length
                while block := body.read(1 << 18):
                    file.write(block)
                    progress("Downloading", file.tell(), total)
        except (OSError, HTTPException, ValueError, EOFError, zlib.error) as error:
            raise TinygenError(
                f"Could not download {url}: {getattr(error, 'reason', error)}. "
                "Check the address and your connection, or save the file and give its path."
            ) from None
        if total is not None and file.tell() < total:
            raise TinygenError(
                f"The download of {url} broke off after {phrases.size(file.tell())} "
                f"of {phrases.size(total)}. Nothing was kept; try again."
            )


def _refuse_web_page(url: str, content_type: str) -> None:
    if content_type == "text/html" and not urlsplit(url).path.endswith((".html", ".htm")):
        raise TinygenError(f"{url} is a web page, not a text file. Use the link to the raw file.")
