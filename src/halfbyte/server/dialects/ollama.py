"""Ollama's chat and generate."""

import asyncio
import json
import time
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Literal

from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.routing import Route

from halfbyte.chat import Done, Event, Message, Reading, Reasoning, Reply, Request, Text, ToolCall
from halfbyte.chat.dicts import Form, MessageForm, ToolForm
from halfbyte.chat.events import Logprob
from halfbyte.chat.request import Schema, read_effort
from halfbyte.errors import InputError
from halfbyte.server.dialects.common import SamplingForm, answer, body_of, logprob_json, service_of
from halfbyte.server.dialects.models import timestamp
from halfbyte.server.duration import read_duration
from halfbyte.server.refusal import Refusal
from halfbyte.server.reply import Writer, json_response, to_json


class _Form(Form):
    model: str = ""
    stream: bool = True
    system: str = ""
    format: Literal["", "json"] | Schema = ""
    think: bool | str | None = None
    keep_alive: float | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0
    # Options of loading, such as num_ctx, are among the unknown fields: no request reloads a model.
    options: SamplingForm = SamplingForm.model_construct()
    num_predict: int | None = None  # where Open WebUI can put it

    def limited(self, request: Request) -> Request:
        """To Ollama, a limit of 0 is none."""
        limit = request.max_tokens or self.num_predict or -1
        return replace(request, max_tokens=None if limit < 0 else limit)

    def instructed(self, messages: list[Message]) -> list[Message]:
        return [Message("system", self.system), *messages] if self.system else messages


class _ChatForm(_Form):
    messages: list[MessageForm] = []
    tools: list[ToolForm] = []


class _GenerateForm(_Form):
    prompt: str = ""
    raw: bool = False
    images: list[Any] = []
    suffix: str = ""
    template: str = ""
    context: list[Any] = []


class _Writer(Writer):
    media_type = "application/x-ndjson"

    def __init__(self, model: str, is_chat: bool) -> None:
        self._model, self._is_chat = model, is_chat
        self._started = time.perf_counter()
        self._calls = 0

    def write(self, event: Event) -> str:
        match event:
            case Reasoning(text):
                line = self.line(thinking=text)
            case Text(text, logprobs):
                line = self.line(text, logprobs=logprobs)
            case ToolCall():
                line = self.line(calls=[event])
            case Done():
                line = self.line() | self._totals(event)
            case Reading():
                return ""
        return to_json(line) + "\n"

    def heartbeat(self) -> str:
        """Clients parse every line as JSON, so a blank one would not do."""
        return to_json(self.line()) + "\n"

    def fail(self, refusal: Refusal) -> str:
        return to_json(refusal.for_ollama()) + "\n"

    def whole(self, events: list[Event]) -> Any:
        reply = Reply.of(events)
        return self.line(reply.content, reply.reasoning, reply.tool_calls, reply.logprobs) | self._totals(
            reply.done
        )

    def line(
        self,
        text: str = "",
        thinking: str = "",
        calls: Sequence[ToolCall] = (),
        logprobs: Sequence[Logprob] = (),
    ) -> dict[str, Any]:
        said: dict[str, Any] = {"thinking": thinking} if thinking else {}
        if calls:
            said["tool_calls"] = list(map(self._call_json, calls))
        if self._is_chat:
            said = {"message": {"role": "assistant", "content": text, **said}}
        else:
            said["response"] = text
        if logprobs:
            said["logprobs"] = list(map(logprob_json, logprobs))
        return {"model": self._model, "created_at": timestamp(time.time()), **said, "done": False}

    def _call_json(self, call: ToolCall) -> dict[str, Any]:
        self._calls += 1
        function = {"index": self._calls - 1, "name": call.name, "arguments": json.loads(call.arguments)}
        return {"id": call.id, "function": function}

    def _totals(self, done: Done) -> dict[str, Any]:
        total = time.perf_counter() - self._started
        return {
            "done": True,
            "done_reason": "length" if done.finish == "length" else "stop",
            "total_duration": round(1e9 * total),
            "load_duration": round(1e9 * max(0, total - done.prompt_seconds - done.output_seconds)),
            "prompt_eval_count": done.prompt_tokens,
            "prompt_eval_cached_count": done.cached_tokens,
            "prompt_eval_duration": round(1e9 * done.prompt_seconds),
            "eval_count": done.output_tokens,
            "eval_duration": max(1, round(1e9 * done.output_seconds)),  # clients divide by it
        }


async def _respond(http: Http, form: _Form, **fields: Any) -> Response:
    """With nothing to answer, a request loads the model, or unloads it if keep_alive is 0."""
    service = service_of(http)
    keep_alive = None if form.keep_alive in (None, "") else read_duration(form.keep_alive or 0)
    target = await service.target(form.model, keep_alive)
    writer = _Writer(target.name, isinstance(form, _ChatForm))
    if fields:
        request = form.options.request(
            service.settings.sampling,
            form.top_logprobs if form.logprobs else None,
            effort=read_effort(form.think),
            schema={"type": "object"} if form.format == "json" else form.format or None,
            **fields,
        )
        return answer(http, target, [form.limited(request)], writer, form.stream)
    if keep_alive != 0:
        async with service.pool.use(target.entry, keep_alive):
            pass
    elif slot := service.pool.slot_of(target.entry):
        leaving = service.pool.retire(slot)
        if not slot.users:
            await asyncio.shield(leaving)
    return json_response(
        writer.line() | {"done": True, "done_reason": "unload" if keep_alive == 0 else "load"}
    )


async def chat(http: Http) -> Response:
    form = _ChatForm.read(await body_of(http))
    if not form.messages:
        return await _respond(http, form)
    messages = form.instructed([message.message() for message in form.messages])
    return await _respond(http, form, messages=messages, tools=[tool.tool() for tool in form.tools])


async def generate(http: Http) -> Response:
    form = _GenerateForm.read(await body_of(http))
    advice = {"images": "this model reads only text", "suffix": "this model cannot fill in the middle"}
    advice |= {"template": "set raw and send the whole prompt", "context": "use /api/chat"}
    for field, instead in advice.items():
        if getattr(form, field):
            raise InputError(f"{field} is not supported: {instead}")
    if not form.prompt:
        return await _respond(http, form)
    if not form.raw:
        return await _respond(http, form, messages=form.instructed([Message("user", form.prompt)]))
    if form.system:
        raise InputError("a raw prompt cannot have a system message: put it in the prompt")
    return await _respond(http, form, prompt=form.prompt)


routes = [Route("/api/chat", chat, methods=["POST"]), Route("/api/generate", generate, methods=["POST"])]
