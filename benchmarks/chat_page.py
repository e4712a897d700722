"""How smooth the chat page stays while a long answer streams in from a scripted server.

    python -m benchmarks.chat_page [--tokens 10000] [--speed 500]

It needs Chromium on PATH. "Busy" is the share of the time that the page's main thread works.
"""

import argparse
import time

import numpy as np
from playwright.sync_api import Browser

from tests.web.browser import chromium, send
from tests.web.scripted import Scripted, long_answer, pieces

KINDS = ("mixed", "code", "list", "table", "paragraph")
# Resolves to the milliseconds between frames, from now until just after the answer ends.
FRAMES = """() => new Promise((resolve) => {
    const answer = document.querySelector(".answer"), gaps = [];
    let last = performance.now(), left = 5;
    requestAnimationFrame(function frame() {
        const now = performance.now();
        gaps.push(now - last);
        last = now;
        if (answer.ariaBusy === "false" && !left--) resolve(gaps);
        else requestAnimationFrame(frame);
    });
})"""


def measure(browser: Browser, kind: str, tokens: int, speed: float) -> str:
    with Scripted() as server, browser.new_context() as context:
        server.script, server.speed = pieces(long_answer(kind, tokens)), speed
        page = context.new_page()
        page.goto(server.url)
        profiler = context.new_cdp_session(page)
        profiler.send("Performance.enable")
        send(page, "Go on.").wait_for()
        start = time.perf_counter()
        gaps = np.array(page.evaluate(FRAMES))
        seconds = time.perf_counter() - start
        metrics = {row["name"]: row["value"] for row in profiler.send("Performance.getMetrics")["metrics"]}
    return (
        f"| {kind} | {len(gaps) / seconds:.0f} | {np.percentile(gaps, 99):.0f} ms | {gaps.max():.0f} ms "
        f"| {metrics['TaskDuration'] / seconds:.0%} |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=10_000)
    parser.add_argument("--speed", type=float, default=500, help="tokens a second")
    parser.add_argument("--kinds", nargs="+", choices=KINDS, default=KINDS)
    arguments = parser.parse_args()
    print(
        "| Answer | Frames a second | 99th percentile frame | Longest frame | Busy |\n|---|---|---|---|---|"
    )
    with chromium() as browser:
        for kind in arguments.kinds:
            print(measure(browser, kind, arguments.tokens, arguments.speed), flush=True)


if __name__ == "__main__":
    main()
