"""How to load a model. The names are the command line's long flags."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Options:
    """None leaves a choice to the planner. Sizes are bytes, or text such as "6GiB"."""

    device: Literal["auto", "cpu", "gpu"] = "auto"
    threads: int | None = None
    ctx_size: int | None = None  # 0 is the model's whole context
    batch_size: int | None = None
    ubatch_size: int | None = None
    parallel: int | None = None
    quantize: Literal["q8", "mxfp4"] | None = None
    cache_type_k: Literal["f16", "bf16", "q8_0"] = "f16"
    cache_type_v: Literal["f16", "bf16", "q8_0"] = "f16"
    speculate: bool = True

    gpu_layers: int | None = None
    cpu_moe: bool = False
    n_cpu_moe: int | None = None
    override_tensor: str | None = None
    fit: bool = True
    fit_ctx: int = 4096
    fit_target: int = 1024  # MiB
    gpu_memory: int | str | None = None
    ram: int | str | None = None
    expert_cache: int | str | None = None

    hf_file: str | None = None
    offline: bool = False
