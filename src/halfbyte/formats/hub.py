"""Downloading from the Hugging Face hub.

huggingface_hub supplies the listing, the addresses, the credentials and the HTTP client. The bytes
are written here, since its own download starts a file afresh after an interruption.
"""

import hashlib
import os
import re
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from huggingface_hub import HfApi, errors, get_hf_file_metadata, get_session, hf_hub_url
from huggingface_hub.utils import WeakFileLock, build_hf_headers, hf_raise_for_status

from halfbyte.errors import HalfbyteError, ModelError
from halfbyte.formats.cache import Repository
from halfbyte.formats.checkpoint import family_in
from halfbyte.formats.families import family_of
from halfbyte.formats.file import File
from halfbyte.formats.gguf import architecture_in, shard_names
from halfbyte.formats.names import Reference, model_ggufs, preference, tag_of
from halfbyte.formats.safetensors import INDEX, shards_in
from halfbyte.progress import Progress
from halfbyte.sizes import format_size

_TOKENIZER_FILES = (
    "generation_config.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "tokenizer.json",
)
_RANGE_BYTES = 1 << 30  # the hub's CDN will not send a file as large as gpt-oss-120b in one reply
_RETRY_SECONDS = (0.5, 1, 2, 4, 8)
_SPARE_BYTES = 64 << 20


class _Remote(NamedTuple):
    name: str
    url: str
    etag: str  # the SHA-256 of a large file
    size: int


def download(reference: Reference, progress: Progress) -> Path:
    """Fetch the files of one model into the cache, and return its GGUF or its folder."""
    assert reference.repository
    with _explained(reference.repository):
        pull = _Pull(reference.repository, progress)
        ggufs = model_ggufs(pull.files)
        if reference.file or reference.tag or ggufs:
            offered = [file for file in pull.files if file.endswith(".gguf")] if reference.file else ggufs
            if not (matching := [file for file in offered if reference.matches(file)]):
                listed = ", ".join(ggufs if reference.file else map(tag_of, ggufs)) or "no GGUF file"
                raise ModelError(f"{pull.name} has no {reference.file or reference.tag}; it has {listed}")
            path = pull.gguf(min(matching, key=preference))
        else:
            path = pull.safetensors()
        pull.cache.set_main(pull.snapshot.name)
        return path


@contextmanager
def _explained(repository: str) -> Iterator[None]:
    try:
        yield
    except HalfbyteError:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"{repository} is gated: accept its terms on the hub, and set HF_TOKEN") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{repository} is neither a folder nor a repository on the hub; if it is private, set HF_TOKEN"
        ) from None
    except Exception as error:  # the HTTP library beneath huggingface_hub differs between its versions
        reason = " ".join(str(error).split()) or type(error).__name__
        raise ModelError(f"cannot download {repository}: {reason:.300}") from error


