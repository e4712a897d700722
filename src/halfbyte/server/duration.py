"""Lengths of time as Ollama takes them."""

import re

from halfbyte.errors import InputError

_UNITS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_NUMBER = r"(?:\d{1,20}(?:\.\d{0,20})?|\.\d{1,20})"
_PART = rf"({_NUMBER})({'|'.join(_UNITS)})"
_FOR_EVER = 1e9  # seconds


def read_duration(given: float | str) -> float:
    """Seconds, from a number or text such as 1h30m. A negative result means for ever."""
    if not isinstance(given, str) or re.fullmatch(f"[-+]?{_NUMBER}", given):
        seconds = float(given)
    elif re.fullmatch(f"[-+]?({_PART})+", given):
        seconds = sum(float(count) * _UNITS[unit] for count, unit in re.findall(_PART, given))
        seconds = -seconds if given.startswith("-") else seconds
    else:
        raise InputError(
            f"keep_alive must be seconds, or a duration such as 5m or 1h30m, not {given[:100]!r}"
        )
    return seconds if 0 <= seconds < _FOR_EVER else -1
