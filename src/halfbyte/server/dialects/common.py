"""What the dialects share: reading a body, the sampling fields, and starting an answer."""

import logging
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import Annotated, Any

import pydantic_core
from pydantic import AliasChoices, BeforeValidator, Field
from starlette.requests import Request as Http

from halfbyte.chat import Done, Request
from halfbyte.chat.dicts import Form
from halfbyte.chat.events import Logprob
from halfbyte.chat.request import Schema
from halfbyte.engine.job import Sampling
from halfbyte.errors import InputError
from halfbyte.server.refusal import Refusal
from halfbyte.server.reply import Answer, Writer
from halfbyte.server.service import Service, Target
from halfbyte.server.settings import MAX_BODY, MAX_VALUES

log = logging.getLogger("halfbyte")

# An escaped backslash, a whole surrogate pair, or half of one.
_ESCAPES = re.compile(rb"\\\\|\\ud[89ab]..\\ud[c-f]..|(\\ud[89a-f]..)", re.IGNORECASE)
# Samplers that halfbyte does not have, and the values that turn each off.
_ABSENT_SAMPLERS = {
    "typical_p": (1,),
    "tfs_z": (1,),
    "mirostat": (0,),
    "xtc_probability": (0,),
    "dry_multiplier": (0,),
    "dynatemp_range": (0,),
    "top_n_sigma": (-1, 0),
}


def service_of(http: Http) -> Service:
    return http.app.state.service


async def body_of(http: Http) -> Any:
    """The parser refuses more than 200 levels of nesting."""
    too_large = Refusal(413, f"the request is larger than {MAX_BODY >> 20} MiB")
    if int(http.headers.get("content-length", 0)) > MAX_BODY:
        raise too_large
    data = bytearray()
    async for chunk in http.stream():
        data += chunk
        if len(data) > MAX_BODY:
            raise too_large
    if len(data) > MAX_VALUES and sum(map(data.count, b"[{,")) > MAX_VALUES:
        raise Refusal(413, f"the request has more than {MAX_VALUES} commas and opening brackets")
    try:
        return pydantic_core.from_json(data, allow_inf_nan=False)
    except ValueError:
        pass
    # JavaScript clients send half a surrogate pair when they cut text inside an emoji, and Windows
    # editors start a file with a byte-order mark.
    mended = _ESCAPES.sub(
        lambda found: rb"\ufffd" if found[1] else found[0], data.removeprefix(b"\xef\xbb\xbf")
    )
    try:
        return pydantic_core.from_json(mended, allow_inf_nan=False)
    except ValueError as error:
        raise InputError(f"the request is not valid JSON: {error}") from None


def answer(http: Http, target: Target, requests: Sequence[Request], writer: Writer, stream: bool) -> Answer:
    service = service_of(http)
    return Answer(partial(service.run, target, requests), writer, stream, service.settings.heartbeat)


def _bias_map(biases: Any) -> Any:
    """llama-server also takes a list of pairs, and false for a ban."""
    if isinstance(biases, list) and all(isinstance(pair, list) and len(pair) == 2 for pair in biases):
        biases = {str(token): bias for token, bias in biases}
    if isinstance(biases, dict):
        return {token: float("-inf") if bias is False else bias for token, bias in biases.items()}
    return biases


Stop = Annotated[list[str], BeforeValidator(lambda stop: [stop] if isinstance(stop, str) else stop)]
_LIMIT_NAMES = AliasChoices(
    "max_completion_tokens", "max_output_tokens", "max_tokens", "n_predict", "num_predict"
)


