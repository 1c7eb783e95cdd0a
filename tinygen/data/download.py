"""Corpora that are not yet files: a URL, or the built-in text. Half of one is never kept."""

import hashlib
import platform
import re
from collections.abc import Callable
from pathlib import Path, PurePosixPath
from urllib.parse import unquote, urlsplit

from tinygen import files, formatting
from tinygen.errors import TinygenError, UsageError

TIMEOUT_SECONDS = 30
PYTHON_REFERENCE = "builtin:python-reference"  # the language reference behind `help()`

Progress = Callable[[str, int, int | None], None]  # the task, bytes done, bytes in all if known


def silent(task: str, done: int, total: int | None) -> None:
    """The `Progress` of a caller that shows nothing."""


def download(url: str, folder: Path, sha256: str | None, progress: Progress) -> Path:
    path = download_path(url, folder)
    if not path.exists():
        with files.staged(path) as draft:
            _fetch(url, draft, path.suffix.lower() == ".gz", progress)
            check_sha256(draft, sha256, url, "Nothing was kept.")
    else:
        check_sha256(path, sha256, str(path), "Delete it to download it again.")
    return path


def download_path(url: str, folder: Path) -> Path:
    """Named for the whole URL, since half the corpora on the web are called input.txt."""
    if not re.match("https?://", url, re.IGNORECASE):
        raise UsageError(f"Cannot fetch {url}. Give an http or https URL, or a local path.")
    name = PurePosixPath(unquote(re.split("[?#]", url)[0])).name
    tag = hashlib.sha256(url.encode()).hexdigest()[:8]
    return folder / f"{tag}-{re.sub(r'[^A-Za-z0-9._-]', '_', name)[-80:]}"


def check_sha256(path: Path, expected: str | None, name: str, advice: str = "") -> None:
    if expected and (actual := files.sha256(path)) != expected:
        raise TinygenError(
            f"{name} has SHA-256 {actual}, but data.sha256 is {expected}. "
            f"If the file was meant to change, update data.sha256. {advice}".strip()
        )


def _fetch(url: str, path: Path, keep_packed: bool, progress: Progress) -> None:
    import requests
    from urllib3.exceptions import HTTPError, ProtocolError

    headers = {"User-Agent": "tinygen", "Accept-Encoding": "identity"}
    with path.open("wb") as file:
        try:
            with requests.get(url, headers=headers, stream=True, timeout=TIMEOUT_SECONDS) as reply:
                reply.raise_for_status()
                _refuse_web_page(url, reply.headers.get("Content-Type", ""))
                total = reply.raw.length_remaining
                # Object stores send what was uploaded compressed, whatever the client accepts.
                for block in reply.raw.stream(1 << 18, decode_content=not keep_packed):
                    file.write(block)
                    progress("Downloading", reply.raw.tell(), total)
        except ProtocolError:
            raise TinygenError(
                f"The download of {url} broke off after {formatting.size(reply.raw.tell())}. "
                "Nothing was kept; try again."
            ) from None
        except (requests.RequestException, HTTPError) as error:
            raise TinygenError(
                f"Could not download {url}: {_root_cause(error)}. "
                "Check the address and your connection, or save the file and give its path."
            ) from None


def _root_cause(error: BaseException) -> BaseException:
    return _root_cause(error.__context__) if error.__context__ else error


def _refuse_web_page(url: str, content_type: str) -> None:
    if content_type.startswith("text/html") and not urlsplit(url).path.endswith((".html", ".htm")):
        raise TinygenError(f"{url} is a web page, not a text file. Use the link to the raw file.")


def builtin_file(source: str, folder: Path) -> Path:
    if source != PYTHON_REFERENCE:
        raise UsageError(f"There is no corpus {source}. The built-in one is {PYTHON_REFERENCE}.")
    path = folder / f"python-reference-{platform.python_version()}.txt"
    if not path.exists():
        files.write_text(path, python_reference())
    return path


def python_reference() -> str:
    """Topics quote each other at length. A repeat on both sides of the split would flatter us."""
    from pydoc_data.topics import topics

    paragraphs: dict[str, str] = {}
    for name in sorted(topics):
        for paragraph in re.split(r"\n\s*\n", topics[name].strip("\n")):
            paragraphs.setdefault(" ".join(paragraph.split()), paragraph)
    return "\n\n".join(paragraphs.values()) + "\n"
