"""The families of models that halfbyte runs, by the names that files give them."""

from pathlib import Path
from typing import Literal

from halfbyte.errors import ModelError

Family = Literal["gpt-oss", "granite-moe"]

_ARCHITECTURES: dict[str, Family] = {
    "gpt-oss": "gpt-oss",  # llama.cpp
    "gptoss": "gpt-oss",  # Ollama
    "gpt_oss": "gpt-oss",  # transformers
    "granitemoe": "granite-moe",
}


def capabilities(family: str) -> list[str]:
    """In Ollama's words."""
    return ["completion", "tools", *(["thinking"] if family == "gpt-oss" else [])]


def family_of(architecture: object, source: Path | str) -> Family:
    if isinstance(architecture, str) and architecture in _ARCHITECTURES:
        return _ARCHITECTURES[architecture]
    kind = f"has the architecture {architecture!r:.60}" if architecture else "names no architecture"
    raise ModelError(f"{source} {kind}; halfbyte runs gpt-oss (20b, 120b and fine-tunes) and Granite MoE")
