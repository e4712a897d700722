"""Harmony's control tokens, and the headers made of them."""

from halfbyte.chat.tokenizer import Tokenizer


class Tokens:
    def __init__(self, tokenizer: Tokenizer) -> None:
        self.tokenizer, self.text = tokenizer, tokenizer.encode
        self.start = tokenizer.control("<|start|>")
        self.channel = tokenizer.control("<|channel|>")
        self.constrain = tokenizer.control("<|constrain|>")
        self.message = tokenizer.control("<|message|>")
        self.end = tokenizer.control("<|end|>")
        self.call = tokenizer.control("<|call|>")
        self.finish = tokenizer.control("<|return|>")

    def author(self, name: str) -> list[int]:
        return [self.start, *self.text(name)]

    def header(self, channel: str, json: bool = False) -> list[int]:
        """From the author to the text. `channel` may go on to name a recipient."""
        if json:
            return [self.channel, *self.text(f"{channel} "), self.constrain, *self.text("json"), self.message]
        return [self.channel, *self.text(channel), self.message]
