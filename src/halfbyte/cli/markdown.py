"""Markdown drawn as it arrives. Only the block still being written is ever drawn again."""

import sys
import time
from itertools import pairwise

from markdown_it import MarkdownIt
from rich.console import Console
from rich.markdown import Markdown
from rich.segment import Segment, Segments

from halfbyte.cli.terminal import printable

# As HTML or as a link's definition, vector<int> and [1]: notes would vanish.
_parser = MarkdownIt("commonmark", {"html": False}).enable(["strikethrough", "table"]).disable("reference")
_DRAWING_SHARE = 0.02  # of the time, at most: the model needs the processor


class MarkdownWriter:
    def __init__(self) -> None:
        self._console = Console(file=sys.stdout)
        self._block = ""  # the source of what may still change
        self._scrolled = 0  # its lines that are too far up the screen to redraw
        self._redrawable = 0  # the lines below those
        self._stale, self._next_draw = False, 0.0

    def write(self, text: str) -> None:
        self._block += printable(text)
        self._stale |= bool(text)
        if self._stale and (began := time.monotonic()) >= self._next_draw:
            self._settle()
            self._draw(self._lines(self._block), final=False)
            self._stale = False
            self._next_draw = began + min(max((time.monotonic() - began) / _DRAWING_SHARE, 0.04), 0.5)

    def close(self) -> None:
        self._block += "\n"
        self._settle()
        self._draw(self._lines(self._block), final=True)
        self._block = ""

    def _settle(self) -> None:
        """Draw for good the blocks that a later one has ended. Half a line may yet turn into anything."""
        *whole, partial = self._block.split("\n")
        starts = [token.map[0] for token in _parser.parse("\n".join(whole)) if token.map and not token.level]
        for start, end in pairwise(starts):
            self._draw([*self._lines("\n".join(whole[start:end])), []], final=True)
            self._block = "\n".join([*whole[end:], partial])

    def _lines(self, source: str) -> list[list[Segment]]:
        markdown = Markdown("", code_theme="ansi_dark", hyperlinks=False)
        markdown.parsed = _parser.parse(source)
        for token in (child for block in markdown.parsed for child in block.children or ()):
            if token.type == "softbreak":  # a model that ends a line means it
                token.type = "hardbreak"
        lines = [_tidy(line) for line in self._console.render_lines(markdown, pad=False)]
        used = [index for index, line in enumerate(lines) if line]
        return lines[used[0] : used[-1] + 1] if used else []

    def _draw(self, lines: list[list[Segment]], final: bool) -> None:
        shown = lines[self._scrolled :]
        with self._console.capture() as capture:
            self._console.print(Segments(part for line in shown for part in (*line, Segment.line())), end="")
        erase = f"\x1b[{self._redrawable}F\x1b[J" if self._redrawable else ""
        sys.stdout.write(erase + capture.get())
        sys.stdout.flush()
        self._redrawable = 0 if final else min(len(shown), self._console.height - 1)
        self._scrolled = 0 if final else self._scrolled + len(shown) - self._redrawable


def _tidy(line: list[Segment]) -> list[Segment]:
    """Without its padding. Links decode %1B and the like, so the text is made safe again."""
    segments = [Segment(printable(segment.text), segment.style) for segment in line]
    while segments and not segments[-1].text.strip():
        segments.pop()
    return [*segments[:-1], Segment(segments[-1].text.rstrip(), segments[-1].style)] if segments else []
