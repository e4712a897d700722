"""halfbyte check"""

from contextlib import closing
from dataclasses import replace
from importlib import import_module
from typing import TYPE_CHECKING

from halfbyte.cli import flags, terminal
from halfbyte.errors import DeviceError
from halfbyte.options import Options

if TYPE_CHECKING:
    import numpy as np

    from halfbyte.backends.interface import Backend

CONTEXT = 1024
TIMED, REPEATS = [(512, 0), (0, 128)], 3  # tokens of prompt and of output
# The tokens in each step, for each of the card's sets of kernels. The first is longer than the window.
STEPS = {"prompt": [320], "small steps": [24, 8, 8], "single tokens": [1] * 24}
# Both sides round their activations, which can change a token's experts. A faulty kernel gives far more.
MOST_DIVERGENCE = 0.1
SHARED_OPTIONS = "ctx_size", "threads", "quantize", "ram", "hf_file", "offline"


@flags.command
@flags.model()
@flags.loading
def command(model: str, options: Options) -> None:
    """Test this computer's GPU against the CPU, and measure its speed.

    The output is meant for pasting into a report. granite-moe:1b is a quick model to test with.
    """
    import numpy as np

    from halfbyte import runtime
    from halfbyte.cli.bench_timing import Bench, Test

    options = replace(options, ctx_size=CONTEXT, speculate=False)
    with closing(runtime.start(model, replace(options, device="gpu"), terminal.progress)) as running:
        print(*map(terminal.printable, running.plan.summary()), sep="\n")
        print(", ".join(f"{name} {import_module(name).__version__}" for name in ("torch", "triton")))
        bench = Bench(running, terminal.progress)
        tests = [Test(prompt, output, 0) for prompt, output in TIMED]
        speeds = {test.name: bench.measure(test, REPEATS, warm_up=True)["avg_ts"] for test in tests}
        on_card = _logits(running.engine.backend)
    shared = {name: getattr(options, name) for name in SHARED_OPTIONS}
    with closing(runtime.start(model, Options(device="cpu", **shared), terminal.progress)) as running:
        on_cpu = _logits(running.engine.backend)

    medians = {name: float(np.median(_divergence(on_cpu[name], on_card[name]))) for name in STEPS}
    rows = [(name, f"{speed:,.0f} tokens a second") for name, speed in speeds.items()]
    rows += [(name, f"median KL {median:.5f} from the CPU") for name, median in medians.items()]
    terminal.print_table(rows)
    if wrong := [name for name, median in medians.items() if not median <= MOST_DIVERGENCE]:
        raise DeviceError(
            f"the GPU disagrees with the CPU ({', '.join(wrong)}); use --device cpu, and report this"
        )
    print("The GPU agrees with the CPU.")


def _logits(backend: "Backend") -> dict[str, "np.ndarray"]:
    """Rows of logits for each kind of step, along one fixed sequence of random tokens."""
    import numpy as np

    from halfbyte.model.step import PAGE, Span

    capacity, random = backend.capacity, np.random.default_rng(0)
    pages = np.stack([np.arange(CONTEXT // PAGE, dtype=np.int32) % max(count, 1) for count in capacity.pages])
    rows: dict[str, list[np.ndarray]] = {name: [] for name in STEPS}
    start = 0
    for name, counts in STEPS.items():
        for count in counts:
            tokens = random.integers(backend.config.vocab_size, size=count).tolist()
            for first in range(0, count, capacity.tokens):
                chunk = tokens[first : first + capacity.tokens]
                backend.forward([Span(chunk, start + first, min(len(chunk), capacity.outputs), pages)])
                rows[name] += list(backend.logits())
            start += count
    return {name: np.array(found[-24:], np.float64) for name, found in rows.items()}


def _divergence(expected: "np.ndarray", actual: "np.ndarray") -> "np.ndarray":
    import numpy as np

    p, q = (rows - np.logaddexp.reduce(rows, 1, keepdims=True) for rows in (expected, actual))
    return (np.exp(p) * (p - q)).sum(1)
