"""OpenAI's Completions: a prompt of text or token ids, continued with no template."""

from collections.abc import Sequence
from typing import Any

from pydantic import StrictInt, StrictStr
from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.routing import Route

from halfbyte.chat import Done, Event, Reply, Request, Text
from halfbyte.chat.events import Logprob
from halfbyte.engine.job import Sampling
from halfbyte.errors import InputError
from halfbyte.server.dialects.choices import ChoicesForm, ChoicesWriter
from halfbyte.server.dialects.common import answer, body_of, choices_of, logprob_json, service_of
from halfbyte.server.settings import MAX_CHOICES


class PromptForm(ChoicesForm):
    prompt: StrictStr | list[StrictInt | StrictStr] | list[StrictStr | list[StrictInt | StrictStr]]

    def completions(self, defaults: Sampling, logprobs: int | None) -> list[Request]:
        """A list that holds a token id is one prompt. Any other list is several."""
        is_one = isinstance(self.prompt, str) or any(isinstance(part, int) for part in self.prompt)
        prompts: Sequence[Any] = [self.prompt] if is_one or not self.prompt else self.prompt
        if len(prompts) * self.n > MAX_CHOICES:
            raise InputError(f"the limit is {MAX_CHOICES} completions in one request")
        requests = (self.request(defaults, logprobs, prompt=prompt, **self.structure()) for prompt in prompts)
        return [choice for request in requests for choice in choices_of(request, self.n)]


class _Form(PromptForm):
    logprobs: int | None = None
    echo: bool = False
    suffix: str = ""
    best_of: int = 1


class _Writer(ChoicesWriter):
    prefix, chunk_object, whole_object = "cmpl", "text_completion", "text_completion"

    def __init__(self, form: _Form, model: str, requests: list[Request]) -> None:
        super().__init__(form, model, len(requests))
        self._echoes = [str(request.prompt) if form.echo else "" for request in requests]
        self._offset = 0

    def delta(self, event: Event | None) -> dict[str, Any]:
        index = len(self.dones)
        echo, self._echoes[index] = self._echoes[index], ""
        if not isinstance(event, Text):
            self._offset = 0 if isinstance(event, Done) else self._offset
            return {"text": echo, "logprobs": None}
        logprobs = _logprobs_json(event.logprobs, self._offset)
        self._offset += len(event.text)
        return {"text": echo + event.text, "logprobs": logprobs}

    def choice(self, index: int, reply: Reply) -> dict[str, Any]:
        return {"text": self._echoes[index] + reply.content, "logprobs": _logprobs_json(reply.logprobs, 0)}


def _logprobs_json(logprobs: Sequence[Logprob], offset: int) -> dict[str, Any] | None:
    """OpenAI's columns, and llama-server's `content` beside them."""
    entries, offsets = list(map(logprob_json, logprobs)), []
    for entry in entries:
        offsets.append(offset)
        offset += len(entry["token"])
    columns = {
        "tokens": [entry["token"] for entry in entries],
        "token_logprobs": [entry["logprob"] for entry in entries],
        "top_logprobs": [
            {top["token"]: top["logprob"] for top in entry["top_logprobs"]} for entry in entries
        ],
    }
    return columns | {"text_offset": offsets, "content": entries} if entries else None


async def complete(http: Http) -> Response:
    form, service = _Form.read(await body_of(http)), service_of(http)
    requests = form.completions(service.settings.sampling, form.logprobs)
    if form.suffix or form.best_of > form.n:
        raise InputError("suffix and best_of are not supported")
    if form.echo and (
        form.logprobs is not None or not all(isinstance(each.prompt, str) for each in requests)
    ):
        raise InputError("echo works only for a prompt of text, and without logprobs")
    target = await service.target(form.model)
    return answer(http, target, requests, _Writer(form, target.name, requests), form.stream)


routes = [Route("/v1/completions", complete, methods=["POST"])]