class _Pull:
    def __init__(self, name: str, progress: Progress) -> None:
        self.name, self.progress, self.cache = name, progress, Repository(name)
        self.api = HfApi(endpoint=os.environ.get("HF_ENDPOINT"))
        info = self.api.model_info(name, timeout=30)
        self.files = [sibling.rfilename for sibling in info.siblings or ()]
        self.snapshot = self.cache.folder / "snapshots" / self._checked(info.sha)
        self.model = ""

    def _checked(self, name: str | None) -> str:
        """The hub's names become paths."""
        if not name or not all(re.fullmatch(r"\w[\w .+,=()\[\]-]*", part) for part in name.split("/")):
            raise ModelError(f"the hub gave the unusable name {name!r:.80} for a part of {self.name}")
        return name

    def gguf(self, file: str) -> Path:
        shards = [str(PurePosixPath(file).with_name(name)) for name in shard_names(PurePosixPath(file).name)]
        self.model = shards[0]
        self.fetch(shards)
        return self.snapshot / self.model

    def safetensors(self) -> Path:
        if "config.json" not in self.files or not {INDEX, "model.safetensors"} & set(self.files):
            raise ModelError(f"{self.name} holds neither a GGUF model nor safetensors with a config.json")
        self.fetch([name for name in ("config.json", INDEX) if name in self.files], quietly=True)
        with self._undone_if_refused():
            family_in(File(self.snapshot / "config.json").json(), self.name)
            weights = shards_in(self.snapshot / INDEX) if INDEX in self.files else ["model.safetensors"]
        # The weights come last, so that a folder that has them all is complete.
        self.fetch([name for name in _TOKENIZER_FILES if name in self.files] + weights)
        return self.snapshot

    @contextmanager
    def _undone_if_refused(self) -> Iterator[None]:
        try:
            yield
        except ModelError:
            self.cache.remove(self.model)
            raise

    def fetch(self, names: list[str], quietly: bool = False) -> None:
        remotes = [
            self._describe(name) for name in names if not (self.snapshot / self._checked(name)).exists()
        ]
        blobs = [self.cache.folder / "blobs" / remote.etag for remote in remotes]
        total, done = sum(remote.size for remote in remotes), 0
        self._require_space(total - sum(_size(blob) or _size(_partial(blob)) for blob in blobs))
        for remote, blob in zip(remotes, blobs, strict=True):

            def report(count: int, before: int = done) -> None:
                if not quietly:
                    self.progress(f"Downloading {self.name}", before + count, total)

            lock = self.cache.folder.parent / ".locks" / self.cache.folder.name / f"{remote.etag}.lock"
            lock.parent.mkdir(parents=True, exist_ok=True)
            with WeakFileLock(lock):  # the one that huggingface_hub takes
                if not blob.exists():
                    self._download(remote, blob, report)
                if not (self.snapshot / remote.name).exists():
                    self.cache.link(self.model, blob, self.snapshot / remote.name)
            report(remote.size)
            done += remote.size

    def _describe(self, name: str) -> _Remote:
        url = hf_hub_url(self.name, name, revision=self.snapshot.name, endpoint=self.api.endpoint)
        metadata = get_hf_file_metadata(url, endpoint=self.api.endpoint)
        if metadata.size is None:
            raise ModelError(f"the hub gave no size for {name} of {self.name}")
        return _Remote(name, url, self._checked(metadata.etag).replace("/", "-"), metadata.size)

    def _require_space(self, nbytes: int) -> None:
        root = self.cache.folder.parent
        root.mkdir(parents=True, exist_ok=True)
        if nbytes > 0 and (free := shutil.disk_usage(root).free) < nbytes + _SPARE_BYTES:
            raise ModelError(
                f"{self.name} needs {format_size(nbytes + _SPARE_BYTES)} of space, and {root} has "
                f"{format_size(free)} free; make room, or set HF_HOME to a folder on another disk"
            )

    def _download(self, remote: _Remote, blob: Path, report: Callable[[int], None]) -> None:
        partial, digest = _partial(blob), hashlib.sha256()
        self.cache.claim(self.model, partial)
        with partial.open("a+b") as file:
            file.seek(0)
            while piece := file.read(1 << 22):
                digest.update(piece)
                self.progress("Checking the part already downloaded", file.tell(), _size(partial))
            for piece in _pieces(remote, file.tell()):
                if not file.tell() and remote.name == self.model and (architecture := architecture_in(piece)):
                    with self._undone_if_refused():
                        family_of(architecture, self.name)
                file.write(piece)
                digest.update(piece)
                report(file.tell())
        if _size(partial) != remote.size or (len(remote.etag) == 64 and digest.hexdigest() != remote.etag):
            partial.unlink()
            raise ModelError(f"{remote.name} arrived damaged and was discarded; download it again")
        self.cache.claim(self.model, blob)
        partial.replace(blob)


def _pieces(remote: _Remote, at: int) -> Iterator[bytes]:
    """A file from a position on, over as many connections as it takes."""
    waits = iter(_RETRY_SECONDS)
    while at < remote.size:
        began, wanted = at, f"bytes={at}-{min(at + _RANGE_BYTES, remote.size) - 1}"
        headers = build_hf_headers() | {"Range": wanted, "Accept-Encoding": "identity"}
        try:
            with get_session().stream(
                "GET", remote.url, headers=headers, timeout=60, follow_redirects=True
            ) as reply:
                hf_raise_for_status(reply)
                skip = 0 if reply.status_code == 206 else at  # a mirror may ignore the range
                for piece in reply.iter_bytes():
                    piece, skip = piece[skip:][: remote.size - at], max(0, skip - len(piece))
                    at += len(piece)
                    yield piece
                    if at == remote.size:
                        return
            if at == began:
                raise ConnectionError("the server sent nothing")
        except Exception as error:
            status = getattr(getattr(error, "response", None), "status_code", 500)
            waits = iter(_RETRY_SECONDS) if at > began else waits
            if (status < 500 and status != 429) or (wait := next(waits, None)) is None:
                raise
            time.sleep(wait)


def _partial(blob: Path) -> Path:
    return blob.with_name(f"{blob.name}.halfbyte.incomplete")


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0
