import json
import math

import openai
import pytest

from tests.server.clients import CITY, WEATHER
from tests.server.running import user

TOOLS = [{"type": "function", "function": WEATHER}]


def events(server, path, **body):
    lines = server.http.post(path, json=body | {"stream": True}).text.splitlines()
    return [json.loads(line[6:]) for line in lines if line.startswith("data: {")]


def test_models(toy):
    assert [model.id for model in toy.openai.models.list()] == ["toy"]
    assert toy.openai.models.retrieve("toy").max_model_len == 16384
    assert [model.id for model in toy.anthropic.models.list()] == ["toy"]
    assert toy.http.get("/v1/models").json()["models"][0]["context_window"] == 16384


@pytest.mark.parametrize(
    ("fields", "level"),
    [
        ({"reasoning_effort": "minimal"}, "low"),
        ({"reasoning_effort": "xhigh"}, "high"),
        ({"reasoning": {"effort": "max"}}, "high"),
        ({"chat_template_kwargs": {"reasoning_effort": "high"}}, "high"),
        ({"model": "toy:high"}, "high"),
        ({}, "medium"),
    ],
)
def test_every_spelling_of_effort(toy, fields, level):
    assert toy.chat("What is your reasoning level?", **fields) == level


def test_a_call_that_the_server_never_made_has_no_reasoning_to_restore(toy):
    call = {"id": "x", "function": {"name": "get_weather", "arguments": '{"city":"Rome"}'}}
    messages = [user("What is the weather in Rome?"), {"role": "assistant", "tool_calls": [call]}]
    messages.append({"role": "tool", "tool_call_id": "x", "content": "windy"})
    reply = toy.post("/v1/chat/completions", messages=messages, tools=TOOLS)
    assert reply["choices"][0]["message"]["reasoning"] == "I lost my reasoning."


def test_a_tool_that_was_not_offered_is_never_called(toy):
    assert toy.chat("What is the weather in Rome?") == "I have no weather tool."


def test_logprobs_cover_the_answer(toy):
    reply = toy.openai.chat.completions.create(
        model="toy", messages=[user("Greet me.")], logprobs=True, top_logprobs=2
    )
    entries = reply.choices[0].logprobs.content
    assert (
        bytes(byte for entry in entries for byte in entry.bytes).decode() == reply.choices[0].message.content
    )
    assert all(entry.logprob == entry.top_logprobs[0].logprob > math.log(0.5) for entry in entries)


def test_several_choices_differ_and_stream_under_their_index(tiny):
    body = {"messages": [user("Go.")], "n": 2, "seed": 1, "max_tokens": 12, "reasoning_effort": "none"}
    whole = tiny.post("/v1/chat/completions", **body)
    texts = ["", ""]
    for chunk in events(tiny, "/v1/chat/completions", **body):
        texts[chunk["choices"][0]["index"]] += chunk["choices"][0]["delta"].get("content", "")
    assert texts == [choice["message"]["content"] for choice in whole["choices"]]
    assert texts[0] != texts[1]
    assert whole["usage"]["completion_tokens"] == 24


def test_completions_take_text_or_ids_or_several(toy):
    rendered = toy.post("/apply-template", messages=[user("Say: moon")])
    create = toy.openai.completions.create
    for prompt in (rendered["prompt"], rendered["tokens"], [rendered["tokens"], rendered["tokens"]]):
        texts = {choice.text for choice in create(model="toy", prompt=prompt).choices}
        assert [text.rpartition("<|message|>")[2] for text in texts] == ["moon"]
    chunks = create(model="toy", prompt=rendered["prompt"], stream=True, echo=True, max_tokens=2)
    assert "".join(chunk.choices[0].text for chunk in chunks) == rendered["prompt"] + "<|channel|>analysis"
    logprobs = create(model="toy", prompt=rendered["tokens"], logprobs=1, max_tokens=2).choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["<|channel|>", "analysis"], [0, 11])


def test_a_token_limit_past_the_context_is_clamped(toy):
    assert toy.chat("Say: moon", max_tokens=10**30) == "moon"


