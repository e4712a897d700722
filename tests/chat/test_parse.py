"""model_outputs.jsonl holds awkward outputs, model-written and model-labelled from public reports.

An output with no terminator stands for a cut at the token limit. `evidence` says whether the report
showed that shape, described it, or left it to be inferred.
"""

import json
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from halfbyte.chat import Tool
from halfbyte.chat.stops import Stops
from tests.chat.driver import ask, play

CASES = list(map(json.loads, Path(__file__).with_name("model_outputs.jsonl").read_bytes().splitlines()))
quick = settings(max_examples=300, deadline=None, derandomize=True)


def parsed(arguments):
    try:
        return json.loads(arguments)
    except ValueError:
        return arguments


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["id"])
def test_reported_outputs(harmony, case):
    request = ask(tools=[Tool(name) for name in case["tools"]], stop=case.get("stop", ()))
    reply = play(harmony, request, case["output"])
    assert case["expect"] == {
        "reasoning": reply.reasoning,
        "content": reply.content,
        "tool_calls": [{"name": call.name, "arguments": parsed(call.arguments)} for call in reply.tool_calls],
        "finish": reply.done.finish,
    }


def test_no_output_raises_leaks_a_control_token_or_invents_a_tool(harmony):
    words = [
        *harmony.tokenizer.special,
        "assistant",
        "analysis",
        "final",
        "commentary",
        " to=",
        "functions.f",
        "{",
    ]
    pieces = st.sampled_from(words).map(lambda word: harmony.tokenizer.encode(word, special=True))

    @quick
    @given(st.lists(pieces | st.tuples(st.integers(0, 255) | st.integers(200019, 201087)), min_size=1))
    def check(parts):
        reply = play(harmony, ask(tools=[Tool("f")]), [token for part in parts for token in part])
        assert b"<|" not in (reply.content + reply.reasoning).encode()
        assert {call.name for call in reply.tool_calls} <= {"f"}

    check()


def test_a_cut_call_is_not_reported(harmony):
    reply = play(harmony, ask(tools=[Tool("f")]), '<|channel|>commentary to=functions.f<|message|>{"a":{}')
    assert (reply.tool_calls, reply.content, reply.done.finish) == ((), "", "length")


def test_half_a_character_does_not_spoil_the_next_message(harmony):
    encode = harmony.tokenizer.encode
    tokens = [*encode("<|channel|>analysis<|message|>", True), harmony.tokenizer.ranks[b"\xe2"]]
    reply = play(harmony, ask(), tokens + encode("<|end|><|channel|>final<|message|>é<|return|>", True))
    assert (reply.reasoning, reply.content) == ("\ufffd", "é")


@quick
@given(st.lists(st.text("abc", max_size=4)), st.lists(st.text("abc", min_size=1, max_size=4), max_size=3))
def test_stop_strings_do_not_depend_on_how_the_text_is_cut(pieces, words):
    text, stops, sent = "".join(pieces), Stops(words), ""
    for piece in pieces:
        sent += "" if stops.matched else stops.add(piece)
    ends = [(end, end - len(w)) for end in range(len(text) + 1) for w in words if text[:end].endswith(w)]
    assert sent + stops.flush() == (text[: min(ends)[1]] if ends else text)
