"""Assertions on the prompt itself, since a right answer can hide a message that was dropped."""

import re

import pytest

from halfbyte.chat.turn import Chat
from halfbyte.engine.job import Sampling
from halfbyte.formats.checkpoint import open_checkpoint
from halfbyte.server.dialects.anthropic import MessagesForm
from halfbyte.server.dialects.chat import ChatForm
from halfbyte.server.dialects.responses_input import ResponsesForm
from tests.server.clients import CITY, Messages
from tests.server.running import user


@pytest.fixture(scope="module")
def prompt(toy_gguf):
    chat = Chat(open_checkpoint(toy_gguf).vocabulary(), "gpt-oss", 201088, 131072)

    def render(kind, **body):
        form = kind.read(body)
        more = (form.input, form.offers(form.input)) if kind is ResponsesForm else ()
        return chat.tokenizer.decode(chat.render(form.chat(Sampling(), *more)).tokens)

    return render


def said(role, text):
    return {"role": role, "content": text}


def test_every_instruction_reaches_the_prompt_in_its_place(prompt):
    rest = [user("U1"), said("system", "S3"), said("assistant", "A1"), user("U2")]
    rest.append(said("system", [{"type": "text", "text": "S4"}]))
    for text in (
        prompt(ChatForm, messages=[said("system", "S1"), said("developer", "S2"), *rest]),
        prompt(ResponsesForm, instructions="S1", input=[said("developer", "S2"), *rest]),
        prompt(MessagesForm, system=[{"type": "text", "text": text} for text in ("S1", "S2")], messages=rest),
    ):
        assert re.findall(r"[SUA]\d", text) == ["S1", "S2", "U1", "S3", "A1", "U2", "S4"]
        assert text.endswith("<|start|>developer<|message|>S4<|end|><|start|>assistant")


def test_the_identity_can_be_replaced(prompt):
    text = prompt(ChatForm, messages=[user("Hi")], chat_template_kwargs={"model_identity": "You are Ada."})
    assert text.startswith("<|start|>system<|message|>You are Ada.\nKnowledge cutoff")


def test_claude_codes_billing_line_stays_out(prompt):
    system = [{"type": "text", "text": text} for text in ("x-anthropic-billing-header: cch=1;", "Be brief.")]
    plain = prompt(MessagesForm, system="Be brief.", messages=[user("Hi")])
    assert prompt(MessagesForm, system=system, messages=[user("Hi")]) == plain


def test_a_picture_in_a_result_is_named_and_does_not_end_the_conversation(prompt):
    call = said("assistant", [{"type": "tool_use", "id": "1", "name": "read", "input": {}}])
    picture = {"type": "image", "source": {"type": "base64", "data": "AAAA"}}
    result = user([{"type": "tool_result", "tool_use_id": "1", "content": [picture]}])
    assert "type image was left out" in prompt(MessagesForm, messages=[user("Hi"), call, result])


def test_codexs_tool_search_declares_tools_in_its_result(prompt):
    search = {"type": "tool_search", "execution": "client", "parameters": CITY}
    found = {"type": "namespace", "name": "maps", "tools": [{"type": "function", "name": "look"}]}
    call = {"type": "tool_search_call", "call_id": "1", "arguments": {"city": "Oslo"}}
    result = {"type": "tool_search_output", "call_id": "1", "tools": [found]}
    before = prompt(ResponsesForm, input=[user("Hi")], tools=[search])
    after = prompt(ResponsesForm, input=[user("Hi"), call, result], tools=[search])
    assert after.startswith(before)
    assert "type maps__look = " in after


def test_a_deferred_tool_keeps_the_cached_prefix(toy):
    def tool(name, **more):
        return {"name": name, "input_schema": {"type": "object", "properties": {}}, **more}

    tools, messages = [tool("Read"), tool("ToolSearch")], [user("Find a tool.")]
    first = toy.post(
        "/v1/messages", messages=messages, tools=tools, tool_choice={"type": "tool", "name": "ToolSearch"}
    )
    reference = {"type": "tool_reference", "tool_name": "Late"}
    result = {"type": "tool_result", "tool_use_id": first["content"][-1]["id"], "content": [reference]}
    messages += [said("assistant", first["content"]), user([result])]
    tools.insert(1, tool("Late", defer_loading=True))
    second = toy.post(
        "/v1/messages", messages=messages, tools=tools, tool_choice={"type": "tool", "name": "Late"}
    )
    assert second["content"][-1]["name"] == "Late"
    before = first["usage"]["input_tokens"] + first["usage"]["cache_read_input_tokens"]
    assert second["usage"]["cache_read_input_tokens"] >= before


def test_count_tokens_is_what_a_request_uses(toy):
    counted = toy.anthropic.messages.count_tokens(model="claude", messages=[user("Hi")]).input_tokens
    assert counted == Messages(toy, False).ask("Hi", limit=1).prompt_tokens


def test_anthropic_reports_the_stop_sequence_and_continues_a_prefill(toy):
    messages = [user("Count."), said("assistant", "1 2 3")]
    reply = toy.anthropic.messages.create(
        model="toy", messages=messages, max_tokens=99, stop_sequences=[" 6"]
    )
    assert (reply.content[0].text, reply.stop_reason, reply.stop_sequence) == (" 4 5", "stop_sequence", " 6")
