"""`halfbyte bench`: llama-bench's tests, timed through the engine that serves, sampling included."""

import itertools
import re
import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any

import click

from halfbyte.cli import flags
from halfbyte.cli.flags import Flag
from halfbyte.cli.terminal import note, progress

_MAX_VALUES = 1000
_FORMATS = click.Choice(["md", "json", "jsonl", "csv"])
_LOADING = [flag for flag in flags.LOADING if flag.name != "speculate"]


def _expand(text: str) -> list[str]:
    """llama-bench's lists: 1,2 and the ranges 1-4, 0-96+32 and 64-512*2."""
    values: list[str] = []
    for item in text.split(","):
        if not (match := re.fullmatch(r"(\d{1,9})-(\d{1,9})(?:([+*])(\d{1,9}))?", item.strip())):
            values.append(item.strip())
            continue
        value, last, step = int(match[1]), int(match[2]), int(match[4] or 1)
        while value <= last and len(values) <= _MAX_VALUES:
            values.append(str(value))
            value = value * step if match[3] == "*" else value + step
    if not 0 < len(values) <= _MAX_VALUES:
        raise click.UsageError(f"{text} is not a list of 1 to {_MAX_VALUES} values.")
    return values


def _counts(texts: Sequence[str], flag: str) -> list[int]:
    values = [value for text in texts for value in _expand(text)]
    if not all(re.fullmatch(r"[0-9]{1,8}", value) for value in values):
        raise click.UsageError(f"{flag} takes numbers of tokens, not {','.join(texts)}.")
    return list(map(int, values))


def _choices(flag: Flag, given: Any) -> list[Any]:
    if flag.type is None:
        return [given]
    if flag.name == "override_tensor":  # llama-bench separates rules with semicolons
        return [text.split(";") for text in given]
    context = click.get_current_context()
    option = next(param for param in context.command.params if param.name == flag.name)
    convert = click.types.convert_type(flag.type)
    return [convert(value, option, context) for text in given for value in _expand(text)]


def _fold_loading(given: dict[str, Any], others: object) -> dict[str, Any]:
    choices = {flag.name: _choices(flag, given[flag.name]) for flag in _LOADING if flag.name in given}
    combinations = itertools.islice(itertools.product(*choices.values()), _MAX_VALUES + 1)
    settings = [dict(zip(choices, values, strict=True)) for values in combinations]
    if len(settings) > _MAX_VALUES:
        raise click.UsageError(f"the flags make more than {_MAX_VALUES} combinations.")
    return {"setups": [replace(flags.options_from(each), speculate=False) for each in settings]}


@flags.command
@flags.model()
@click.option(
    "-p", "--n-prompt", multiple=True, default=["512"], metavar="N", help="Prompt tokens. Default: 512."
)
@click.option(
    "-n", "--n-gen", multiple=True, default=["128"], metavar="N", help="Output tokens. Default: 128."
)
@click.option(
    "-pg", "pairs", multiple=True, metavar="PP,TG", help="A prompt and then output, timed together."
)
@click.option(
    "-d", "--n-depth", multiple=True, default=["0"], metavar="N", help="Tokens already in the context."
)
@click.option(
    "-r", "--repetitions", type=click.IntRange(1, 10000), default=5, metavar="N", help="Default: 5."
)
@click.option(
    "--delay", type=click.FloatRange(0, 3600), default=0, metavar="SECONDS", help="Rest before each test."
)
@click.option("--no-warmup", is_flag=True, help="Skip the untimed run before each test.")
@click.option("-o", "--output", type=_FORMATS, default="md", help="The format on stdout.")
@click.option("-oe", "--output-err", type=_FORMATS, help="Also print this format on stderr.")
@flags.gather(_LOADING, _fold_loading, multiple=True, type=str)
@flags.ranked
def command(
    model: str,
    n_prompt: Sequence[str],
    n_gen: Sequence[str],
    pairs: Sequence[str],
    n_depth: Sequence[str],
    repetitions: int,
    delay: float,
    no_warmup: bool,
    output: str,
    output_err: str | None,
    setups: list[Any],
) -> None:
    """Measure how fast MODEL reads a prompt (pp) and generates (tg).

    Give a flag several values, as 1,2,4 or 64-512*2, to test each combination. Prompts are random
    tokens, sampling at temperature 1 is timed too, and speculation is off.
    """
    from halfbyte import runtime
    from halfbyte.cli.bench_report import describe, render
    from halfbyte.cli.bench_timing import Bench, Test

    sizes = [(count, 0) for count in _counts(n_prompt, "-p")] + [(0, count) for count in _counts(n_gen, "-n")]
    for pair in pairs:
        if len(counts := _counts([pair], "-pg")) != 2:
            raise click.UsageError(f"-pg takes two numbers, such as 512,128, not {pair}.")
        sizes.append((counts[0], counts[1]))
    tests = [Test(*size, depth) for depth in _counts(n_depth, "-d") for size in sizes if any(size)]
    if not tests:
        raise click.UsageError("there is nothing to measure: -p and -n are both 0.")
    needed = max(test.context for test in tests)

    results = []
    try:
        for options in setups:
            options = replace(options, ctx_size=needed) if options.ctx_size is None else options
            with closing(runtime.start(model, options, progress)) as running:
                note("\n".join(running.plan.summary()))
                if needed > running.plan.ctx_size:
                    raise click.UsageError(
                        f"the tests need a context of {needed}, not {running.plan.ctx_size}."
                    )
                bench = Bench(running, progress)
                for test in tests:
                    time.sleep(delay)
                    measured = bench.measure(test, repetitions, warm_up=not no_warmup)
                    results.append(describe(running, options, test) | measured)
    finally:  # a setting that does not fit should not cost the results before it
        progress.clear()
        if results:
            click.echo(render(results, output))
        if results and output_err:
            note(render(results, output_err))
