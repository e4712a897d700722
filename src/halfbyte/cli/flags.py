"""The flags that commands share, each defined once, with llama-server's spellings.

@flags.command
@flags.model()      # model: str
@flags.loading      # options: Options
@flags.sampling     # sampling: Sampling, max_tokens: int | None
@flags.reasoning    # effort: str | None, reasoning_budget: int | None
def command(model, options, sampling, max_tokens, effort, reasoning_budget): ...
"""

import functools
import json
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import click
from click.core import ParameterSource

from halfbyte.cli.parsing import Command, Switch
from halfbyte.options import Options

Callback = Callable[..., Any]


class Flag(NamedTuple):
    usage: str  # its spellings, and then a word for its value
    type: Any  # None for a flag that takes no value
    help: str

    @property
    def spellings(self) -> list[str]:
        return [word for word in self.usage.split() if word.startswith("-")]

    @property
    def name(self) -> str:
        return next(word[2:] for word in self.spellings if word.startswith("--")).replace("-", "_")

    def option(self, **settings: Any) -> Callable[[Callback], Callback]:
        metavar = next((word for word in self.usage.split() if not word.startswith("-")), None)
        settings = {"type": self.type, "multiple": self.name in _REPEATABLE} | settings
        if self.type is None:
            settings = {"is_flag": True}
        if self.name in _VARIABLES:
            settings["envvar"] = f"LLAMA_ARG_{_VARIABLES[self.name]}"
        return click.option(*self.spellings, self.name, help=self.help, metavar=metavar, **settings)


def _layers(text: str) -> int | str:
    return int(text) if re.fullmatch(r"-?[0-9]{1,9}", text) else text


def _device(text: str) -> str:
    """Also llama-server's names for no card and for the first card."""
    return {"none": "cpu", "cuda0": "gpu", "rocm0": "gpu"}.get(text.lower(), text.lower())


def _first_number(text: str) -> int:
    """llama-server takes a margin for each card."""
    return int(text.split(",")[0])


def _bias(text: str) -> tuple[int, float]:
    if not (match := re.fullmatch(r"(\d+)([+-].+)", text)):
        raise ValueError(f"{text!r} is not a token id and a bias, such as 15043+1 or 15043-inf")
    return int(match[1]), float(match[2])


_MODEL = (
    Flag("-m --model-path --model PATH", str, "The model's file or folder."),
    Flag("-hf -hfr --hf-repo USER/REPO[:QUANT]", str, "A Hugging Face repository."),
    Flag("-hft --hf-token TOKEN", str, "A Hugging Face access token. Default: $HF_TOKEN."),
)
HF_FILE = Flag("-hff --hf-file FILE", str, "Which GGUF file of the repository to use.")

