"""Anthropic's Messages, as Claude Code uses them."""

import json
import re
import secrets
from collections.abc import Iterator
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, Field
from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.routing import Route

from halfbyte.chat import Done, Event, Message, Reading, Reasoning, Request, Text, Tool, ToolCall
from halfbyte.chat.dicts import Arguments, Form
from halfbyte.chat.request import Schema, read_effort
from halfbyte.engine.job import Sampling
from halfbyte.errors import InputError
from halfbyte.server.dialects.common import (
    FormatForm,
    SamplingForm,
    answer,
    body_of,
    left_out,
    service_of,
    skip_tool,
)
from halfbyte.server.refusal import Refusal
from halfbyte.server.reply import Writer, json_response, named_sse

# Claude Code opens its system prompt with a line for Anthropic's billing. It would void the cache.
_BILLING = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_SIGNATURE = "halfbyte"  # some clients send thinking back only if it is signed


def _as_blocks(content: Any) -> Any:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [content] if isinstance(content, dict) else content


class _Source(Form):
    type: str = ""
    data: str = ""


class _Block(Form):
    type: str
    text: str = ""
    thinking: str = ""
    id: str = ""
    name: str = ""
    input: Arguments = "{}"
    tool_use_id: str | None = None
    content: Annotated[list["_Block"], BeforeValidator(_as_blocks)] = []
    is_error: bool = False
    tool_name: str = ""
    source: _Source | str = ""

    def readable(self) -> str | None:
        if self.type == "document" and isinstance(self.source, _Source) and self.source.type == "text":
            return self.source.data
        if self.type == "search_result":
            return "\n".join(block.text for block in self.content)
        return self.text if self.type == "text" else None

    def result(self) -> Message:
        loads = tuple(block.tool_name for block in self.content if block.type == "tool_reference")
        parts = [block for block in self.content if block.type != "tool_reference"]
        text = "\n".join(left_out(part.type) if (text := part.readable()) is None else text for part in parts)
        return Message(
            "tool", f"Error: {text}" if self.is_error else text, call_id=self.tool_use_id, loads=loads
        )


_Blocks = Annotated[list[_Block], BeforeValidator(_as_blocks)]


def _text(blocks: list[_Block]) -> str:
    for block in blocks:
        if block.readable() is None:
            raise InputError(
                f"this model reads only text, and a message has a block of type {block.type[:40]!r}"
            )
    return "\n\n".join(filter(None, (block.readable() for block in blocks)))


class _Message(Form):
    role: Literal["user", "assistant", "system"]
    content: _Blocks

    def messages(self) -> Iterator[Message]:
        blocks = self.content
        if self.role == "assistant":
            reasoning = "\n".join(block.thinking for block in blocks if block.thinking)
            calls = tuple(ToolCall(use.name, use.input, use.id) for use in blocks if use.type == "tool_use")
            yield Message(
                "assistant", _text([block for block in blocks if block.type == "text"]), reasoning, calls
            )
            return
        yield from (block.result() for block in blocks if block.type == "tool_result")
        if said := [block for block in blocks if block.type != "tool_result"]:
            yield Message(self.role, _text(said))


class _Tool(Form):
    type: str = "custom"
    name: str = ""
    description: str = ""
    input_schema: Schema | None = None
    defer_loading: bool = False


class _ToolChoice(Form):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: str = ""
    disable_parallel_tool_use: bool = False


class _Thinking(Form):
    type: str = "adaptive"
    budget_tokens: int | None = None


class _OutputConfig(Form):
    effort: str | None = None
    format: FormatForm | None = None


class MessagesForm(SamplingForm):
    model: str = ""
    stream: bool = False
    system: _Blocks = []
    messages: list[_Message] = Field(min_length=1)
    tools: list[_Tool] = []
    tool_choice: _ToolChoice = _ToolChoice.model_construct()
    thinking: _Thinking = _Thinking.model_construct()
    output_config: _OutputConfig = _OutputConfig.model_construct()
    output_format: FormatForm | None = None

    def chat(self, defaults: Sampling) -> Request:
        system, choice = _BILLING.sub("", _text(self.system)), self.tool_choice
        messages = [each for message in self.messages for each in message.messages()]
        form = self.output_config.format or self.output_format
        fields = form.fields() if form else {}
        if self.thinking.budget_tokens is not None:
            fields["reasoning_budget"] = self.thinking.budget_tokens
        return self.request(
            defaults,
            messages=[Message("system", system), *messages] if system else messages,
            tools=list(self._tools()),
            tool_choice="required" if choice.type in ("any", "tool") else choice.type,
            allowed_tools=[choice.name] if choice.type == "tool" else None,
            parallel_calls=not choice.disable_parallel_tool_use,
            effort="off" if self.thinking.type == "disabled" else read_effort(self.output_config.effort),
            **fields,
        )

    def _tools(self) -> Iterator[Tool]:
        # Tools that wait for Anthropic's own search could never be found here.
        can_defer = not any(tool.type.startswith("tool_search") for tool in self.tools)
        for tool in self.tools:
            if tool.type == "custom" or tool.input_schema is not None:
                yield Tool(
                    tool.name, tool.description, tool.input_schema, deferred=tool.defer_loading and can_defer
                )
            else:
                skip_tool(tool.type)


