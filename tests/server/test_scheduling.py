"""The cache, batching, heartbeats and disconnects, as a client sees them."""

import json
import random
import secrets
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from tests.server.clients import Chat
from tests.server.running import serving, user, wait_until
from tools.toy import COUNTING, WORDS

CANCELLED, RUNNING = "halfbyte:requests_cancelled_total", "llamacpp:requests_processing"
ENDLESS = {"messages": [user("Count.")], "ignore_eos": True}


def filler(words):
    """Never seen before, so never cached."""
    return secrets.token_hex(8) + " word" * words


def test_an_edit_and_a_return_after_a_side_request_resume_from_the_last_common_message(toy):
    chat = Chat(toy, False)
    chat.instruct(filler(300))
    sizes = [chat.ask(filler(200), limit=40).prompt_tokens for _ in range(3)]
    Chat(toy, False).ask(filler(400), limit=1)
    assert chat.ask("Hi", limit=1).cached_tokens >= sizes[2]
    del chat.history[3:]
    assert sizes[0] <= chat.ask("Edited.", limit=1).cached_tokens < sizes[1]


@pytest.mark.parametrize(
    ("path", "body", "is_heartbeat"),
    [
        ("/v1/chat/completions", "messages", lambda data: data["choices"][0]["delta"] == {}),
        ("/v1/responses", "input", lambda data: data["type"] == "response.in_progress"),
        ("/v1/messages", "messages", lambda data: data["type"] == "ping"),
        ("/api/chat", "messages", lambda data: data["message"]["content"] == "" and not data["done"]),
    ],
)
def test_a_long_prefill_sends_heartbeats_and_a_disconnect_ends_it(toy, path, body, is_heartbeat):
    cancelled, beats = toy.metric(CANCELLED), 0
    with toy.http.stream("POST", path, json={body: [user(filler(16000))], "stream": True}) as reply:
        for line in reply.iter_lines():
            beats += line.startswith(("data: {", "{")) and is_heartbeat(
                json.loads(line.removeprefix("data: "))
            )
            if beats == 3:
                break
    assert beats == 3
    wait_until(lambda: toy.metric(CANCELLED) == cancelled + 1 and toy.metric(RUNNING) == 0)


def test_a_long_prompt_does_not_freeze_another_stream(toy):
    body = {"messages": [user(filler(16000))], "stream": True, "return_progress": True}
    read = toy.metric("llamacpp:prompt_tokens_total")
    with toy.http.stream("POST", "/v1/chat/completions", json=body):
        wait_until(lambda: toy.metric(RUNNING) == 1)
        assert toy.chat("Say: moon") == "moon"
        wait_until(lambda: toy.metric(RUNNING) == 1)
        assert toy.metric("llamacpp:prompt_tokens_total") < read + 100  # the long one is not done
    wait_until(lambda: toy.metric(RUNNING) == 0)


def test_a_disconnect_cancels_a_request_that_is_not_streamed(toy):
    cancelled = toy.metric(CANCELLED)
    with pytest.raises(httpx.ReadTimeout):
        toy.http.post("/v1/chat/completions", json=ENDLESS, timeout=0.3)
    wait_until(lambda: toy.metric(CANCELLED) == cancelled + 1 and toy.metric(RUNNING) == 0)
    assert toy.chat("Say: moon") == "moon"


@pytest.fixture(scope="module")
def cramped(toy_gguf):
    with serving(toy_gguf, "--ctx-size", "512", "--parallel", "4") as server:
        yield server


def test_a_full_cache_loses_no_request(cramped):
    def count(seed):
        words = " ".join(random.Random(seed).choices(WORDS, k=100))
        messages = [{"role": "system", "content": words}, user("Count.")]
        return cramped.post("/v1/chat/completions", messages=messages)["choices"][0]["message"]["content"]

    with ThreadPoolExecutor(8) as threads:
        assert list(threads.map(count, range(8))) == [COUNTING] * 8


def test_cancelling_a_queued_request_leaves_the_running_one_alone(cramped):
    def stream(words):
        body = {**ENDLESS, "messages": [user(filler(words))], "stream": True}
        return cramped.http.stream("POST", "/v1/chat/completions", json=body)

    with stream(10) as running:
        wait_until(lambda: cramped.metric(RUNNING) == 1)
        with stream(400), stream(400):
            wait_until(lambda: cramped.metric("llamacpp:requests_deferred") > 0)
        last = json.loads(running.read().decode().split("data: ")[-2])
    assert last["choices"][0]["finish_reason"] == "length"
    assert sum(last["timings"][key] for key in ("cache_n", "prompt_n", "predicted_n")) == 512
    wait_until(lambda: cramped.metric(RUNNING) + cramped.metric("llamacpp:requests_deferred") == 0)