LOADING = (
    HF_FILE,
    Flag("--offline", None, "Never use the network."),
    Flag("-dev --device [auto|cpu|gpu]", _device, "Where to compute."),
    Flag("-t --threads N", int, "CPU threads. Default: one for each core."),
    Flag("-c --ctx-size N", int, "Tokens of context; 0 is all that the model has. Default: what fits."),
    Flag("-b --batch-size N", int, "The most tokens in one step."),
    Flag("-ub --ubatch-size N", int, "The same; the smaller of the two counts."),
    Flag("-np --parallel N", int, "Requests that run at once."),
    Flag("--quantize [q8|mxfp4]", str, "Round the matrices to int8, and with mxfp4 the experts to 4 bits."),
    Flag("-ctk --cache-type-k [f16|bf16|q8_0]", str, "The type of cached keys. Default: f16."),
    Flag("-ctv --cache-type-v [f16|bf16|q8_0]", str, "The type of cached values. Default: f16."),
    Flag("-fa --flash-attn", Switch("auto"), "Attention is always fused."),
    Flag("--speculate", Switch(), "Guess tokens ahead and check several in one step. Default: on."),
    Flag("-ngl --gpu-layers --n-gpu-layers [N|auto|all]", _layers, "Layers on the GPU."),
    Flag("-cmoe --cpu-moe", None, "Keep all experts in RAM."),
    Flag("-ncmoe --n-cpu-moe N", int, "Keep the first N layers' experts in RAM."),
    Flag("-ot --override-tensor PATTERN=BUFFER", str, "Place tensors by name, as in exps=CPU."),
    Flag("-fit --fit", Switch(), "Adjust what is unset to fit in memory. Default: on."),
    Flag("-fitc --fit-ctx N", int, "The least context that --fit may choose. Default: 4096."),
    Flag("-fitt --fit-target MiB", _first_number, "GPU memory to leave free. Default: 1024."),
    Flag("--gpu-memory SIZE", str, "Use no more GPU memory than this, such as 6GiB."),
    Flag("--ram SIZE", str, "Use no more RAM than this."),
    Flag("--expert-cache SIZE", str, "GPU memory for the most used experts."),
    Flag("--tensor-parallel N", int, "Split the model over N cards, or N processes on the CPU."),
    Flag("--expert-parallel", None, "Give each of them whole experts, for many users at once."),
    Flag("-sm --split-mode [none|layer|row|tensor]", str, "How to use several cards."),
    Flag("-ts --tensor-split N,N", str, "Each card's part, such as 3,1."),
)

_SAMPLING = (
    Flag("-n --n-predict --predict N", click.IntRange(-2), "The most tokens to generate. Default: no limit."),
    Flag("--temperature --temp X", float, "0 always takes the likeliest token. Default: 1."),
    Flag("--top-k N", int, "Keep the N likeliest tokens. Default: all."),
    Flag("--top-p X", float, "Keep the likeliest tokens up to this probability. Default: 1."),
    Flag("--min-p X", float, "Drop tokens below this share of the likeliest. Default: 0."),
    Flag("--repeat-penalty X", float, "Divides the logits of recent tokens. Default: 1."),
    Flag("--repeat-last-n N", int, "How many tokens are recent. Default: 64."),
    Flag("--presence-penalty X", float, "Taken from the logit of each token already generated."),
    Flag("--frequency-penalty X", float, "The same, for each time that it was generated."),
    Flag("-l --logit-bias ID(+|-)BIAS", _bias, "Add to a token's logit. May be repeated."),
    Flag("-s --seed N", int, "Makes sampling repeatable."),
)

_LEVELS = ("low", "medium", "high", "max", "none", "auto", "default")
_EFFORT = Switch(*_LEVELS, never_bare=("--reasoning-effort",))
_REASONING = (
    Flag("--reasoning-effort --think -rea --reasoning LEVEL", _EFFORT, "off, low, medium (default) or high."),
    Flag("--reasoning-budget N", click.IntRange(-1), "The most tokens to reason for. Default: no limit."),
    Flag("--chat-template-kwargs JSON", str, 'Only {"reasoning_effort": LEVEL}.'),
)

_REPEATABLE = ("override_tensor", "logit_bias")

# llama-server also reads these flags from LLAMA_ARG_ variables, which is how containers set them.
_VARIABLES = {
    flag.name: flag.name.upper()
    for flag in (*LOADING, _MODEL[1], _SAMPLING[0], _REASONING[2])
    if flag.name not in ("quantize", "speculate", "gpu_memory", "ram", "expert_cache")
    and not flag.name.endswith("_parallel")
} | {
    "model_path": "MODEL",
    "batch_size": "BATCH",
    "ubatch_size": "UBATCH",
    "parallel": "N_PARALLEL",
    "gpu_layers": "N_GPU_LAYERS",
}


def command(callback: Callback) -> click.Command:
    return click.command(cls=Command)(callback)