class _Writer(Writer):
    """Builds the whole message as it streams it."""

    def __init__(self, model: str) -> None:
        self._blocks: list[dict[str, Any]] = []
        self._open: str | None = None  # the type of the block being streamed
        self._pieces: list[str] = []
        self._started = False
        self._message: dict[str, Any] = {
            "id": f"msg_{secrets.token_hex(12)}",
            "type": "message",
            "role": "assistant",
            "model": model,
            "content": self._blocks,
            "stop_reason": None,
            "stop_sequence": None,
        }

    def write(self, event: Event) -> str:
        match event:
            case Reasoning(text):
                return self._add("thinking", text)
            case Text(text):
                return self._add("text", text)
            case ToolCall(name, arguments, call_id):
                text = self._begin({"type": "tool_use", "id": call_id, "name": name, "input": {}})
                self._blocks[-1]["input"] = json.loads(arguments)
                return text + self._delta(type="input_json_delta", partial_json=arguments) + self._end()
            case Reading():
                return self._start(event.total)
        return self._end() + self._finish(event)

    def heartbeat(self) -> str:
        return self._start(0) + named_sse({"type": "ping"})

    def fail(self, refusal: Refusal) -> str:
        return named_sse(refusal.for_anthropic())

    def whole(self, events: list[Event]) -> Any:
        for event in events:
            self.write(event)
        return self._message

    def _start(self, prompt_tokens: int) -> str:
        if self._started:
            return ""
        self._started = True
        usage = {"input_tokens": prompt_tokens, "output_tokens": 0}
        return named_sse({"type": "message_start", "message": self._message | {"usage": usage}})

    def _add(self, kind: str, text: str) -> str:
        signature = {"signature": ""} if kind == "thinking" else {}
        start = "" if self._open == kind else self._begin({"type": kind, kind: ""} | signature)
        self._pieces.append(text)
        return start + self._delta(**{"type": f"{kind}_delta", kind: text})

    def _begin(self, block: dict[str, Any]) -> str:
        text, self._open = self._end(), block["type"]
        self._blocks.append(block)
        return text + self._about_block("content_block_start", content_block=block)

    def _delta(self, **delta: str) -> str:
        return self._about_block("content_block_delta", delta=delta)

    def _end(self) -> str:
        kind, text, self._open, self._pieces = self._open, "".join(self._pieces), None, []
        if kind is None:
            return ""
        stop = self._about_block("content_block_stop")
        if kind != "tool_use":
            self._blocks[-1][kind] = text
        if kind == "thinking":
            self._blocks[-1]["signature"] = _SIGNATURE
            return self._delta(type="signature_delta", signature=_SIGNATURE) + stop
        return stop

    def _about_block(self, kind: str, **fields: Any) -> str:
        return named_sse({"type": kind, "index": len(self._blocks) - 1, **fields})

    def _finish(self, done: Done) -> str:
        reason = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use"}[done.finish]
        stop = {
            "stop_reason": "stop_sequence" if done.stop_string else reason,
            "stop_sequence": done.stop_string,
        }
        usage = {
            "input_tokens": done.prompt_tokens - done.cached_tokens,
            "cache_read_input_tokens": done.cached_tokens,
            "cache_creation_input_tokens": 0,
            "output_tokens": done.output_tokens,
        }
        self._message |= {**stop, "usage": usage}
        delta = named_sse({"type": "message_delta", "delta": stop, "usage": usage})
        return delta + named_sse({"type": "message_stop"})


async def create(http: Http) -> Response:
    form, service = MessagesForm.read(await body_of(http)), service_of(http)
    request, target = form.chat(service.settings.sampling), await service.target(form.model)
    return answer(http, target, [request], _Writer(target.name), form.stream)


async def count(http: Http) -> Response:
    form, service = MessagesForm.read(await body_of(http)), service_of(http)
    tokens = await service.render(await service.target(form.model), form.chat(service.settings.sampling))
    return json_response({"input_tokens": len(tokens)})


routes = [
    Route("/v1/messages", create, methods=["POST"]),
    Route("/v1/messages/count_tokens", count, methods=["POST"]),
]
