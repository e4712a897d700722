"""What people call models, and which of a repository's files such a name means."""

import re
from collections.abc import Iterable
from pathlib import Path, PurePosixPath

from halfbyte.errors import ModelError

SHORT_NAMES = {
    "gpt-oss:20b": "ggml-org/gpt-oss-20b-GGUF",
    "gpt-oss:120b": "ggml-org/gpt-oss-120b-GGUF",
    "granite-moe:1b": "ibm-granite/granite-3.1-1b-a400m-instruct",
}

# Draft heads, vision projectors and importance matrices are published beside the models themselves.
_SIDECAR = re.compile(r"mmproj|imatrix|(^|[-_.])(eagle3|mtp|dflash|dspark)[-_.]", re.IGNORECASE)
_LATER_SHARD = re.compile(r"-(?!00001)\d{5}-of-\d{5}\.gguf$", re.IGNORECASE)


def model_ggufs(files: Iterable[str]) -> list[str]:
    """The GGUF files that are a model, or the first shard of one."""
    return sorted(
        file
        for file in files
        if file.lower().endswith(".gguf")
        and not _SIDECAR.search(PurePosixPath(file).name)
        and not _LATER_SHARD.search(file)
    )


def only_gguf(files: Iterable[str], folder: Path) -> str | None:
    models = model_ggufs(files)
    if len(models) > 1:
        raise ModelError(f"{folder} holds several models; name one of {', '.join(models)}")
    return models[0] if models else None
