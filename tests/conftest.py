"""The models that tests run on. Each is written once and kept on disk between runs."""

import hashlib
import os
import tempfile
from pathlib import Path

import pytest

ROOT = Path(__file__).parent.parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"


def kept(name, write):
    """The file or folder that `write(path)` makes, reused until one of the writers changes."""
    sources = [ROOT / "tools" / file for file in ("toy.py", "standin.py", "vocabulary.py", "data/toy.npz")]
    version = hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()[:12]
    path = ROOT / ".models_cache" / version / name
    if not path.exists():
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            write(Path(scratch, name))
            if not path.exists():  # another run may have finished first
                os.replace(Path(scratch, name), path)
    return path


@pytest.fixture(scope="session")
def toy_gguf():
    """The trained toy, laid out as ggml-org's GGUF."""
    from tools import toy

    return kept("toy.gguf", toy.write_gguf)


@pytest.fixture(scope="session")
def toy_folder():
    """The trained toy, laid out as OpenAI's MXFP4 safetensors."""
    from tools import toy

    return kept("toy", toy.write_checkpoint)


@pytest.fixture(scope="session")
def tiny_gguf():
    """Every feature of gpt-oss at a small width, with random weights."""
    from tools import standin

    return kept("tiny.gguf", lambda path: standin.write(path, standin.SHAPES["tiny"]))


@pytest.fixture(scope="session")
def granite_folder():
    """Real weights: a 2.7 GB download, so tests that use them are marked slow."""
    from halfbyte.formats.find import find_model

    return find_model(GRANITE)
