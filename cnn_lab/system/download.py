"""Download a file, going on from where a stall, a lost connection or Ctrl-C left it."""

import time
from http import HTTPStatus
from http.client import HTTPException
from pathlib import Path
from typing import BinaryIO
from urllib.error import HTTPError
from urllib.request import Request, urlopen

from cnn_lab.system.console import progress_bar

TIMEOUT_SECONDS = 8
PAUSES = (1, 2, 4, 8, 15)
"""The seconds before each new try. A try that gets further starts the list again."""
_PASSING = (408, 429, 500, 502, 503, 504)


class DownloadError(Exception):
    """Its text is a short reason."""


def download(url: str, target: Path, label: str, max_bytes: int) -> None:
    """What `target` already holds is taken for the file's start, so check the result."""
    if not url.startswith(("http://", "https://", "file://")):
        raise DownloadError("an address must start with https://, http:// or file://")
    with target.open("ab") as file:
        furthest = file.tell()
        pauses = list(PAUSES if furthest else PAUSES[:1])  # offline, the user should hear soon
        while problem := _try(url, file, label, max_bytes):
            if file.tell() > furthest:
                furthest, pauses = file.tell(), list(PAUSES)
            if not pauses:
                stopped = f"it stopped after {file.tell():,} bytes, which are kept: "
                raise DownloadError(stopped + problem if file.tell() else problem)
            time.sleep(pauses.pop(0))


def _try(url: str, file: BinaryIO, label: str, max_bytes: int) -> str | None:
    """Gives the problem, if there is one that may pass."""
    try:
        _append(url, file, label, max_bytes)
    except HTTPError as error:
        if error.code in _PASSING:
            return str(error)
        if error.code != HTTPStatus.REQUESTED_RANGE_NOT_SATISFIABLE:  # which means none is left
            raise DownloadError(error) from error
    except (OSError, HTTPException) as error:
        return str(getattr(error, "reason", error)) or "the server did not answer"
    except ValueError as error:
        raise DownloadError(error) from error
    return None


def _append(url: str, file: BinaryIO, label: str, max_bytes: int) -> None:
    headers = {"User-Agent": "cnn-lab"} | (
        {"Range": f"bytes={file.tell()}-"} if file.tell() else {}
    )
    with urlopen(Request(url, headers=headers), timeout=TIMEOUT_SECONDS) as response:
        if response.status != HTTPStatus.PARTIAL_CONTENT:  # the whole file comes again
            file.seek(0)
            file.truncate()
        length = response.headers.get("Content-Length")
        total = file.tell() + int(length) if length else None
        with progress_bar(label, total, file.tell()) as advance:
            while chunk := response.read1(2**16):
                if max(total or 0, file.tell() + len(chunk)) > max_bytes:
                    file.truncate(0)
                    raise DownloadError(f"it is larger than {max_bytes / 1e9:g} GB")
                advance(file.write(chunk))
    if total and file.tell() < total:
        raise ConnectionError("the server closed the connection")
