"""What the server costs over the engine alone, and how it compares with llama-server.

    python -m benchmarks.server_overhead MODEL.gguf [--peer FOLDER] [--parts dialects streams turn]

Times are a client's, from sending a request to the end of its stream, with the prompt already cached.
Speculation is off. FOLDER holds llama-server.
"""

import argparse
import statistics
import time
from collections import defaultdict
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import psutil

import halfbyte
from benchmarks.servers import HALFBYTE, client, serving
from halfbyte.chat import Message, Request
from halfbyte.engine.job import Job, Sampling

STREAMS = 8
FLAGS = ("-c", 16384, "-np", STREAMS)  # each server samples by its own defaults
RECORD = {
    "name": {"type": "string", "maxLength": 40},
    "age": {"type": "integer"},
    "kind": {"enum": ["a", "b"]},
}
SCHEMAS = {
    "schema: long text": {"type": "string", "minLength": 2000},
    "schema: records": {
        "type": "array",
        "minItems": 100,
        "items": {"type": "object", "properties": RECORD, "required": list(RECORD)},
    },
}

Runs = dict[str, Callable[[], int]]  # each returns the tokens that it generated


def conversation(number: int) -> list[dict[str, str]]:
    """It ends inside the answer, so every token is one step and none is a header's."""
    return [{"role": "user", "content": f"Tell story {number}."}, {"role": "assistant", "content": "Once"}]


def stream(url: str, body: dict, tokens: int) -> int:
    with client.stream("POST", url, json={"stream": True, "model": "any", **body}) as reply:
        reply.raise_for_status()
        text = "".join(reply.iter_text())
    assert any(cut in text for cut in ('"length"', '"max_tokens"', '"incomplete"', '"limit"')), text[-500:]
    return tokens


def server_runs(url: str, tokens: int, parts: list[str], is_peer: bool) -> Runs:
    limits = {"max_tokens": tokens, "ignore_eos": True, "seed": 0}
    messages, prompt = conversation(0), {"prompt": "Once upon a time"}
    requests = {
        "/completion": ("/completion", prompt | limits),
        "/v1/completions": ("/v1/completions", prompt | limits),
        "/v1/chat/completions": ("/v1/chat/completions", {"messages": messages} | limits),
        "/v1/responses": ("/v1/responses", {"input": messages} | limits),
        "/v1/messages": ("/v1/messages", {"messages": messages} | limits),
        "/api/chat": ("/api/chat", {"messages": messages, "options": limits}),
    }
    for name, schema in SCHEMAS.items():
        requests[name] = "/completion", prompt | limits | {"json_schema": schema}
    # Random weights break llama-server's chat parser, so it gets plain completions.
    names = ["/completion"] if is_peer else list(requests)
    runs: Runs = {name: partial(stream, url + requests[name][0], requests[name][1], tokens) for name in names}

    def one_of_many(number: int) -> int:
        body = {"prompt": f"{number} once upon"} if is_peer else {"messages": conversation(number)}
        path = "/completion" if is_peer else "/v1/chat/completions"
        return stream(url + path, body | limits | {"seed": number}, tokens)

    def many() -> int:
        with ThreadPoolExecutor(STREAMS) as threads:
            return sum(threads.map(one_of_many, range(STREAMS)))

    return (runs if "dialects" in parts else {}) | (
        {f"{STREAMS} streams": many} if "streams" in parts else {}
    )


def engine_runs(model: halfbyte.Model, tokens: int, parts: list[str]) -> Runs:
    def generate(count: int) -> int:
        engine, generated = model.runtime.engine, 0
        for number, prompt in enumerate(prompts[:count]):
            engine.submit(Job(prompt, Sampling(seed=number), tokens, boundaries=[len(prompt)]))
        while engine.busy:
            generated += sum(update.sampled is not None for update in engine.step())
        return generated

    requests = (Request([Message(**turn) for turn in conversation(number)]) for number in range(STREAMS))
    prompts = [model.turns.render(request).tokens for request in requests]
    counts = {"dialects": ("1 stream", 1), "streams": (f"{STREAMS} streams", STREAMS)}
    return {name: partial(generate, count) for part, (name, count) in counts.items() if part in parts}


