"""OpenAI's Chat Completions."""

from typing import Any

from starlette.requests import Request as Http
from starlette.responses import Response
from starlette.routing import Route

from halfbyte.chat import Done, Event, Reasoning, Reply, Request, Text, ToolCall
from halfbyte.chat.dicts import Form, MessageForm, ToolForm, read_tool_choice
from halfbyte.chat.request import read_effort
from halfbyte.engine.job import Sampling
from halfbyte.errors import InputError
from halfbyte.server.dialects.choices import ChoicesForm, ChoicesWriter
from halfbyte.server.dialects.common import answer, body_of, choices_of, logprob_json, service_of
from halfbyte.server.reply import json_response


class _Reasoning(Form):
    effort: str | None = None
    enabled: bool | None = None
    max_tokens: int | None = None


class _TemplateArguments(Form):
    reasoning_effort: str | None = None
    enable_thinking: bool | None = None
    model_identity: str | None = None
    builtin_tools: list[Any] = []


class ChatForm(ChoicesForm):
    messages: list[MessageForm]
    tools: list[ToolForm] = []
    functions: list[Any] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning_effort: str | None = None
    reasoning: _Reasoning = _Reasoning.model_construct()
    chat_template_kwargs: _TemplateArguments = _TemplateArguments.model_construct()
    think: bool | str | None = None
    logprobs: bool = False
    top_logprobs: int = 0

    def chat(self, defaults: Sampling) -> Request:
        template, reasoning = self.chat_template_kwargs, self.reasoning
        if self.functions or template.builtin_tools:
            raise InputError("functions and builtin_tools are not supported: use tools")
        switches = (template.enable_thinking, reasoning.enabled)
        efforts = (*switches, self.reasoning_effort, reasoning.effort, template.reasoning_effort, self.think)
        budget = {} if reasoning.max_tokens is None else {"reasoning_budget": reasoning.max_tokens}
        return self.request(
            defaults,
            self.top_logprobs if self.logprobs else None,
            messages=[message.message() for message in self.messages],
            tools=[tool.tool() for tool in self.tools],
            parallel_calls=self.parallel_tool_calls,
            identity=template.model_identity,
            effort=next(filter(None, map(read_effort, efforts)), None),
            **read_tool_choice(self.tool_choice) | self.structure() | budget,
        )


class ChatWriter(ChoicesWriter):
    prefix, chunk_object, whole_object = "chatcmpl", "chat.completion.chunk", "chat.completion"
    _introduced = False
    _calls = 0

    def delta(self, event: Event | None) -> dict[str, Any]:
        delta: dict[str, Any] = {} if self._introduced else {"role": "assistant", "content": ""}
        self._introduced = True
        match event:
            case Reasoning(text):
                delta |= {"reasoning_content": text, "reasoning": text}
            case Text(text, logprobs):
                delta["content"] = text
                if logprobs:
                    return {"delta": delta, "logprobs": {"content": list(map(logprob_json, logprobs))}}
            case ToolCall():
                delta["tool_calls"] = [{"index": self._calls, **_call_json(event)}]
                self._calls += 1
            case Done():
                self._introduced, self._calls = False, 0
        return {"delta": delta}

    def choice(self, index: int, reply: Reply) -> dict[str, Any]:
        message: dict[str, Any] = {"role": "assistant", "content": reply.content}
        if reply.reasoning:
            message |= {"reasoning_content": reply.reasoning, "reasoning": reply.reasoning}
        if reply.tool_calls:
            message |= {
                "content": reply.content or None,
                "tool_calls": list(map(_call_json, reply.tool_calls)),
            }
        logprobs = {"content": list(map(logprob_json, reply.logprobs))} if reply.logprobs else None
        return {"message": message, "logprobs": logprobs}


def _call_json(call: ToolCall) -> dict[str, Any]:
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


async def complete(http: Http) -> Response:
    form, service = ChatForm.read(await body_of(http)), service_of(http)
    requests = choices_of(form.chat(service.settings.sampling), form.n)
    target = await service.target(form.model)
    return answer(http, target, requests, ChatWriter(form, target.name, form.n), form.stream)


async def count(http: Http) -> Response:
    form, service = ChatForm.read(await body_of(http)), service_of(http)
    tokens = await service.render(await service.target(form.model), form.chat(service.settings.sampling))
    return json_response({"object": "response.input_tokens", "input_tokens": len(tokens)})


routes = [
    Route(f"{prefix}/chat/completions{suffix}", endpoint, methods=["POST"])
    for prefix in ("/v1", "")
    for suffix, endpoint in (("", complete), ("/input_tokens", count))
]