def ranked(callback: Callback) -> Callback:
    """Put this last. Under torchrun, only rank 0 runs the command; the others compute for it."""

    @functools.wraps(callback)
    def by_rank(**arguments: Any) -> Any:
        if "TORCHELASTIC_RUN_ID" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
            return callback(**arguments)
        from halfbyte.ranks import take_part

        name = arguments["model"] or next(iter(arguments.get("words", ())), None)
        options = arguments.get("options") or arguments["setups"][0]
        return take_part(functools.partial(callback, **arguments), name, options)

    return by_rank


def gather(flags: Sequence[Flag], fold: Callback, **settings: Any) -> Callable[[Callback], Callback]:
    """Add flags to a command, which gets the arguments that `fold` makes of those that were given."""

    def decorate(callback: Callback) -> Callback:
        @functools.wraps(callback)
        def folded(**arguments: Any) -> Any:
            values = {flag.name: arguments.pop(flag.name) for flag in flags}
            given = {
                name: value
                for name, value in values.items()
                if value not in (None, ()) and value is not False
            }
            return callback(**arguments | fold(given, arguments))

        for flag in reversed(flags):
            folded = flag.option(**settings)(folded)
        return folded

    return decorate


def model(required: bool = True, argument: bool = True) -> Callable[[Callback], Callback]:
    """MODEL, which may also come as -m or -hf. A command with arguments of its own passes argument=False."""

    def fold(given: dict[str, str], others: dict[str, Any]) -> dict[str, Any]:
        if "hf_token" in given:
            os.environ["HF_TOKEN"] = given.pop("hf_token")
        if "hf_repo" in given:  # never a folder of that name
            given["hf_repo"] = "hf.co/" + given["hf_repo"].removeprefix("hf.co/")
        source = click.get_current_context().get_parameter_source
        typed = [value for name, value in given.items() if source(name) is ParameterSource.COMMANDLINE]
        names = [name for name in (others.get("model"), *typed) if name is not None] or list(given.values())
        if len(names) > 1:
            raise click.UsageError(f"name one model, not {' and '.join(names)}.")
        if required and not names:
            raise click.UsageError("name a model, such as gpt-oss:20b or a GGUF file.")
        return {"model": names[0] if names else None}

    def decorate(callback: Callback) -> Callback:
        callback = gather(_MODEL, fold)(callback)
        return click.argument("model", required=False)(callback) if argument else callback

    return decorate


def options_from(given: dict[str, Any]) -> Options:
    settings = dict(given)
    if "override_tensor" in given:
        settings["override_tensor"] = ",".join(given["override_tensor"])
    if "speculate" in given:
        settings["speculate"] = given["speculate"] == "on"
    return Options(**settings)


def _fold_sampling(given: dict[str, Any], others: object) -> dict[str, Any]:
    from halfbyte.engine.job import Sampling

    max_tokens = given.pop("n_predict", -1)
    given["logit_bias"] = dict(given.get("logit_bias", ()))
    return {"sampling": Sampling(**given), "max_tokens": None if max_tokens < 0 else max_tokens}


def _fold_reasoning(given: dict[str, Any], others: object) -> dict[str, Any]:
    from halfbyte.chat.request import read_effort

    try:
        kwargs = json.loads(given.get("chat_template_kwargs", "{}"))
    except (ValueError, RecursionError):
        kwargs = None
    if not isinstance(kwargs, dict) or not set(kwargs) <= {"reasoning_effort"}:
        raise click.UsageError("--chat-template-kwargs takes a JSON object with only reasoning_effort in it.")
    effort, budget = (kwargs | given).get("reasoning_effort"), given.get("reasoning_budget", -1)
    return {
        "effort": None if effort in ("on", "auto", "default") else read_effort(effort),
        "reasoning_budget": None if budget < 0 else budget,
    }


loading = gather(LOADING, lambda given, others: {"options": options_from(given)})
sampling = gather(_SAMPLING, _fold_sampling)
reasoning = gather(_REASONING, _fold_reasoning)
