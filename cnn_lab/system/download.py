"""Download a file with fsspec, which Lightning installs anyway."""

from pathlib import Path
from urllib.parse import unquote

import aiohttp
import fsspec

from cnn_lab.system.console import Advance, progress_bar

TIMEOUT_SECONDS = 8


class DownloadError(Exception):
    """Its text is a short reason."""


def download(url: str, target: Path, label: str, max_bytes: int) -> None:
    timeout = aiohttp.ClientTimeout(sock_connect=TIMEOUT_SECONDS, sock_read=TIMEOUT_SECONDS)
    # The environment may name a proxy. An archive stays packed, whatever the server calls it.
    client = {"timeout": timeout, "trust_env": True, "auto_decompress": False}
    client["headers"] = {"Accept-Encoding": "identity"}
    if not url.startswith(("http://", "https://", "file://")):
        raise DownloadError("an address must start with https://, http:// or file://")
    try:
        system, path = fsspec.url_to_fs(
            unquote(url) if url.startswith("file:") else url, client_kwargs=client
        )
        with progress_bar(label, None) as advance:
            system.get_file(path, str(target), callback=_Progress(advance, max_bytes))
    except FileNotFoundError as error:
        raise DownloadError("Not Found") from error
    except aiohttp.ClientPayloadError as error:
        raise DownloadError(f"it stopped after {target.stat().st_size:,} bytes") from error
    except (OSError, ValueError, aiohttp.ClientError) as error:
        raise DownloadError(str(error) or "the server did not answer") from error


class _Progress(fsspec.Callback):
    def __init__(self, advance: Advance, max_bytes: int) -> None:
        super().__init__()
        self.advance, self.max_bytes = advance, max_bytes

    def relative_update(self, inc: int = 1) -> None:
        super().relative_update(inc)
        if max(self.size or 0, self.value) > self.max_bytes:
            raise DownloadError(f"it is larger than {self.max_bytes / 1e9:g} GB")
        self.advance(inc, total=self.size)
