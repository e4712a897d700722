"""Reading a Vocabulary from a GGUF header or from tokenizer.json."""

import json
import re
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from halfbyte.errors import ModelError
from halfbyte.formats.families import Family
from halfbyte.formats.file import File
from halfbyte.formats.gguf import Strings
from halfbyte.formats.vocabulary import Vocabulary

# Files name only one of these as the end of text, and publishers disagree on which.
_HARMONY_STOPS = ("<|return|>", "<|call|>", "<|endoftext|>")
_NORMAL, _CONTROL, _USER_DEFINED = 1, 3, 4  # GGUF's token types
_PADDING = re.compile(rb"\[PAD\d+\]")
_MAX_TOKENS = 1 << 20


def _byte_table() -> np.ndarray:
    """GPT-2 spells a printable byte as itself, and the others as the characters from 256 on."""
    printable = [*range(33, 127), *range(161, 173), *range(174, 256)]
    others = sorted(set(range(256)) - set(printable))
    table = np.full(1 << 16, -1, np.int16)
    table[printable] = printable
    table[256 : 256 + len(others)] = others
    return table


def _unspell(lines: str, count: int, source: Path) -> list[bytes]:
    """The bytes behind `count` spellings, one a line. Done in bulk, as there are hundreds of thousands."""
    characters = np.frombuffer((lines + "\n").encode("utf-16-le", "replace"), np.uint16)
    codes = _byte_table().take(characters)
    ends = np.flatnonzero(codes < 0).tolist()
    if len(ends) != count:
        raise ModelError(f"{source} does not hold a byte-level BPE vocabulary")
    data = codes.astype(np.uint8).tobytes()
    return [data[start + 1 : end] for start, end in zip([-1, *ends], ends, strict=False)]


def _vocabulary(
    source: Path,
    family: Family,
    spellings: str,
    count: int,
    special: dict[str, int],
    ends: Iterable[Any],
    template: Any,
) -> Vocabulary:
    tokens = _unspell(spellings, count, source)
    for text, token in special.items():
        tokens[token] = text.encode(errors="replace")
    if family == "gpt-oss":
        ends = [special.get(text) for text in _HARMONY_STOPS]
    stops = frozenset(end for end in ends if type(end) is int and 0 <= end < count)
    if not stops:
        raise ModelError(f"{source} names no token that ends an answer")
    return Vocabulary(tokens, special, stops, template if isinstance(template, str) else None)


def from_gguf(path: Path, family: Family, values: dict[str, Any]) -> Vocabulary:
    strings, kinds = values.get("tokenizer.ggml.tokens"), values.get("tokenizer.ggml.token_type")
    if not isinstance(strings, Strings) or not isinstance(kinds, np.ndarray) or len(kinds) != strings.count:
        raise ModelError(f"{path} has no tokenizer, or a damaged one")
    spelled = strings.read()
    while spelled and kinds[len(spelled) - 1] != _NORMAL and _PADDING.fullmatch(spelled[-1]):
        spelled.pop()
    special = {}
    for token in np.flatnonzero(np.isin(kinds[: len(spelled)], (_CONTROL, _USER_DEFINED))).tolist():
        special[spelled[token].decode(errors="replace")] = token
        spelled[token] = b""  # written as plain text, not in GPT-2's spelling

    ends = [values.get(f"tokenizer.ggml.{key}_token_id") for key in ("eos", "eot")]
    lines = b"\n".join(spelled).decode(errors="replace")
    template = values.get("tokenizer.chat_template")
    return _vocabulary(path, family, lines, len(spelled), special, ends, template)


def _member(file: File, text: str, key: str, opening: str) -> Any:
    """One member of tokenizer.json, parsed alone: most of the file is merges, which nothing here needs."""
    found = re.search(rf'"{key}"\s*:\s*(?={re.escape(opening)})', text)
    if not found:
        raise file.corrupt(f"it has no {key!r} of a BPE tokenizer")
    try:
        return json.JSONDecoder().raw_decode(text, found.end())[0]
    except (ValueError, RecursionError) as error:
        raise file.corrupt(f"its JSON is not valid ({error})") from None


def _chat_template(folder: Path) -> Any:
    if (path := folder / "chat_template.jinja").exists():
        return File(path).text()
    path = folder / "tokenizer_config.json"
    return File(path).json().get("chat_template") if path.exists() else None


def from_folder(folder: Path, family: Family, config: dict[str, Any]) -> Vocabulary:
    if not (folder / "tokenizer.json").exists() and (folder.absolute().parent / "tokenizer.json").exists():
        folder = folder.absolute().parent  # OpenAI's original/ has no tokenizer of its own
    if not (folder / "tokenizer.json").exists():
        raise ModelError(f"{folder} has no tokenizer.json: copy it there from the model's repository")
    file = File(folder / "tokenizer.json")
    text = file.text()
    ordinary = _member(file, text, "vocab", "{")
    try:
        special = {str(added["content"]): added["id"] for added in _member(file, text, "added_tokens", "[")}
        ids = np.array([*ordinary.values(), *special.values()])
        if ids.dtype.kind != "i" or ids.ndim != 1 or not 0 <= ids.min() <= ids.max() < _MAX_TOKENS:
            raise ValueError
    except (TypeError, KeyError, ValueError):
        raise file.corrupt("its token ids are not valid") from None
    spelled = np.full(ids.max() + 1, "", object)
    spelled[ids] = [*ordinary, *[""] * len(special)]

    generation = folder / "generation_config.json"
    named = [
        settings.get("eos_token_id")
        for settings in (config, File(generation).json() if generation.exists() else {})
    ]
    ends = [end for value in named for end in (value if isinstance(value, list) else [value])]
    lines = "\n".join(spelled.tolist())
    return _vocabulary(file.path, family, lines, len(spelled), special, ends, _chat_template(folder))
