"""OpenAI's Responses, which is all that Codex speaks."""

import json
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.routing import Route

from halfbyte.chat import Done, Event, Reading, Reasoning, Text, ToolCall
from halfbyte.server.dialects.common import answer, body_of, logprob_json, service_of, timings_json
from halfbyte.server.dialects.responses_input import Item, Offer, ResponsesForm
from halfbyte.server.refusal import Refusal
from halfbyte.server.reply import Writer, json_response, named_sse, to_json
from halfbyte.server.service import Service

# The settings that a response repeats, and their defaults.
_ECHOED: dict[str, Any] = {
    "instructions": None,
    "max_output_tokens": None,
    "metadata": {},
    "parallel_tool_calls": True,
    "previous_response_id": None,
    "reasoning": None,
    "store": True,
    "temperature": None,
    "text": {"format": {"type": "text"}},
    "tool_choice": "auto",
    "tools": [],
    "top_p": None,
}


@dataclass(frozen=True)
class _Stored:
    """Held as JSON, so that its size is known. `items` is the whole conversation, so none needs another."""

    response: str
    items: str


class _Writer(Writer):
    """Builds the whole response as it streams it."""

    def __init__(
        self,
        body: dict[str, Any],
        model: str,
        offers: dict[str, Offer],
        keep: Callable[[dict[str, Any]], None],
    ) -> None:
        self._offers, self._keep = offers, keep
        self._key = secrets.token_hex(12)
        self._output: list[dict[str, Any]] = []
        self._response: dict[str, Any] = {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "output": self._output,
            "usage": None,
        } | {key: default if body.get(key) is None else body[key] for key, default in _ECHOED.items()}
        self._sequence = 0
        self._open: str | None = None  # the type of the part being streamed
        self._pieces: list[str] = []
        self._logprobs: list[dict[str, Any]] = []

    def write(self, event: Event) -> str:
        match event:
            case Reasoning(text):
                return self._add("reasoning_text", text)
            case Text(text, logprobs):
                entries = list(map(logprob_json, logprobs))
                self._logprobs += entries
                return self._add("output_text", text, logprobs=entries)
            case ToolCall():
                return self._end() + self._call(event)
            case Reading():
                return self._start()
        return self._end("incomplete" if event.finish == "length" else "completed") + self._finish(event)

    def heartbeat(self) -> str:
        """Codex does not count SSE comments."""
        brief: dict[str, Any] = {**self._response, "instructions": None, "tools": [], "output": []}
        return self._start() or self._event("in_progress", response=brief)

    def streams(self, refusal: Refusal) -> bool:
        """Codex knows an overflow only as a failed response."""
        return refusal.overflow is not None

    def fail(self, refusal: Refusal) -> str:
        text = self._start()
        code = "context_length_exceeded" if refusal.overflow else "invalid_prompt"
        message = refusal.for_openai()["error"]["message"]
        error = {"code": "server_error" if refusal.status >= 500 else code, "message": message}
        return text + self._event("failed", response=self._response | {"status": "failed", "error": error})

    def whole(self, events: list[Event]) -> Any:
        for event in events:
            self.write(event)
        return self._response

    def _start(self) -> str:
        if self._sequence:
            return ""
        return "".join(self._event(kind, response=self._response) for kind in ("created", "in_progress"))

    def _add(self, kind: str, text: str, **fields: Any) -> str:
        start = ""
        if self._open != kind:
            start, self._open = self._end(), kind
            if kind == "output_text":
                start += self._begin("msg", type="message", role="assistant", content=[])
            else:
                start += self._begin("rs", type="reasoning", summary=[], content=[])
            start += self._about_item("content_part.added", content_index=0, part=self._part(kind, "", []))
        self._pieces.append(text)
        return start + self._about_item(f"{kind}.delta", content_index=0, delta=text, **fields)

    def _end(self, status: str = "completed") -> str:
        if self._open is None:
            return ""
        kind, text, logprobs = self._open, "".join(self._pieces), []
        if kind == "output_text":
            logprobs, self._logprobs = self._logprobs, []
        self._open, self._pieces, part = None, [], self._part(kind, text, logprobs)
        return (
            self._about_item(f"{kind}.done", content_index=0, text=text, logprobs=logprobs)
            + self._about_item("content_part.done", content_index=0, part=part)
            + self._close(content=[part], status=status)
        )

    @staticmethod
    def _part(kind: str, text: str, logprobs: list[dict[str, Any]]) -> dict[str, Any]:
        extras = {"annotations": [], "logprobs": logprobs} if kind == "output_text" else {}
        return {"type": kind, "text": text, **extras}

    def _call(self, call: ToolCall) -> str:
        offer = self._offers[call.name]
        if offer.type == "tool_search":
            search = {
                "type": "tool_search_call",
                "execution": "client",
                "arguments": json.loads(call.arguments),
            }
            return self._begin("ts", call_id=call.id, **search) + self._close(status="completed")
        kind, field = ("custom_tool_call", "input") if offer.tool.freeform else ("function_call", "arguments")
        names = {"name": offer.name} | ({"namespace": offer.namespace} if offer.namespace else {})
        return (
            self._begin("fc", type=kind, call_id=call.id, **names, **{field: ""})
            + self._about_item(f"{kind}_{field}.delta", delta=call.arguments)
            + self._about_item(f"{kind}_{field}.done", name=offer.name, **{field: call.arguments})
            + self._close(status="completed", **{field: call.arguments})
        )

    def _begin(self, prefix: str, **item: Any) -> str:
        index = len(self._output)
        self._output.append({"id": f"{prefix}_{self._key}_{index}", "status": "in_progress", **item})
        return self._event("output_item.added", output_index=index, item=self._output[-1])

    def _close(self, **fields: Any) -> str:
        self._output[-1] |= fields
        return self._event("output_item.done", output_index=len(self._output) - 1, item=self._output[-1])

    def _finish(self, done: Done) -> str:
        status = "incomplete" if done.finish == "length" else "completed"
        self._response |= {
            "status": status,
            "incomplete_details": {"reason": "max_output_tokens"} if done.finish == "length" else None,
            "usage": {
                "input_tokens": done.prompt_tokens,
                "input_tokens_details": {"cached_tokens": done.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": done.output_tokens,
                "output_tokens_details": {"reasoning_tokens": done.reasoning_tokens},
                "total_tokens": done.prompt_tokens + done.output_tokens,
            },
            "timings": timings_json(done),
        }
        self._keep(self._response)
        return self._event(status, response=self._response)

    def _about_item(self, kind: str, **fields: Any) -> str:
        return self._event(kind, item_id=self._output[-1]["id"], output_index=len(self._output) - 1, **fields)

    def _event(self, kind: str, **fields: Any) -> str:
        self._sequence += 1
        return named_sse({"type": f"response.{kind}", "sequence_number": self._sequence - 1, **fields})


def _stored(service: Service, response_id: str) -> _Stored:
    if stored := service.responses.get(response_id):
        return stored
    raise Refusal(404, f"the response {response_id[:100]!r} is not stored; send the conversation as input")


def _conversation(service: Service, form: ResponsesForm) -> list[Item]:
    items: list[Item] = []
    if form.previous_response_id:
        items += map(Item.read, json.loads(_stored(service, form.previous_response_id).items))
    for item in form.input:
        if item.type == "item_reference":  # an item's id holds its response's
            key = item.id.partition("_")[2].partition("_")[0]
            output = json.loads(_stored(service, f"resp_{key}").response)["output"]
            item = next((Item.read(each) for each in output if each["id"] == item.id), item)
        items.append(item)
    return items


async def create(http: Http) -> Response:
    body, service = await body_of(http), service_of(http)
    form = ResponsesForm.read(body)
    items = _conversation(service, form)
    offers = form.offers(items)
    request, target = form.chat(service.settings.sampling, items, offers), await service.target(form.model)

    def keep(response: dict[str, Any]) -> None:
        if form.store:
            said = [item.model_dump(exclude_defaults=True) for item in items] + response["output"]
            stored = _Stored(to_json(response), to_json(said))
            service.responses.put(response["id"], stored, len(stored.response) + len(stored.items))

    return answer(http, target, [request], _Writer(body, target.name, offers, keep), form.stream)


async def count(http: Http) -> Response:
    form, service = ResponsesForm.read(await body_of(http)), service_of(http)
    items = _conversation(service, form)
    request = form.chat(service.settings.sampling, items, form.offers(items))
    tokens = await service.render(await service.target(form.model), request)
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})


async def get_or_delete(http: Http) -> Response:
    service, response_id = service_of(http), http.path_params["id"]
    stored = _stored(service, response_id)
    if http.method != "DELETE":
        return Response(stored.response, media_type="application/json")
    service.responses.pop(response_id)
    return json_response({"id": response_id, "object": "response", "deleted": True})


routes = [
    route
    for path in ("/v1/responses", "/responses")
    for route in (
        Route(path, create, methods=["POST"]),
        Route(f"{path}/input_tokens", count, methods=["POST"]),
        Route(f"{path}/{{id}}", get_or_delete, methods=["GET", "DELETE"]),
    )
]
