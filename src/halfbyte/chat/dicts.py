"""Messages and tools as people write them: OpenAI's Chat Completions form, and Ollama's variant of it."""

import json
import re
from collections.abc import Sequence
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, BeforeValidator, ValidationError, model_validator

from halfbyte.chat.events import ToolCall
from halfbyte.chat.request import Message, Schema, Tool
from halfbyte.errors import InputError

F = TypeVar("F", bound="Form")


class Form(BaseModel, defer_build=True, protected_namespaces=()):
    """A JSON object. Clients add fields all the time, so unknown ones pass, and null means absent."""

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, data: Any) -> Any:
        if isinstance(data, BaseModel):  # such as a message from the openai or ollama client
            data = data.model_dump()
        return (
            {key: value for key, value in data.items() if value is not None}
            if isinstance(data, dict)
            else data
        )

    @classmethod
    def read(cls: type[F], data: Any) -> F:
        try:
            return cls.model_validate(data)
        except ValidationError as invalid:
            # Of the ways to read a union, the one that got furthest is the one that was meant.
            error = max(invalid.errors(include_input=False), key=lambda error: len(error["loc"]))
            path = ".".join(str(part) for part in error["loc"] if "[" not in str(part))
            reason = re.sub(r"^Value error, | or instance of \w+", "", error["msg"])
            raise InputError(f"{path or 'the request'}: {reason}") from None


def text_of(content: Any) -> Any:
    """Content is a string, or a list of parts that each hold text."""
    if not isinstance(content, list):
        return content
    texts = []
    for part in content:
        kind = part.get("type", "text") if isinstance(part, dict) else "text"
        text = part.get("text", part.get("refusal")) if isinstance(part, dict) else part
        if not isinstance(text, str):
            raise ValueError(f"this model reads only text, and a part of type {str(kind)[:40]!r} has none")
        texts.append(text)
    return "\n".join(texts)


def arguments_of(arguments: Any) -> Any:
    """Compact, as the model writes them."""
    is_object = isinstance(arguments, dict)
    return json.dumps(arguments, ensure_ascii=False, separators=(",", ":")) if is_object else arguments


Content = Annotated[str, BeforeValidator(text_of)]
Arguments = Annotated[str, BeforeValidator(arguments_of)]


class _Called(Form):
    name: str
    arguments: Arguments = "{}"


class _Call(Form):
    id: str = ""
    function: _Called


class MessageForm(Form):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Content = ""
    name: str | None = None
    tool_name: str | None = None
    tool_call_id: str | None = None
    tool_calls: list[_Call] = []
    reasoning_content: str = ""
    reasoning: str = ""
    thinking: str = ""
    reasoning_details: list[dict[str, Any]] = []
    images: list[Any] = []

    def message(self) -> Message:
        if self.images:
            raise InputError("this model reads only text, and a message has images")
        if self.role != "assistant":
            role = "system" if self.role == "developer" else self.role
            return Message(role, self.content, call_id=self.tool_call_id, name=self.tool_name or self.name)
        content = self.content
        details = "".join(str(each.get("text") or "") for each in self.reasoning_details)
        reasoning = self.reasoning_content or self.reasoning or self.thinking or details
        if tagged := re.match(r"\s*<think>(.*?)</think>\s*", content, re.DOTALL):
            reasoning, content = reasoning or tagged[1].strip(), content[tagged.end() :]
        calls = tuple(
            ToolCall(call.function.name, call.function.arguments, call.id) for call in self.tool_calls
        )
        return Message("assistant", content, reasoning, calls)


class _Function(Form):
    name: str
    description: str = ""
    parameters: Schema | None = None


class ToolForm(Form):
    type: Literal["function"] = "function"
    function: _Function

    @model_validator(mode="before")
    @classmethod
    def _wrap_bare_function(cls, data: Any) -> Any:
        return {"function": data} if isinstance(data, dict) and "name" in data else data

    def tool(self) -> Tool:
        return Tool(self.function.name, self.function.description, self.function.parameters)


def read_tool_choice(choice: str | dict[str, Any]) -> dict[str, Any]:
    """The Request's fields for a `tool_choice` of Chat Completions or of Responses."""
    match choice:
        case "auto" | "none" | "required":
            return {"tool_choice": choice}
        case {"function": {"name": str(name)}} | {"name": str(name)}:
            return {"tool_choice": "required", "allowed_tools": [name]}
        case {"allowed_tools": dict(allowed)}:
            return read_tool_choice(allowed)
        case {"mode": "auto" | "required" as mode, "tools": list(tools)}:
            names = [name for tool in tools for name in read_tool_choice(tool).get("allowed_tools", ())]
            return {"tool_choice": mode, "allowed_tools": names}
    raise InputError('tool_choice must be "auto", "none", "required" or an object that names a function')


def read_messages(messages: Sequence[Any]) -> list[Message]:
    return [each if isinstance(each, Message) else MessageForm.read(each).message() for each in messages]


def read_tools(tools: Sequence[Any]) -> list[Tool]:
    return [each if isinstance(each, Tool) else ToolForm.read(each).tool() for each in tools]
