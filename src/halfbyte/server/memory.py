"""What the server remembers between requests. It is held in RAM only, and bounded."""

import json
from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, TypeVar

from halfbyte.chat import Message, ToolCall
from halfbyte.server.settings import REMEMBERED_CALLS, STORE_BYTES

T = TypeVar("T")


class Store(Generic[T]):
    """Forgets the least recently used past a count or a total size."""

    def __init__(self, count: int, nbytes: int = STORE_BYTES) -> None:
        self._items: OrderedDict[str, tuple[T, int]] = OrderedDict()
        self._count, self._room = count, nbytes

    def put(self, key: str, value: T, nbytes: int) -> None:
        self.pop(key)
        self._items[key] = value, nbytes
        self._room -= nbytes
        while len(self._items) > self._count or self._room < 0:
            self.pop(next(iter(self._items)))

    def get(self, key: str) -> T | None:
        if key not in self._items:
            return None
        self._items.move_to_end(key)
        return self._items[key][0]

    def pop(self, key: str) -> None:
        self._room += self._items.pop(key, (None, 0))[1]


class Calls:
    """The reasoning behind each recent call, and its arguments as the model spelled them.

    Many clients drop the first and reformat the second. The model then forgets why it made the call,
    and the prompt no longer matches the cache.
    """

    def __init__(self) -> None:
        self._store: Store[tuple[str, str]] = Store(REMEMBERED_CALLS)

    def remember(self, call: ToolCall, reasoning: str) -> None:
        self._store.put(call.id, (reasoning, call.arguments), len(reasoning) + len(call.arguments))

    def restore(self, messages: Sequence[Message]) -> list[Message]:
        return [self._restore(message) if message.tool_calls else message for message in messages]

    def _restore(self, message: Message) -> Message:
        reasoning, calls = message.reasoning, []
        for call in message.tool_calls:
            if known := self._store.get(call.id):
                reasoning = reasoning or known[0]
                call = replace(call, arguments=known[1]) if _same_json(known[1], call.arguments) else call
            calls.append(call)
        return replace(message, reasoning=reasoning, tool_calls=tuple(calls))


def _same_json(one: str, other: str) -> bool:
    try:
        return one == other or json.loads(one) == json.loads(other)
    except (ValueError, RecursionError):
        return False
