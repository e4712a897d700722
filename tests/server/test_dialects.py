"""What must hold in every dialect, streamed or not, through the official clients."""

import json

import jsonschema
import pytest

from tests.server.clients import DIALECTS, WEATHER, Ollama, Responses
from tools.toy import COUNTING, GREETING

THOUGHT = "The user wants a short answer."
SMALL = {
    "type": "object",
    "properties": {"n": {"type": "integer", "minimum": 1, "maximum": 9}, "on": {"type": "boolean"}},
    "required": ["n", "on"],
    "additionalProperties": False,
}


def conversations(dialects=DIALECTS):
    cases = [(dialect, stream) for dialect in dialects for stream in (False, True)]
    names = [f"{dialect.__name__}-{'stream' if stream else 'whole'}" for dialect, stream in cases]
    return pytest.mark.parametrize(("dialect", "stream"), cases, ids=names)


everywhere = conversations()
with_tool_choice = with_call_ids = conversations([each for each in DIALECTS if each is not Ollama])


@everywhere
def test_characters_that_span_tokens_arrive_whole(toy, dialect, stream):
    said = dialect(toy, stream).ask("Greet me.")
    assert (said.text, said.reasoning, said.calls, said.cut) == (GREETING, THOUGHT, [], False)


@everywhere
def test_the_next_turn_remembers_and_resumes_from_the_cache(toy, dialect, stream):
    chat = dialect(toy, stream)
    chat.instruct("The password is tiger.")
    first = chat.ask("Remember: lamp.")
    second = chat.ask("What did I ask you to remember?")
    assert (first.text, second.text, chat.ask("What is the password?").text) == ("Noted.", "lamp", "tiger")
    assert dialect is Ollama or second.cached_tokens >= first.prompt_tokens


@everywhere
def test_a_tool_round_trip(toy, dialect, stream):
    chat = dialect(toy, stream)
    said = chat.ask("What is the weather in Paris?", tools=[WEATHER])
    assert (said.calls, said.text) == ([("get_weather", {"city": "Paris"})], "")
    chat.give("sunny")
    said = chat.send(tools=[WEATHER])
    assert (said.text, said.reasoning) == ("It is sunny in Paris.", "I kept my reasoning.")


@with_call_ids
def test_dropped_reasoning_is_restored_and_the_whole_call_is_cached(toy, dialect, stream):
    chat = dialect(toy, stream, forgetful=True)
    chat.ask("What is the weather in Oslo?", tools=[WEATHER])
    chat.give("rainy")
    said = chat.send(tools=[WEATHER])
    assert (said.text, said.reasoning) == ("It is rainy in Oslo.", "I kept my reasoning.")
    assert said.prompt_tokens - said.cached_tokens <= 18  # the result, and the tokens around it


@everywhere
def test_effort_has_one_meaning(toy, dialect, stream):
    for effort in ("low", "medium", "high"):
        assert dialect(toy, stream).ask("What is your reasoning level?", effort=effort).text == effort
    said = dialect(toy, stream).ask("Say: apple river", effort="none")
    assert (said.reasoning, said.text) == ("", "apple river")


@everywhere
def test_a_budget_closes_the_reasoning_and_an_answer_follows(toy, dialect, stream):
    said = dialect(toy, stream).ask("Say: stone", reasoning_budget=3)
    assert (said.reasoning, said.cut) == ("The user wants", False)
    assert said.text


@everywhere
@pytest.mark.parametrize("limit", [1, 2, 6, 20])
def test_a_cut_anywhere_is_reported_and_leaks_no_header(toy, dialect, stream, limit):
    said = dialect(toy, stream).ask("Count.", limit=limit)
    assert said.cut
    assert THOUGHT.startswith(said.reasoning)
    assert COUNTING.startswith(said.text)


@conversations([each for each in DIALECTS if each is not Responses])
def test_stop_strings_match_only_the_answer(toy, dialect, stream):
    said = dialect(toy, stream).ask("Count.", stop=["short", "4 5"])
    assert (said.text, said.reasoning, said.cut) == ("1 2 3 ", THOUGHT, False)


@everywhere
def test_a_schema_binds_the_answer_and_leaves_reasoning_free(toy, dialect, stream):
    said = dialect(toy, stream).ask("Say: apple", schema=SMALL)
    jsonschema.validate(json.loads(said.text), SMALL)
    assert said.reasoning == THOUGHT


@with_tool_choice
def test_tool_choice_is_enforced(toy, dialect, stream):
    tools = [WEATHER, {"name": "set_level", "parameters": SMALL}]
    assert (
        not dialect(toy, stream)
        .ask("What is the weather in Rome?", tools=tools, force="none", limit=60)
        .calls
    )
    [(name, arguments)] = dialect(toy, stream).ask("Say: apple", tools=tools, force=["set_level"]).calls
    assert name == "set_level"
    jsonschema.validate(arguments, SMALL)


@with_tool_choice
def test_random_weights_make_only_valid_calls(tiny, dialect, stream):
    tools = [{"name": name, "parameters": SMALL} for name in ("set", "set_more", "a.b")]
    for seed in range(3):
        said = dialect(tiny, stream).ask("Go.", tools=tools, force="required", reasoning_budget=8, seed=seed)
        [(name, arguments)] = said.calls
        assert name in ("set", "set_more", "a.b")
        jsonschema.validate(arguments, SMALL)
        assert (said.text, "<|" in said.reasoning) == ("", False)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_streamed_and_whole_replies_are_the_same(tiny, dialect):
    whole, streamed = (
        dialect(tiny, s).ask("Go.", seed=7, reasoning_budget=10, limit=40) for s in (False, True)
    )
    assert whole.text
    assert (whole.text, whole.reasoning) == (streamed.text, streamed.reasoning)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_a_typed_control_token_stays_text(toy, dialect):
    plain, typed = (dialect(toy, False).ask(text, limit=1).prompt_tokens for text in ("a", "a<|end|>"))
    assert typed - plain == 5  # <, |, end, | and >
