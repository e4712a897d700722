"""The Python API."""

import dataclasses
import difflib
from collections.abc import Generator, Iterable, Mapping, Sequence
from contextlib import closing
from functools import cached_property
from operator import index
from os import PathLike
from typing import Any, Self, cast

import numpy as np

from halfbyte import runtime
from halfbyte.chat import Event, Message, Request, Tool
from halfbyte.chat.request import Schema, read_effort
from halfbyte.chat.tokenizer import Tokenizer
from halfbyte.chat.turn import Chat, Turn
from halfbyte.engine.engine import Engine
from halfbyte.engine.job import Job, Sampling, Update
from halfbyte.errors import InputError
from halfbyte.options import Options
from halfbyte.progress import Progress, silent


def load(name_or_path: str | PathLike[str], progress: Progress = silent, **flags: Any) -> "Model":
    """Load a file, a folder, a hub repository or a short name. `flags` are the command line's long flags."""
    return Model(runtime.start(name_or_path, Options(**_known(Options, flags)), progress))


class Model:
    """A loaded model. Streams that are interleaved, or used from several threads, run as one batch."""

    def __init__(self, running: runtime.Runtime) -> None:
        self.runtime = running
        self._closed = False

    @property
    def tokenizer(self) -> Tokenizer:
        return self.turns.tokenizer

    @cached_property
    def turns(self) -> Chat:
        config, vocabulary = self.runtime.weights.config, self.runtime.checkpoint.vocabulary()
        return Chat(vocabulary, config.family, config.vocab_size, self.runtime.plan.ctx_size)

    def logits(self, ids: Iterable[int]) -> np.ndarray:
        """The logits after each token, float32 [len(ids), vocabulary]."""
        return self._engine.logits(_token_ids(ids))

    def generate(
        self, ids: Iterable[int], max_tokens: int | None = None, *, ignore_eos: bool = False, **sampling: Any
    ) -> Generator[int, None, None]:
        """Yield the tokens that follow `ids`, up to and including a stop token."""
        request = Request(prompt=_token_ids(ids), sampling=_sampling(sampling), max_tokens=max_tokens)
        stop_tokens = frozenset[int]() if ignore_eos else self.tokenizer.stop_tokens
        prompt = cast(list[int], request.prompt)
        return self._tokens(Job(prompt, request.sampling, max_tokens, stop_tokens, boundaries=[len(prompt)]))

    def chat(
        self,
        messages: Sequence[Message | Mapping[str, Any]],
        *,
        tools: Sequence[Tool | Mapping[str, Any]] | None = None,
        tool_choice: str | dict[str, Any] = "auto",
        reasoning_effort: str | bool | None = None,
        reasoning_budget: int | None = None,
        schema: Schema | None = None,
        max_tokens: int | None = None,
        stop: str | Sequence[str] = (),
        ignore_eos: bool = False,
        **sampling: Any,
    ) -> Generator[Event, None, None]:
        """Yield the events of the next turn. Messages and tools may be dicts, as OpenAI's API takes them."""
        if isinstance(messages, str | Mapping):
            raise InputError('messages must be a list, such as [{"role": "user", "content": "Hello"}]')
        fields: dict[str, Any] = {"messages": messages}
        if tools or tool_choice != "auto" or not all(isinstance(each, Message) for each in messages):
            from halfbyte.chat import dicts  # pydantic is slow to import

            fields = dicts.read_tool_choice(tool_choice)
            fields |= {"messages": dicts.read_messages(messages), "tools": dicts.read_tools(tools or ())}
        request = Request(
            **fields,
            effort=read_effort(reasoning_effort),
            reasoning_budget=reasoning_budget,
            schema=schema,
            sampling=_sampling(sampling),
            max_tokens=max_tokens,
            stop=[stop] if isinstance(stop, str) else stop,
            ignore_eos=ignore_eos,
        )
        return self.respond(request)

    def respond(self, request: Request) -> Generator[Event, None, None]:
        """Yield a request's events. Closing the generator cancels it."""
        return self._events(self.turns.start(request))

    def close(self) -> None:
        if not self._closed:
            self._closed = True
            self.runtime.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    @property
    def _engine(self) -> Engine:
        if self._closed:
            raise InputError("the model has been closed")
        return self.runtime.engine

    def _updates(self, job: Job) -> closing[Generator[Update, None, None]]:
        return closing(cast(Generator[Update, None, None], self._engine.stream(job)))

    def _tokens(self, job: Job) -> Generator[int, None, None]:
        with self._updates(job) as updates:
            for update in updates:
                if update.sampled:
                    yield update.sampled.token

    def _events(self, turn: Turn) -> Generator[Event, None, None]:
        with self._updates(turn.job) as updates:
            for update in updates:
                events = turn.read(update)
                if turn.done:
                    break
                yield from events
        yield from events


def _token_ids(ids: Iterable[int]) -> list[int]:
    try:
        return [index(token) for token in ids]
    except TypeError:
        raise InputError(
            "ids must be a list of whole numbers; `tokenizer.encode` makes one from text"
        ) from None


def _sampling(settings: dict[str, Any]) -> Sampling:
    return Sampling(
        **{name: value for name, value in _known(Sampling, settings).items() if value is not None}
    )


def _known(kind: type, settings: dict[str, Any]) -> dict[str, Any]:
    names = [field.name for field in dataclasses.fields(kind)]
    for name in settings.keys() - names:
        hints = difflib.get_close_matches(name, names, n=1)
        raise InputError(f"there is no setting {name!r}" + (f"; did you mean {hints[0]!r}?" if hints else ""))
    return settings
