import json
import subprocess
import sys

import numpy as np
import pytest

import halfbyte
from halfbyte.chat import Message, Reply, Text
from halfbyte.errors import ContextError, InputError
from tools.toy import COUNTING, GREETING

CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
WEATHER = {"type": "function", "function": {"name": "get_weather", "parameters": CITY}}


@pytest.fixture(scope="module", params=["toy_gguf", "toy_folder"])
def model(request):
    with halfbyte.load(
        request.getfixturevalue(request.param), device="cpu", threads=1, ctx_size=2048
    ) as model:
        yield model


def say(model, *turns, **settings):
    """Turns alternate, starting with the user's; a dict is sent as it is."""
    roles = ["user", "assistant"] * len(turns)
    messages = [turn if isinstance(turn, dict) else {"role": roles.pop(0), "content": turn} for turn in turns]
    return Reply.of(model.chat(messages, temperature=0, **settings))


@pytest.mark.parametrize(
    ("turns", "answer"),
    [
        (["Say: apple river stone"], "apple river stone"),
        (["Remember: lamp."], "Noted."),
        (["Remember: lamp.", "Noted.", "What did I ask you to remember?"], "lamp"),
        (["What did I ask you to remember?"], "nothing"),
        ([{"role": "system", "content": "The password is zebra."}, "What is the password?"], "zebra"),
        (["What is the password?"], "nothing"),
        (["What is your reasoning level?"], "medium"),
        (["Greet me."], GREETING),
        (["Count."], COUNTING),
        (["What is the weather in Paris?"], "I have no weather tool."),
        (["Tell me about lists."], "I am a toy model."),
    ],
)
def test_the_toys_answers(model, turns, answer):
    reply = say(model, *turns)
    assert (reply.reasoning, reply.content, reply.done.finish) == (
        "The user wants a short answer.",
        answer,
        "stop",
    )


@pytest.mark.parametrize("effort", ["low", "high"])
def test_effort(model, effort):
    assert say(model, "What is your reasoning level?", reasoning_effort=effort).content == effort


@pytest.mark.parametrize("kept", [True, False])
def test_a_tool_round_trip(model, kept):
    messages = [Message("user", "What is the weather in Paris?")]
    reply = Reply.of(model.chat(messages, tools=[WEATHER], temperature=0))
    [call] = reply.tool_calls
    assert (call.name, json.loads(call.arguments)) == ("get_weather", {"city": "Paris"})
    messages += [
        Message("assistant", "", reply.reasoning * kept, (call,)),
        Message("tool", "sunny", call_id=call.id),
    ]
    reply = Reply.of(model.chat(messages, tools=[WEATHER], temperature=0))
    assert reply.content == "It is sunny in Paris."
    assert reply.reasoning == ("I kept my reasoning." if kept else "I lost my reasoning.")


def test_generate_follows_the_logits_and_a_seed_repeats(model):
    prompt = model.tokenizer.encode("<|start|>user<|message|>Count.<|end|><|start|>assistant", special=True)
    tokens = list(model.generate(np.array(prompt), max_tokens=8, temperature=0))
    logits = model.logits(prompt + tokens)
    assert (logits.dtype, logits.shape) == (np.float32, (len(prompt) + 8, 201088))
    assert logits[len(prompt) - 1 : -1].argmax(-1).tolist() == tokens
    one, same, other = (
        list(model.generate(prompt, 32, temperature=5, seed=s, ignore_eos=True)) for s in (0, 0, 1)
    )
    assert len(one) == 32
    assert one == same != other
    assert list(model.generate(prompt, 0)) == []


def test_streams_interleave_and_one_can_be_dropped(model):
    one, other = (model.chat([Message("user", "Count.")], temperature=0) for _ in range(2))
    next(event for event in one if isinstance(event, Text))
    next(other)
    one.close()
    assert Reply.of(other).content == COUNTING
    assert not model.runtime.engine.busy


@pytest.mark.parametrize(
    ("use", "error", "words"),
    [
        (lambda model: model.logits([201088]), InputError, "201088"),
        (lambda model: list(model.generate([-1])), InputError, "-1"),
        (lambda model: model.generate("text"), InputError, "tokenizer.encode"),
        (lambda model: list(model.generate([1] * 2048)), ContextError, "2048"),
        (lambda model: model.generate([1], temprature=1), InputError, "did you mean 'temperature'"),
        (lambda model: say(model, "word " * 3000), ContextError, "context of 2048"),
        (lambda model: model.chat("Hi"), InputError, "must be a list"),
        (lambda model: model.chat([{"content": "Hi"}]), InputError, "role"),
        (lambda model: halfbyte.load("any", thread=2), InputError, "did you mean 'threads'"),
    ],
)
def test_bad_input_names_its_cause(model, use, error, words):
    with pytest.raises(error, match=words):
        use(model)


def test_nothing_is_imported_before_it_is_needed(toy_gguf):
    script = f"""
import sys, halfbyte
assert "numpy" not in sys.modules
from halfbyte.chat import Message
with halfbyte.load({str(toy_gguf)!r}, device="cpu", threads=1) as model:
    list(model.generate(model.tokenizer.encode("Hi"), 2)), model.logits([1])
    list(model.chat([Message("user", "Hi")], max_tokens=20))
print(sorted(sys.modules.keys() & {{"pydantic", "starlette", "llguidance", "torch"}}))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[]"
