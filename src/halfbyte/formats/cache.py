"""One repository in the Hugging Face cache, which llama.cpp and transformers share with us.

blobs/<hash>                  a file's content
snapshots/<commit>/<name>     a link to its blob
refs/main                     the latest commit
halfbyte.json                 what halfbyte put here, and so may delete
"""

import contextlib
import json
import os
import shutil
from pathlib import Path

from halfbyte.errors import ModelError
from halfbyte.formats.file import File
from halfbyte.formats.stores import hub_cache

_VERSION = 1


class Repository:
    def __init__(self, name: str) -> None:
        wanted = "models--" + name.replace("/", "--")
        same = (path for path in hub_cache().glob("models--*") if path.name.lower() == wanted.lower())
        self.folder = next(same, hub_cache() / wanted)  # the hub ignores case
        self._record = self.folder / "halfbyte.json"

    def pulled(self) -> dict[str, list[str]]:
        """The paths that we made for each model: a GGUF by its name, or "" for the safetensors."""
        if not self._record.exists():
            return {}
        record = File(self._record).json()
        if record.get("version") != _VERSION or not isinstance(record.get("models"), dict):
            raise ModelError(f"{self._record} is from another version of halfbyte")
        return record["models"]

    def claim(self, model: str, path: Path) -> None:
        """Note a path as ours, before making it."""
        models = self.pulled()
        models[model] = sorted({*models.get(model, ()), path.relative_to(self.folder).as_posix()})
        path.parent.mkdir(parents=True, exist_ok=True)
        self._save(models)

    def _save(self, models: dict[str, list[str]]) -> None:
        draft = self._record.with_suffix(f".{os.getpid()}.tmp")
        draft.write_text(json.dumps({"version": _VERSION, "models": models}, indent=1))
        draft.replace(self._record)

    def link(self, model: str, blob: Path, target: Path) -> None:
        self.claim(model, target)
        target.unlink(missing_ok=True)  # a link whose blob is gone
        try:
            target.symlink_to(os.path.relpath(blob, target.parent))
        except OSError:  # Windows allows symbolic links only to some users
            target.hardlink_to(blob)

    def set_main(self, commit: str) -> None:
        (self.folder / "refs").mkdir(exist_ok=True)
        (self.folder / "refs" / "main").write_text(commit)

    def remove(self, model: str) -> int:
        """Delete what we made for a model, but for blobs that another program has since linked to."""
        models = self.pulled()
        names = [name for name in models.pop(model, ()) if ".." not in name.split("/")]
        for name in names:
            if name.startswith("snapshots/"):
                (self.folder / name).unlink(missing_ok=True)
        linked = {path.resolve() for path in self.folder.glob("snapshots/**/*") if path.is_file()}
        freed = 0
        for blob in [self.folder / name for name in names if name.startswith("blobs/")]:
            if blob.is_file() and blob.resolve() not in linked:
                freed += blob.stat().st_size
                blob.unlink()
        if linked or any(self.folder.glob("blobs/*")):
            self._save(models)
        else:
            with contextlib.suppress(FileNotFoundError):
                shutil.rmtree(self.folder)
        return freed
