"""Talking to a halfbyte server that is already running."""

import dataclasses
import http.client
import json
import math
import os
import urllib.error
import urllib.request
from collections.abc import Generator, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, Any

from halfbyte.cli import servers
from halfbyte.errors import HalfbyteError

if TYPE_CHECKING:
    from halfbyte.chat import Event, Request

_opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))  # prompts go to the server alone


class ServerError(HalfbyteError):
    """A server could not be reached, or refused."""


class Server:
    def __init__(self, url: str) -> None:
        self.url = url

    @staticmethod
    def all() -> list["Server"]:
        """The running servers, for commands that mean nothing without one."""
        if not (urls := servers.running()):
            raise ServerError("no halfbyte server is running; start one with `halfbyte serve`")
        return list(map(Server, urls))

    @contextmanager
    def _open(self, route: str, body: object, timeout: float | None) -> Iterator[http.client.HTTPResponse]:
        headers = {"Content-Type": "application/json"}
        if key := os.environ.get("HALFBYTE_API_KEY") or os.environ.get("LLAMA_API_KEY"):
            headers["Authorization"] = f"Bearer {key.split(',')[0]}"
        data = None if body is None else json.dumps(body).encode()
        try:
            with _opener.open(
                urllib.request.Request(self.url + route, data, headers), timeout=timeout
            ) as reply:
                yield reply
        except urllib.error.HTTPError as error:
            if error.code == 401:
                raise ServerError(f"the server at {self.url} needs its key in HALFBYTE_API_KEY") from None
            try:
                message = _message(json.load(error))
            except (ValueError, KeyError, TypeError):
                message = f"the server at {self.url} answered {error.code} {error.reason}"
            raise ServerError(message) from None
        except (OSError, http.client.HTTPException, json.JSONDecodeError) as error:
            reason = getattr(error, "reason", error)
            raise ServerError(f"the server at {self.url} does not answer: {reason}") from None

    def call(self, route: str, body: object = None, timeout: float | None = 10) -> Any:
        with self._open(route, body, timeout) as reply:
            return json.load(reply)

    def name_for(self, model: str, hf_file: str | None = None) -> str | None:
        """What the server calls this very model, if it has it. A server of one model answers to any name."""
        entries = self.call("/v1/models")["data"]
        if not hf_file and not os.path.exists(model):
            for entry in entries:
                if model.removeprefix("hf.co/") in (entry["id"], *entry.get("aliases", ())):
                    return entry["id"]
        path = _local_path(model, hf_file)
        for entry in entries:
            with suppress(OSError, KeyError):
                if path and os.path.samefile(entry["path"], path):
                    return entry["id"]
        return None

    def respond(
        self, request: "Request", name: str, keep_alive: str | None
    ) -> Generator["Event", None, None]:
        """The same events that a model in this process gives. Closing the generator cancels the request."""
        from halfbyte.chat import Done, Reading, Reasoning, Text

        finish, timings = None, None
        with self._open("/v1/chat/completions", _chat_body(request, name), None) as reply:
            for line in reply:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise ServerError(_message(chunk))
                if read := chunk.get("prompt_progress"):
                    yield Reading(read["cache"], read["processed"], read["total"])
                for choice in chunk["choices"]:
                    if text := choice["delta"].get("reasoning_content"):
                        yield Reasoning(text)
                    if text := choice["delta"].get("content"):
                        yield Text(text)
                    finish = choice.get("finish_reason") or finish
                timings = chunk.get("timings") or timings
        if not finish or not timings:
            raise ServerError(f"the server at {self.url} stopped in the middle of the answer")
        if keep_alive is not None:
            self.call("/api/generate", {"model": name, "keep_alive": keep_alive, "stream": False}, None)
        yield Done(
            finish,
            stop_string=None,
            tokens=(-1,) * timings["predicted_n"],  # a server reports only how many there were
            prompt_tokens=timings["cache_n"] + timings["prompt_n"],
            cached_tokens=timings["cache_n"],
            reasoning_tokens=0,
            prompt_seconds=timings["prompt_ms"] / 1000,
            output_seconds=timings["predicted_ms"] / 1000,
        )


def _local_path(model: str, hf_file: str | None) -> str | None:
    from halfbyte.formats.checkpoint import open_checkpoint
    from halfbyte.formats.find import find_model

    try:
        return str(open_checkpoint(find_model(model, hf_file=hf_file, download=False)).path)
    except HalfbyteError:
        return None


def _message(body: dict[str, Any]) -> str:
    return body["error"] if isinstance(body["error"], str) else body["error"]["message"]


def _chat_body(request: "Request", name: str) -> dict[str, Any]:
    body = dataclasses.asdict(request.sampling) | {
        "model": name,
        "messages": [{"role": message.role, "content": message.content} for message in request.messages],
        "logit_bias": [
            [token, bias > -math.inf and bias] for token, bias in request.sampling.logit_bias.items()
        ],
        "max_tokens": request.max_tokens,
        "reasoning_effort": request.effort,
        "reasoning_budget": request.reasoning_budget,
        "stream": True,
        "return_progress": True,
    }
    if request.schema is not None:
        schema = {"name": request.schema_name, "schema": request.schema}
        body["response_format"] = {"type": "json_schema", "json_schema": schema}
    return {key: value for key, value in body.items() if value is not None}
