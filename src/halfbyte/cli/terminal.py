"""Writing to a terminal: text that cannot command it, tables, and one line of progress."""

import os
import re
import shutil
import sys
import time
from collections.abc import Sequence

from halfbyte.sizes import format_size

# Control characters but for tab and newline, and the halves of surrogate pairs that file names can hold.
_UNSAFE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_UNITS = (
    ("year", 31536000),
    ("month", 2592000),
    ("day", 86400),
    ("hour", 3600),
    ("minute", 60),
    ("second", 1),
)
_CLEAR_LINE = "\r\x1b[K"


def printable(text: str) -> str:
    """Text from a model or a file, with whatever could start an escape sequence spelled out instead."""
    return _UNSAFE.sub(lambda match: ascii(match[0])[1:-1], text.replace("\r", ""))


def is_terminal(stream: object) -> bool:
    return bool(getattr(stream, "isatty", bool)()) and os.environ.get("TERM") != "dumb"


def dim(text: str) -> str:
    """For stderr."""
    return f"\x1b[2m{text}\x1b[0m" if is_terminal(sys.stderr) and not os.environ.get("NO_COLOR") else text


def note(text: str) -> None:
    """A line for the user that is no part of the command's output."""
    progress.clear()
    print(printable(text), file=sys.stderr, flush=True)


def format_duration(seconds: float) -> str:
    unit, length = next((pair for pair in _UNITS if seconds >= pair[1]), _UNITS[-1])
    count = max(0, int(seconds // length))
    return f"{count} {unit}{'s' * (count != 1)}"


def print_table(rows: Sequence[Sequence[str]], indent: str = "") -> None:
    cells = [[" ".join(printable(cell).split()) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        print(indent + "    ".join(map(str.ljust, row, widths)).rstrip())


class _ProgressLine:
    """A `Progress` on stderr. A terminal has one line redrawn in place; a log gets a line now and then."""

    def __init__(self) -> None:
        self._task, self._drawn = "", False
        self._began = self._due = self._first = 0.0

    def __call__(self, task: str, done: int, total: int) -> None:
        now, live = time.monotonic(), is_terminal(sys.stderr)
        if done >= total:
            self._task = ""
            self.clear()
            return
        if task != self._task:
            self._task, self._began, self._first = task, now, done
            self._due = now if live else now + 1  # a log is spared work that is over at once
        if now < self._due:
            return
        self._due = now + (0.1 if live else 10)
        line = printable(self._describe(done, total, now - self._began, live))
        if live:
            sys.stderr.write(_CLEAR_LINE + line[: shutil.get_terminal_size().columns - 1])
        else:
            sys.stderr.write(line + "\n")
        sys.stderr.flush()
        self._drawn = live

    def _describe(self, done: int, total: int, seconds: float, live: bool) -> str:
        filled = 20 * done // total
        bar = f" {'█' * filled}{'░' * (20 - filled)}" if live else ""
        parts = [f"{self._task}{bar} {100 * done // total}%"]
        if self._task.startswith("Downloading"):
            parts.append(f"{format_size(done)} of {format_size(total)}")
        if seconds > 2 and done > self._first:
            left = round((total - done) * seconds / (done - self._first))
            parts.append(f"{left // 60}:{left % 60:02} left")
        return ", ".join(parts)

    def clear(self) -> None:
        if self._drawn:
            self._drawn = False
            print(_CLEAR_LINE, end="", file=sys.stderr, flush=True)


progress = _ProgressLine()