def test_previous_response_id(toy):
    create, tools = toy.openai.responses.create, [{"type": "function", **WEATHER}]
    first = create(model="toy", input="Remember: wolf.", tools=tools)
    second = create(
        model="toy", input="What is the weather in Seoul?", previous_response_id=first.id, tools=tools
    )
    toy.openai.responses.delete(first.id)
    result = {"type": "function_call_output", "call_id": second.output[-1].call_id, "output": "snowy"}
    third = create(model="toy", input=[result], previous_response_id=second.id, tools=tools)
    assert toy.openai.responses.retrieve(third.id).output_text == "It is snowy in Seoul."
    last = create(
        model="toy", input="What did I ask you to remember?", previous_response_id=third.id, store=False
    )
    assert last.output_text == "wolf"
    for gone in (first, last):
        with pytest.raises(openai.NotFoundError):
            create(model="toy", input="Hi", previous_response_id=gone.id)


def test_an_item_can_be_sent_by_reference(toy):
    first = toy.post("/v1/responses", input="Say: moon")
    counts = [
        toy.post("/v1/responses/input_tokens", input=[user("Say: moon"), item, user("Hi")])["input_tokens"]
        for item in (first["output"][-1], {"type": "item_reference", "id": first["output"][-1]["id"]})
    ]
    assert counts[0] == counts[1]


def test_namespaced_custom_and_hosted_tools(toy):
    look = {
        "type": "function",
        "name": "look",
        "parameters": {"properties": {"at": {"const": 1}}, "required": ["at"]},
    }
    grammar = {"type": "grammar", "syntax": "lark", "definition": 'start: "*** " ("a" | "b")'}
    tools = [
        {"type": "namespace", "name": "mcp__maps__", "description": "Maps.", "tools": [look]},
        {"type": "custom", "name": "apply_patch", "format": grammar},
        {
            "type": "custom",
            "name": "pin",
            "format": {"type": "grammar", "syntax": "regex", "definition": r"\d{4}"},
        },
        {"type": "web_search"},
    ]

    def call(name):
        stream = events(
            toy, "/v1/responses", input="Hi", tools=tools, tool_choice={"type": "function", "name": name}
        )
        return [event["item"] for event in stream if event["type"] == "response.output_item.done"][-1]

    made = call("look")
    assert (made["name"], made["namespace"], json.loads(made["arguments"])) == (
        "look",
        "mcp__maps__",
        {"at": 1},
    )
    made = call("apply_patch")
    assert (made["type"], made["input"] in ("*** a", "*** b")) == ("custom_tool_call", True)
    assert int(call("pin")["input"]) < 10000
    assert "'web_search' run on their vendor's servers" in toy.log


def test_an_overflow_in_the_form_that_each_client_knows(toy):
    long = "word " * 17000
    with pytest.raises(openai.BadRequestError) as caught:
        toy.openai.chat.completions.create(model="toy", messages=[user(long)], stream=True)
    error = caught.value
    assert (error.code, error.body["n_ctx"]) == ("context_length_exceeded", 16384)
    size = error.body["n_prompt_tokens"]
    assert f"{size} tokens" in error.message
    failed = events(toy, "/v1/responses", input=long)[-1]
    assert (failed["type"], failed["response"]["error"]["code"]) == (
        "response.failed",
        "context_length_exceeded",
    )
    reply = toy.http.post("/v1/messages", json={"messages": [user(long)], "stream": True})
    assert reply.status_code == 400
    assert reply.json()["error"]["message"] == f"prompt is too long: {size} tokens > 16384 maximum"
    reply = toy.http.post("/api/chat", json={"messages": [user(long)]})
    assert reply.status_code == 400
    assert f"{size} tokens, too many for a context of 16384" in reply.json()["error"]


def test_llama_servers_spellings_of_structured_output(toy):
    schema = CITY | {"properties": {"city": {"enum": ["Oslo"]}}, "additionalProperties": False}
    assert json.loads(toy.chat("Hi", response_format={"type": "json_object", "schema": schema})) == {
        "city": "Oslo"
    }
    assert toy.chat("Hi", grammar='root ::= "yes" | "no"') in ("yes", "no")
