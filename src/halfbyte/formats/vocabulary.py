"""What a model's files say about its tokens."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Vocabulary:
    tokens: list[bytes]  # by id; may be shorter than the model's logits
    special: dict[str, int]  # control tokens by their spelling
    stop_tokens: frozenset[int]
    chat_template: str | None
