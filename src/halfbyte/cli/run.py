"""`halfbyte run`: one answer, or a chat in the terminal."""

import json
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, BinaryIO

import click

from halfbyte.cli import flags, servers
from halfbyte.cli.terminal import is_terminal, note, progress
from halfbyte.errors import HalfbyteError, InputError
from halfbyte.options import Options

if TYPE_CHECKING:
    from halfbyte.cli.answer import Respond

MAX_PROMPT_BYTES = 32 << 20


@flags.command
@click.argument("words", nargs=-1, metavar="MODEL [PROMPT]")
@flags.model(required=False, argument=False)
@click.option("-p", "--prompt", metavar="TEXT", help="The prompt, in place of PROMPT.")
@click.option("-f", "--file", type=click.File("rb"), help="Text to put before the prompt, in place of stdin.")
@click.option("-sys", "--system", "--system-prompt", metavar="TEXT", help="The system prompt.")
@click.option(
    "--format", "shape", metavar="json|SCHEMA", help="Answer in JSON, or in JSON that fits a schema."
)
@click.option("--hidethinking", is_flag=True, help="Do not show the reasoning.")
@click.option("--verbose", is_flag=True, help="Show where the model runs, and its speed.")
@click.option("--keepalive", metavar="DURATION", help="How long a server keeps the model loaded, such as 5m.")
@flags.reasoning
@flags.sampling
@flags.loading
@flags.ranked
def command(
    words: tuple[str, ...],
    model: str | None,
    prompt: str | None,
    file: BinaryIO | None,
    system: str | None,
    shape: str | None,
    hidethinking: bool,
    verbose: bool,
    keepalive: str | None,
    options: Options,
    **settings: Any,
) -> None:
    """Answer PROMPT, or with no prompt start a chat.

    Text on stdin goes before the prompt. The answer goes to stdout and all else to stderr. If a
    halfbyte server already has the model, it answers, unless a flag here says how to load it.
    """
    from halfbyte.chat import Message, Request
    from halfbyte.cli.answer import Answer

    if model is None and not words:
        raise click.UsageError("name a model, such as gpt-oss:20b or a GGUF file.")
    model, *typed = words if model is None else (model, *words)
    text = _prompt(file, " ".join(typed if prompt is None else [*typed, prompt]))
    opening = [Message("system", system)] if system else []
    request = Request([*opening, Message("user", text or "")], schema=_schema(shape), **settings)

    with _responder(model, options, keepalive, verbose or text is None) as respond:
        if text is None:
            from halfbyte.cli.conversation import Conversation

            Conversation(respond, request, not hidethinking).run()
            return
        with Answer(not hidethinking, markdown=shape is None) as answer:
            for event in respond(request):
                answer.show(event)
        answer.report(request, speed=verbose or is_terminal(sys.stdout))


def _prompt(file: BinaryIO | None, typed: str) -> str | None:
    """None means a chat."""
    if file is None and sys.stdin is not None and not sys.stdin.isatty():
        file = sys.stdin.buffer
    elif file is None and sys.stdin is not None and not typed:
        return None
    if not (text := "\n\n".join(filter(None, [_read(file) if file else "", typed]))).strip():
        raise InputError("the prompt is empty: give one after the model or on stdin")
    return text


def _read(file: BinaryIO) -> str:
    reminder = threading.Timer(
        3, note, ["Waiting for stdin to end. If it has nothing to add, use < /dev/null."]
    )
    reminder.start()
    try:
        data = file.read(MAX_PROMPT_BYTES + 1)
    finally:
        reminder.cancel()
    if len(data) > MAX_PROMPT_BYTES:
        raise InputError(f"the prompt is over {MAX_PROMPT_BYTES >> 20} MB, far more than any context holds")
    try:
        text = data.decode("utf-8-sig")
    except UnicodeDecodeError as error:
        raise InputError(f"the prompt is not UTF-8 text, at byte {error.start}; save it as UTF-8") from None
    return text.replace("\r\n", "\n").rstrip("\n")


def _schema(shape: str | None) -> dict[str, Any] | None:
    if shape is None:
        return None
    if shape == "json":
        return {"type": "object"}
    try:
        return json.loads(shape)
    except (ValueError, RecursionError):
        raise click.UsageError("--format takes the word json, or a JSON schema.") from None


@contextmanager
def _responder(model: str, options: Options, keepalive: str | None, verbose: bool) -> Iterator["Respond"]:
    if options == Options(hf_file=options.hf_file, offline=options.offline):
        for url in servers.running():
            from halfbyte.cli.client import Server

            server = Server(url)
            try:
                name = server.name_for(model, options.hf_file)
            except HalfbyteError as error:
                if servers.chosen():
                    raise
                note(f"Not using a server: {error}.")
                continue
            if name:
                note(f"Using the server at {url}.")
                yield partial(server.respond, name=name, keep_alive=keepalive)
                return
            if servers.chosen():
                raise InputError(f"the server at {url}, which HALFBYTE_HOST names, has no model {model}")

    progress("Starting", 0, 1)
    from halfbyte import runtime
    from halfbyte.api import Model

    with Model(runtime.start(model, options, progress)) as loaded:
        plan = loaded.runtime.plan
        for line in plan.summary() if verbose else plan.notes:
            note(line)
        yield loaded.respond
