"""What a model says, as it says it. Every stream of events ends with one Done."""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import Literal


@dataclass(frozen=True)
class Reading:
    """Progress through the prompt, in tokens."""

    cached: int
    read: int  # the cached tokens included
    total: int


@dataclass(frozen=True)
class Reasoning:
    """The next piece of the model's reasoning."""

    text: str
    position: int = field(default=0, compare=False)  # tokens generated so far


@dataclass(frozen=True)
class Logprob:
    token: int
    piece: bytes
    logprob: float
    top: tuple["Logprob", ...] = ()


@dataclass(frozen=True)
class Text:
    """The next piece of the answer."""

    text: str
    logprobs: tuple[Logprob, ...] = ()
    position: int = field(default=0, compare=False)


@dataclass(frozen=True)
class ToolCall:
    """A whole call. One that the token limit cuts short is never reported."""

    name: str
    arguments: str  # a JSON object, or plain text for a free-form tool
    id: str = field(default_factory=lambda: f"call_{secrets.token_hex(12)}")


@dataclass(frozen=True)
class Done:
    finish: Literal["stop", "length", "tool_calls"]
    stop_string: str | None
    tokens: Sequence[int]  # all that were generated, control tokens included
    prompt_tokens: int  # the cached ones included
    cached_tokens: int
    reasoning_tokens: int
    prompt_seconds: float  # until the first token
    output_seconds: float  # from the first token to the last

    @property
    def output_tokens(self) -> int:
        return len(self.tokens)

    @property
    def prompt_speed(self) -> float:
        """Tokens per second, of those that were not cached."""
        return (self.prompt_tokens - self.cached_tokens) / self.prompt_seconds if self.prompt_seconds else 0.0

    @property
    def output_speed(self) -> float:
        """Tokens per second. The first token is left out, since reading the prompt produced it."""
        return (self.output_tokens - 1) / self.output_seconds if self.output_seconds else 0.0


Event = Reading | Reasoning | Text | ToolCall | Done


@dataclass(frozen=True)
class Reply:
    """A stream of events, folded."""

    reasoning: str
    content: str
    tool_calls: tuple[ToolCall, ...]
    logprobs: tuple[Logprob, ...]
    done: Done

    @classmethod
    def of(cls, events: Iterable[Event]) -> "Reply":
        *said, done = events
        assert isinstance(done, Done)
        return cls(
            "".join(event.text for event in said if isinstance(event, Reasoning)),
            "".join(event.text for event in said if isinstance(event, Text)),
            tuple(event for event in said if isinstance(event, ToolCall)),
            tuple(logprob for event in said if isinstance(event, Text) for logprob in event.logprobs),
            done,
        )