def measure(runs: Runs, warm_ups: Runs, rounds: int, speeds: dict[str, list[float]]) -> None:
    """Takes turns, so that a machine whose speed drifts treats all alike."""
    for run in warm_ups.values():
        run()
    for _ in range(rounds):
        for name, run in runs.items():
            started = time.perf_counter()
            speeds[name].append(run() / (time.perf_counter() - started))


def labelled(label: str, runs: Runs) -> Runs:
    return {f"{label} {name}": run for name, run in runs.items()}


def next_turn(url: str, label: str, rounds: int) -> None:
    """How long a cached conversation of 8,000 tokens waits, beyond the time of its new tokens."""
    messages = []
    for number in range(40):
        text = " ".join(f"item {number * 50 + i}" for i in range(27))
        messages += [{"role": "user", "content": text}, {"role": "assistant", "content": text}]
    for turn in range(rounds + 1):
        messages.append({"role": "user", "content": f"Thanks. What does item {turn} say, in a sentence?"})
        started = time.perf_counter()
        reply = client.post(f"{url}/v1/chat/completions", json={"messages": messages, "max_tokens": 1})
        waited, timings = 1000 * (time.perf_counter() - started), reply.raise_for_status().json()["timings"]
        messages.append({"role": "assistant", "content": "It names a number."})
        print(
            f"{label}: first token in {waited:.0f} ms with {timings['cache_n']} tokens cached; "
            f"{timings['prompt_n']} new tokens took {timings['prompt_ms']:.0f} ms, "
            f"and the rest {waited - timings['prompt_ms']:.1f} ms",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--parts", nargs="+", choices=["dialects", "streams", "turn"])
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    parts, speeds = given.parts or ["dialects", "streams", "turn"], defaultdict[str, list[float]](list)
    load = partial(halfbyte.load, given.model, ctx_size=16384, parallel=STREAMS, speculate=False)

    def runs_of(url: str | None, model: halfbyte.Model | None, tokens: int, label: str) -> Runs:
        own = labelled("engine", engine_runs(model, tokens, parts)) if model else {}
        return own | (labelled(label, server_runs(url, tokens, parts, label != "halfbyte")) if url else {})

    def time_all(url: str | None, model: halfbyte.Model | None, label: str = "halfbyte") -> None:
        measure(runs_of(url, model, given.tokens, label), runs_of(url, model, 2, label), given.rounds, speeds)
        if url and "turn" in parts:
            next_turn(url, label, given.rounds)

    needs_engine = parts != ["turn"]
    both_fit = 2 * given.model.stat().st_size + (4 << 30) < psutil.virtual_memory().available
    if needs_engine and not both_fit:
        with load() as model:
            time_all(None, model)
    with serving([*HALFBYTE, "serve"], given.model, *FLAGS, "--speculate", "off") as server:
        if needs_engine and both_fit:
            with load() as model:
                time_all(server.url, model)
        else:
            time_all(server.url, None)
    if needs_engine and not both_fit:  # again, since the machine may have changed its pace
        with load() as model:
            time_all(None, model)
    if given.peer:
        threads = psutil.cpu_count(logical=False)
        with serving([given.peer / "llama-server"], given.model, *FLAGS, "-kvu", "-t", threads) as server:
            time_all(server.url, None, "llama-server")

    for name, samples in speeds.items():
        engine = speeds[f"engine {STREAMS} streams" if name.endswith("streams") else "engine 1 stream"]
        if len(engine) == len(samples):  # taken in turns, so each is set against its own round
            share = statistics.median(ours / alone for ours, alone in zip(samples, engine, strict=True))
        else:
            share = statistics.median(samples) / statistics.median(engine)
        spread = f"{min(samples):.1f} to {max(samples):.1f}"
        print(f"{name:36} {statistics.median(samples):7.1f} tokens/s ({spread}), {share:6.1%} of the engine")


if __name__ == "__main__":
    main()
