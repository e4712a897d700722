"""Why a request failed, and how each dialect says so."""

import json
import logging
from typing import Any

from starlette.responses import Response

from halfbyte.errors import ContextError, DeviceError, HalfbyteError, InputError, ModelError

log = logging.getLogger("halfbyte")

_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


class Refusal(HalfbyteError):
    def __init__(self, status: int, message: str, overflow: ContextError | None = None) -> None:
        super().__init__(message)
        self.status, self.overflow = status, overflow

    @staticmethod
    def of(error: Exception) -> "Refusal":
        match error:
            case Refusal():
                return error
            case InputError():
                return Refusal(400, str(error), error if isinstance(error, ContextError) else None)
            case ModelError():
                return Refusal(422, str(error))
            case DeviceError():
                return Refusal(503, str(error))
        log.error("A request met an unexpected error", exc_info=error)
        return Refusal(500, f"internal error: {error}")

    def response(self, path: str) -> Response:
        if path.startswith("/api/"):
            body = self.for_ollama()
        else:
            body = self.for_anthropic() if path.startswith("/v1/messages") else self.for_openai()
        headers = {"Retry-After": "1"} if self.status == 429 else None
        return Response(json.dumps(body), self.status, headers, "application/json")

    def for_openai(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "server_error")
        error = {"message": str(self), "type": kind, "param": None, "code": self.status}
        if overflow := self.overflow:
            # OpenAI's clients look for its code or its first sentence, and llama-server's for the rest.
            error |= {
                "message": f"This model's maximum context length is {overflow.ctx_size} tokens. "
                f"The request ({overflow.prompt_tokens} tokens) exceeds the available context size.",
                "type": "exceed_context_size_error",
                "code": "context_length_exceeded",
                "n_prompt_tokens": overflow.prompt_tokens,
                "n_ctx": overflow.ctx_size,
            }
        return {"error": error}

    def for_anthropic(self) -> dict[str, Any]:
        kind = _TYPES.get(self.status, "invalid_request_error" if self.status < 500 else "api_error")
        message = str(self)
        if overflow := self.overflow:  # Claude Code compacts when it reads these words
            message = f"prompt is too long: {overflow.prompt_tokens} tokens > {overflow.ctx_size} maximum"
        return {"type": "error", "error": {"type": kind, "message": message}}

    def for_ollama(self) -> dict[str, Any]:
        return {"error": f"the input exceeds the context length: {self}" if self.overflow else str(self)}
