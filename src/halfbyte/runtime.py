"""Brings a model up: finds it, plans where it lives, and starts an engine on the back end that suits."""

from dataclasses import dataclass
from os import PathLike

from halfbyte.backends.interface import Backend
from halfbyte.engine.engine import Engine
from halfbyte.formats.checkpoint import Checkpoint, open_checkpoint
from halfbyte.model.reading import read_weights
from halfbyte.model.weights import Weights
from halfbyte.options import Options
from halfbyte.placement.hardware import find_hardware
from halfbyte.placement.plan import Plan
from halfbyte.placement.planner import make_plan
from halfbyte.progress import Progress, silent


@dataclass
class Runtime:
    checkpoint: Checkpoint
    weights: Weights
    plan: Plan
    engine: Engine

    def statistics(self) -> dict[str, float]:
        """Counts since the start from the expert caches, where the plan has any."""
        report = getattr(self.engine.backend, "statistics", dict)
        return report()

    def close(self) -> None:
        self.engine.close()


def start(name_or_path: str | PathLike[str], options: Options, progress: Progress = silent) -> Runtime:
    checkpoint, weights = open_model(name_or_path, options, progress)
    plan = make_plan(weights, find_hardware(cards=options.device != "cpu"), options)
    return Runtime(
        checkpoint, weights, plan, Engine(make_backend(weights, plan, progress), options.speculate)
    )


def plan_for(name_or_path: str | PathLike[str], options: Options) -> Plan:
    """What `start` would choose. It loads no weights."""
    _, weights = open_model(name_or_path, options)
    return make_plan(weights, find_hardware(cards=options.device != "cpu"), options)


def open_model(
    name_or_path: str | PathLike[str], options: Options, progress: Progress = silent
) -> tuple[Checkpoint, Weights]:
    from pathlib import Path

    path = Path(name_or_path)
    if not path.exists():
        from halfbyte.formats.find import find_model

        path = find_model(
            str(name_or_path), hf_file=options.hf_file, offline=options.offline, progress=progress
        )
    checkpoint = open_checkpoint(path)
    return checkpoint, read_weights(checkpoint, options.quantize)


def make_backend(weights: Weights, plan: Plan, progress: Progress = silent) -> Backend:
    # Each back end is imported only when chosen: Numba and PyTorch take seconds.
    from halfbyte.backends.cpu.backend import CpuBackend

    return CpuBackend(weights, plan.capacity, plan.threads, progress)
