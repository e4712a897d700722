"""Errors that a user can act on. Each message is one line that names the cause."""


class HalfbyteError(Exception):
    """The base of every error that halfbyte raises on purpose."""


class ModelError(HalfbyteError):
    """A model is missing, damaged or of a kind that halfbyte does not run."""


class DeviceError(HalfbyteError):
    """The hardware is too small, unusable, or stopped answering."""


class InputError(HalfbyteError, ValueError):
    """A prompt, request or setting is not valid."""


class ContextError(InputError):
    """A prompt leaves no room in the context for an answer."""

    def __init__(self, prompt_tokens: int, ctx_size: int) -> None:
        super().__init__(prompt_tokens, ctx_size)
        self.prompt_tokens, self.ctx_size = prompt_tokens, ctx_size

    def __str__(self) -> str:
        return f"the prompt has {self.prompt_tokens} tokens, too many for a context of {self.ctx_size}"
