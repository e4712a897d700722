"""The body of a request to OpenAI's Responses."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator

from halfbyte.chat import Message, Request, Tool, ToolCall
from halfbyte.chat.dicts import Arguments, Content, Form, read_tool_choice, text_of
from halfbyte.chat.request import Schema, read_effort
from halfbyte.engine.job import Sampling
from halfbyte.errors import InputError
from halfbyte.server.dialects.common import FormatForm, SamplingForm, left_out, skip_tool

_SEARCH = "tool_search"
_CALLS = ("function_call", "custom_tool_call", "tool_search_call")


@dataclass(frozen=True)
class Offer:
    """A tool as the model knows it, and as the client does."""

    tool: Tool
    type: str
    name: str
    namespace: str | None


def _flat(namespace: str | None, name: str) -> str:
    """The model has one namespace, `functions`."""
    return f"{namespace.rstrip('_')}__{name.lstrip('_')}" if namespace and namespace != "functions" else name


class _Grammar(Form):
    syntax: str = "lark"
    definition: str = ""

    def lark(self) -> str | None:
        if self.syntax == "regex" and self.definition:
            from llguidance import regex_to_lark

            return f"start: /{regex_to_lark(self.definition)}/"
        return self.definition or None


class ToolForm(Form):
    type: str = "function"
    name: str = ""
    description: str = ""
    parameters: Schema | None = None
    format: _Grammar = _Grammar.model_construct()
    tools: list["ToolForm"] = []
    defer_loading: bool = False
    execution: str = "server"

    def offers(self, can_defer: bool, namespace: str | None = None) -> Iterator[Offer]:
        name = _SEARCH if self.type == _SEARCH else self.name
        tool = Tool(_flat(namespace, name), self.description, self.parameters)
        tool = replace(tool, deferred=self.defer_loading and can_defer)
        if self.type == "namespace":
            offers = [offer for inner in self.tools for offer in inner.offers(can_defer, self.name)]
            for first in offers[:1]:  # the namespace's own description has no other place to go
                description = f"{self.description}\n\n{first.tool.description}".strip()
                offers[0] = replace(first, tool=replace(first.tool, description=description))
            yield from offers
        elif self.type == "function" or self.searches:
            yield Offer(tool, self.type, name, namespace)
        elif self.type == "custom":
            grammar = self.format.lark()
            # The grammar is all that tells the model what to write.
            description = f"{self.description}\nThe input must follow this grammar:\n{grammar}".lstrip()
            tool = replace(tool, description=description if grammar else self.description)
            yield Offer(replace(tool, freeform=True, grammar=grammar), self.type, name, namespace)
        else:
            skip_tool(self.type)

    @property
    def searches(self) -> bool:
        return self.type == _SEARCH and self.execution == "client"


def _output_text(output: Any) -> Any:
    if not isinstance(output, list):
        return output
    unreadable = ("input_image", "input_file", "input_audio")
    kinds = [part.get("type") if isinstance(part, dict) else None for part in output]
    return text_of(
        [left_out(kind) if kind in unreadable else part for kind, part in zip(kinds, output, strict=True)]
    )


class Item(Form):
    type: str = "message"
    id: str = ""
    role: Literal["system", "developer", "user", "assistant"] | None = None
    content: Content = ""
    summary: Content = ""
    call_id: str = ""
    name: str = ""
    namespace: str | None = None
    arguments: Arguments = "{}"
    input: str = ""
    output: Annotated[str, BeforeValidator(_output_text)] = ""
    tools: list[ToolForm] = []

    def message(self) -> Message | None:
        match self.type:
            case "message" if self.role:
                return Message("system" if self.role == "developer" else self.role, self.content)
            case "reasoning":
                return Message("assistant", reasoning=self.content or self.summary)
            case kind if kind in _CALLS:
                name = _SEARCH if kind == "tool_search_call" else _flat(self.namespace, self.name)
                arguments = self.input if kind == "custom_tool_call" else self.arguments
                return Message("assistant", tool_calls=(ToolCall(name, arguments, self.call_id),))
            case "function_call_output" | "custom_tool_call_output":
                return Message("tool", self.output, call_id=self.call_id)
            case "tool_search_output":
                loads = tuple(offer.tool.name for offer in self.offers())
                return Message("tool", "" if loads else "No tools found.", call_id=self.call_id, loads=loads)
            case "web_search_call" | "additional_tools":
                return None  # neither holds anything that was said
        raise InputError(f"an input item of type {self.type[:100]!r} is not supported, or lacks its role")

    def offers(self) -> Iterator[Offer]:
        for offer in (offer for tool in self.tools for offer in tool.offers(False)):
            yield replace(offer, tool=replace(offer.tool, deferred=self.type == "tool_search_output"))


class _Reasoning(Form):
    effort: str | None = None


class _Text(Form):
    format: FormatForm = FormatForm.model_construct()


def _as_items(given: Any) -> Any:
    return [{"role": "user", "content": given}] if isinstance(given, str) else given


class ResponsesForm(SamplingForm):
    model: str = ""
    stream: bool = False
    store: bool = True
    instructions: Content = ""
    input: Annotated[list[Item], BeforeValidator(_as_items)] = []
    previous_response_id: str | None = None
    tools: list[ToolForm] = []
    tool_choice: str | dict[str, Any] = "auto"
    parallel_tool_calls: bool = True
    reasoning: _Reasoning = _Reasoning.model_construct()
    text: _Text = _Text.model_construct()
    include: list[str] = []
    top_logprobs: int | None = None
    background: bool = False
    conversation: Any = None

    def offers(self, items: Sequence[Item]) -> dict[str, Offer]:
        can_defer = any(tool.searches for tool in self.tools)
        offers = [offer for item in items for offer in item.offers()]
        offers += [offer for tool in self.tools for offer in tool.offers(can_defer)]
        return {offer.tool.name: offer for offer in offers}

    def chat(self, defaults: Sampling, items: Sequence[Item], offers: dict[str, Offer]) -> Request:
        if self.background or self.conversation:
            raise InputError("background and conversation are not supported: use previous_response_id")
        instructions = [Message("system", self.instructions)] if self.instructions else []
        choice = read_tool_choice(self.tool_choice)
        if "allowed_tools" in choice:
            flat = {offer.name: name for name, offer in offers.items()}
            choice["allowed_tools"] = [
                name if name in offers else flat.get(name, name) for name in choice["allowed_tools"]
            ]
        wants_logprobs = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.request(
            defaults,
            (self.top_logprobs or 0) if wants_logprobs else None,
            messages=instructions + _messages(items),
            tools=[offer.tool for offer in offers.values()],
            parallel_calls=self.parallel_tool_calls,
            effort=read_effort(self.reasoning.effort),
            **choice | self.text.format.fields(),
        )


def _messages(items: Sequence[Item]) -> list[Message]:
    """An assistant's turn arrives as several items: its reasoning, its words, and its calls."""
    messages: list[Message] = []
    for message in filter(None, (item.message() for item in items)):
        last = messages[-1] if messages else message
        if not messages or not message.role == last.role == "assistant":
            messages.append(message)
            continue
        reasoning = "\n".join(filter(None, (last.reasoning, message.reasoning)))
        content = "\n\n".join(filter(None, (last.content, message.content)))
        messages[-1] = Message("assistant", content, reasoning, last.tool_calls + message.tool_calls)
    return messages
