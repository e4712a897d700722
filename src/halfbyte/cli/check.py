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

    from halfbyte.model.weights import Weights

CONTEXT = 1024
TIMED, REPEATS = [(512, 0), (0, 128)], 3  # tokens of prompt and of output
# The tokens in each step, for each of the card's sets of kernels. The first is longer than the window.
STEPS = {"prompt": [320], "small steps": [24, 8, 8], "single tokens": [1] * 24}
# Two layers run every kernel. Through many, rounding alone sends most tokens to some other expert,
# which would hide a fault.
LAYERS = 2
MOST_ERROR = 0.1


@flags.command
@flags.model()
@flags.loading
def command(model: str, options: Options) -> None:
    """Test this computer's GPU against the CPU, and measure its speed.

    The output is meant for pasting into a report. granite-moe:1b is a quick model to test with.
    """
    from halfbyte import runtime
    from halfbyte.cli.bench_timing import Bench, Test

    options = replace(options, device="gpu", ctx_size=CONTEXT, speculate=False)
    errors = compare(runtime.open_model(model, options, terminal.progress)[1], options)
    print(", ".join(f"{name} {import_module(name).__version__}" for name in ("torch", "triton")))
    terminal.print_table([(name, f"logits {error:.2%} from the CPU's") for name, error in errors.items()])
    if wrong := ", ".join(name for name, error in errors.items() if not error <= MOST_ERROR):
        raise DeviceError(f"the GPU disagrees with the CPU ({wrong}); use --device cpu, and report this")
    print("The GPU agrees with the CPU.")

    with closing(runtime.start(model, options, terminal.progress)) as running:
        print(*map(terminal.printable, running.plan.summary()), sep="\n")
        bench = Bench(running, terminal.progress)
        for test in (Test(prompt, output, 0) for prompt, output in TIMED):
            print(f"{test.name}: {bench.measure(test, REPEATS, warm_up=True)['avg_ts']:,.0f} tokens a second")


def compare(weights: "Weights", options: Options) -> dict[str, float]:
    """For each kind of step, the median distance between the two sides' logits, relative to their spread."""
    import numpy as np

    config = replace(weights.config, sliding=weights.config.sliding[:LAYERS])
    weights = replace(weights, config=config, layers=weights.layers[:LAYERS])
    on_cpu_options = Options(device="cpu", ctx_size=CONTEXT, ubatch_size=512, threads=options.threads)
    on_card = _logits(weights, replace(options, ubatch_size=512, batch_size=None))
    on_cpu = _logits(weights, on_cpu_options)
    return {
        name: float(np.median((on_card[name] - rows).std(1) / rows.std(1))) for name, rows in on_cpu.items()
    }


def _logits(weights: "Weights", options: Options) -> dict[str, "np.ndarray"]:
    """Rows of logits for each kind of step, along one fixed sequence of random tokens."""
    import numpy as np

    from halfbyte.model.step import PAGE, Span
    from halfbyte.placement.hardware import find_hardware
    from halfbyte.placement.planner import make_plan
    from halfbyte.runtime import make_backend

    plan, random = make_plan(weights, find_hardware(options), options), np.random.default_rng(0)
    start, pools = 0, plan.capacity.pages
    pages = np.stack([np.arange(CONTEXT // PAGE, dtype=np.int32) % max(count, 1) for count in pools])
    rows: dict[str, list[np.ndarray]] = {name: [] for name in STEPS}
    with closing(make_backend(weights, plan, terminal.progress)) as backend:
        for name, counts in STEPS.items():
            for count in counts:
                tokens = random.integers(weights.config.vocab_size, size=count).tolist()
                backend.forward([Span(tokens, start, min(count, 24), pages)])
                rows[name] += list(backend.logits())
                start += count
    return {name: np.array(found) for name, found in rows.items()}
