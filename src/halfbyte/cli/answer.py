"""Showing a model's events: the answer on stdout, and reasoning, progress and speed on stderr."""

import sys
from collections.abc import Callable, Generator
from typing import Protocol, Self, TextIO

import click

from halfbyte.chat import Done, Event, Reading, Reasoning, Request, Text
from halfbyte.cli.terminal import dim, is_terminal, note, printable, progress

Respond = Callable[[Request], Generator[Event, None, None]]


class Writer(Protocol):
    def write(self, text: str) -> None: ...

    def close(self) -> None: ...


class _Plain:
    def __init__(self, stream: TextIO, style: Callable[[str], str] = str) -> None:
        self._stream, self._style, self._open_line = stream, style, False

    def write(self, text: str) -> None:
        if text:
            self._open_line = not text.endswith("\n")
            self._stream.write(self._style(printable(text)))
            self._stream.flush()

    def close(self) -> None:
        if self._open_line:
            self.write("\n")


class Answer:
    def __init__(self, show_reasoning: bool, markdown: bool) -> None:
        self.text = ""
        self.done: Done | None = None
        self._reasoning: Writer | None = None
        self._show_reasoning = show_reasoning
        self._writer: Writer = _Plain(sys.stdout)
        if markdown and is_terminal(sys.stdout):
            from halfbyte.cli.markdown import MarkdownWriter

            self._writer = MarkdownWriter()

    def show(self, event: Event | None) -> None:
        """None only gives a writer that has held text back the chance to draw it."""
        match event:
            case Reading(cached, read, total):
                progress("Reading the prompt", read - cached, total - cached)
            case Reasoning(text) if self._show_reasoning and not self.text:
                progress.clear()
                self._reasoning = self._reasoning or _Plain(sys.stderr, dim)
                self._reasoning.write(text)
            case Text(text):
                progress.clear()
                self._end_reasoning()
                self.text += text
                self._writer.write(text)
            case Done():
                self.done = event
            case None:
                self._writer.write("")

    def _end_reasoning(self) -> None:
        if self._reasoning:
            self._reasoning.close()
            self._reasoning = None
            click.echo(err=True)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        progress.clear()
        self._end_reasoning()
        self._writer.close()

    def report(self, request: Request, speed: bool) -> None:
        if not (done := self.done):
            return
        if done.finish == "length":
            limited = done.output_tokens == request.max_tokens
            note("The answer was cut short: " + ("it reached -n." if limited else "the context is full."))
        if speed:
            cached = f" ({done.cached_tokens:,} cached)" if done.cached_tokens else ""
            line = (
                f"{done.output_tokens:,} tokens at {done.output_speed:,.1f}/s; "
                f"prompt of {done.prompt_tokens:,}{cached} at {done.prompt_speed:,.0f}/s"
            )
            click.echo(dim(line), err=True)
