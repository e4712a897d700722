"""The halfbyte servers that this user has running. Each leaves a note of its address while it lives."""

import contextlib
import json
import os
from collections.abc import Iterator
from pathlib import Path

import platformdirs
import psutil

_VERSION = 1


def _folder() -> Path:
    return platformdirs.user_state_path("halfbyte") / "servers"


@contextlib.contextmanager
def announced(url: str) -> Iterator[None]:
    """Let `run`, `ps` and `stop` find this process's server."""
    path = _folder() / f"{os.getpid()}.json"
    with contextlib.suppress(OSError):  # a server with a read-only home still serves
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(
            json.dumps({"version": _VERSION, "url": url, "started": psutil.Process().create_time()})
        )
    try:
        yield
    finally:
        with contextlib.suppress(OSError):
            path.unlink()


def chosen() -> str | None:
    """The server that the user has named, which may be on another computer."""
    host = os.environ.get("HALFBYTE_HOST", "").strip().rstrip("/")
    return f"http://{host}" if host and "://" not in host else host or None


def running() -> list[str]:
    """The addresses of the servers that are up."""
    if url := chosen():
        return [url]
    urls = []
    for path in sorted(_folder().glob("*.json")):
        with contextlib.suppress(OSError, ValueError, KeyError, psutil.Error):
            note, process = json.loads(path.read_text()), psutil.Process(int(path.stem))
            # A server that was killed leaves its note, and its process id may since have been reused.
            alive = (
                abs(process.create_time() - note["started"]) < 2 and process.status() != psutil.STATUS_ZOMBIE
            )
            if note["version"] == _VERSION and alive:
                urls.append(note["url"])
    return urls