class SamplingForm(Form, extra="allow"):
    """Every dialect takes all of these, under any dialect's name."""

    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repeat_penalty: float | None = Field(
        None, validation_alias=AliasChoices("repeat_penalty", "repetition_penalty")
    )
    repeat_last_n: int | None = None
    presence_penalty: float | None = None
    frequency_penalty: float | None = None
    logit_bias: Annotated[dict[int, float] | None, BeforeValidator(_bias_map)] = None
    seed: int | None = None

    max_tokens: int = Field(-1, ge=-2, validation_alias=_LIMIT_NAMES)  # negative is no limit
    stop: Stop = Field([], validation_alias=AliasChoices("stop", "stop_sequences"))
    reasoning_budget: int = Field(
        -1, ge=-1, validation_alias=AliasChoices("reasoning_budget", "thinking_budget_tokens")
    )
    ignore_eos: bool = False
    cache_prompt: bool = True

    def request(self, defaults: Sampling, logprobs: int | None = None, **fields: Any) -> Request:
        for name, off in _ABSENT_SAMPLERS.items():
            if (self.model_extra or {}).get(name, off[0]) not in off:
                raise InputError(
                    f"{name} is not supported: use temperature, top_k, top_p, min_p or a penalty"
                )
        given = {name: getattr(self, name) for name in Sampling.__annotations__ if name != "logprobs"}
        given = {name: value for name, value in given.items() if value is not None}
        fields.setdefault("reasoning_budget", None if self.reasoning_budget < 0 else self.reasoning_budget)
        return Request(
            sampling=replace(defaults, **given, logprobs=logprobs),
            max_tokens=None if self.max_tokens < 0 else self.max_tokens,
            stop=self.stop,
            ignore_eos=self.ignore_eos,
            cache_prompt=self.cache_prompt,
            **fields,
        )


class FormatForm(Form):
    """`response_format`. Responses and Messages lay the same fields out flat."""

    type: str = "text"
    name: str = "response"
    schema_: Schema | None = Field(None, alias="schema")
    json_schema: "FormatForm | None" = None

    def fields(self) -> dict[str, Any]:
        if self.type == "text":
            return {}
        if self.type not in ("json_object", "json_schema"):
            raise InputError(f"the format must be text, json_object or json_schema, not {self.type[:100]!r}")
        inner = self.json_schema or self
        if inner.schema_ is None and self.type == "json_schema":
            raise InputError("a format of type json_schema needs a schema")
        return {
            "schema": {"type": "object"} if inner.schema_ is None else inner.schema_,
            "schema_name": inner.name,
        }


def choices_of(request: Request, count: int) -> list[Request]:
    """A seed would make every choice the same, so each gets the next."""
    seed = request.sampling.seed
    if seed is None or seed == -1:
        return [request] * count
    return [replace(request, sampling=replace(request.sampling, seed=seed + i)) for i in range(count)]


def logprob_json(entry: Logprob, top: bool = True) -> dict[str, Any]:
    token = {"token": entry.piece.decode(errors="replace"), "bytes": list(entry.piece), "id": entry.token}
    token["logprob"] = max(entry.logprob, -9999.0)  # JSON has no infinity
    return token | ({"top_logprobs": [logprob_json(other, False) for other in entry.top]} if top else {})


def timings_json(done: Done) -> dict[str, Any]:
    return {
        "cache_n": done.cached_tokens,
        "prompt_n": done.prompt_tokens - done.cached_tokens,
        "prompt_ms": 1000 * done.prompt_seconds,
        "prompt_per_token_ms": 1000 / done.prompt_speed if done.prompt_speed else 0.0,
        "prompt_per_second": done.prompt_speed,
        "predicted_n": done.output_tokens,
        "predicted_ms": 1000 * done.output_seconds,
        "predicted_per_token_ms": 1000 / done.output_speed if done.output_speed else 0.0,
        "predicted_per_second": done.output_speed,
    }


def left_out(kind: str) -> str:
    """Stands for a picture in a tool's result. A refusal would leave an agent stuck on its history."""
    return f"[Content of type {kind} was left out: this model reads only text.]"


@lru_cache(maxsize=64)
def skip_tool(kind: str) -> None:
    """Said once for each kind, since agents offer the same tools in every request."""
    log.warning("Tools of type %.80r run on their vendor's servers, so the model is not offered them", kind)
