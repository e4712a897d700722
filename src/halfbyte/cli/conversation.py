"""The terminal chat."""

import contextlib
import os
import queue
import re
import signal
import sys
import threading
from dataclasses import replace

import platformdirs
from prompt_toolkit import PromptSession
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, History, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from halfbyte.chat import Event, Message, Request
from halfbyte.chat.request import read_effort
from halfbyte.cli.answer import Answer, Respond
from halfbyte.cli.terminal import note
from halfbyte.errors import ContextError, HalfbyteError, InputError

_QUOTES = '"""'
_HELP = f"""\
/effort LEVEL     reason this much: off, low, medium or high
/system TEXT      set the system prompt; with no text, remove it
/clear            forget the conversation
/bye              leave, as Ctrl-D does
Alt-Enter starts a new line, and so does Enter between {_QUOTES} and {_QUOTES}.
Ctrl-C stops an answer. Up and Ctrl-R find earlier messages."""

_OLLAMA_SPELLINGS = {
    r"/set\s+system\b": "/system",
    r"/set\s+think\s*$": "/effort medium",
    r"/set\s+think\b": "/effort",
    r"/set\s+nothink\b": "/effort off",
}


class Conversation:
    def __init__(self, respond: Respond, template: Request, show_reasoning: bool) -> None:
        """`template` holds the settings, and the system message if there is one."""
        self._respond, self._template, self._show_reasoning = respond, template, show_reasoning
        self._system = [message for message in template.messages if message.role == "system"]
        self._messages: list[Message] = []
        self._worker: threading.Thread | None = None

    def run(self) -> None:
        session: PromptSession[str] = PromptSession(
            ">>> ",
            multiline=True,
            prompt_continuation="... ",
            placeholder=[("ansibrightblack", "Send a message (/? for help)")],
            history=_history(),
            key_bindings=_keys(),
            output=create_output(sys.stderr),
        )
        before = signal.signal(signal.SIGINT, signal.default_int_handler)
        while True:
            try:
                self._take(session.prompt().strip())
            except KeyboardInterrupt:
                note("Use Ctrl-D or /bye to leave.")
            except EOFError:
                break
            except HalfbyteError as error:
                note(f"Error: {error}" + "; /clear starts afresh" * isinstance(error, ContextError))
        signal.signal(signal.SIGINT, before)
        if self._worker:
            self._worker.join()

    def _take(self, line: str) -> None:
        for theirs, ours in _OLLAMA_SPELLINGS.items():
            line = re.sub(f"^{theirs}", ours, line)
        if command := re.fullmatch(r"/([a-z]+|\?)(?:\s+(.*))?", line, re.DOTALL):
            self._obey(command[1], _unquoted(command[2] or ""))
        elif text := _unquoted(line):
            self._ask(Message("user", text))

    def _obey(self, command: str, argument: str) -> None:
        match command:
            case "bye" | "exit" | "quit":
                raise EOFError
            case "help" | "?":
                note(_HELP)
            case "clear":
                self._messages.clear()
                note("Cleared the conversation.")
            case "system":
                self._system = [Message("system", argument)] if argument else []
                note("Set the system prompt." if argument else "Removed the system prompt.")
            case "effort":
                if argument:
                    self._template = replace(self._template, effort=read_effort(argument))
                note(f"The reasoning effort is {self._template.effort or 'medium'}.")
            case _:
                raise InputError(f"there is no command /{command}; /? lists them")

    def _ask(self, message: Message) -> None:
        request = replace(self._template, messages=[*self._system, *self._messages, message])
        news: queue.SimpleQueue[Event | Exception] = queue.SimpleQueue()
        stopped = threading.Event()
        # The model runs in a thread of its own, so that Ctrl-C never lands in the middle of its step.
        self._worker = threading.Thread(target=self._generate, args=(request, news, stopped), daemon=True)
        self._worker.start()
        before = signal.signal(signal.SIGINT, lambda *_: stopped.set())
        try:
            with Answer(self._show_reasoning, markdown=not request.structured) as answer:
                while not answer.done and not stopped.is_set():
                    item = None
                    with contextlib.suppress(queue.Empty):
                        item = news.get(timeout=0.1)
                    if isinstance(item, Exception):
                        raise item
                    answer.show(item)
        finally:
            signal.signal(signal.SIGINT, before)
            stopped.set()
        if answer.text:
            self._messages += [message, Message("assistant", answer.text)]
        answer.report(request, speed=True)
        note("" if answer.done else "Stopped.\n")

    def _generate(self, request: Request, news: queue.SimpleQueue, stopped: threading.Event) -> None:
        try:
            with contextlib.closing(self._respond(request)) as events:
                for event in events:
                    if stopped.is_set():
                        return
                    news.put(event)
        except Exception as error:
            news.put(error)


def _unquoted(text: str) -> str:
    quoted = len(text) >= 2 * len(_QUOTES) and text.startswith(_QUOTES) and text.endswith(_QUOTES)
    return text[len(_QUOTES) : -len(_QUOTES)].strip("\n") if quoted else text


def _keys() -> KeyBindings:
    keys = KeyBindings()

    @keys.add("enter", filter=~is_searching)
    def send(event: KeyPressEvent) -> None:
        buffer = event.current_buffer
        if re.match(rf"\s*(/[a-z ]+)?{_QUOTES}", buffer.text) and buffer.text.count(_QUOTES) % 2:
            buffer.newline(copy_margin=False)
        else:
            buffer.validate_and_handle()

    @keys.add("escape", "enter")
    def new_line(event: KeyPressEvent) -> None:
        event.current_buffer.newline(copy_margin=False)

    return keys


def _history() -> History:
    if os.environ.get("HALFBYTE_NO_HISTORY"):
        return InMemoryHistory()
    path = platformdirs.user_state_path("halfbyte") / "history-v1"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch(mode=0o600)
    except OSError as error:
        note(f"Messages will not be remembered between chats: {error}")
        return InMemoryHistory()
    return FileHistory(path)
