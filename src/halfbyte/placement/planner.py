"""From a model, a machine and the user's options to a plan."""

from halfbyte.errors import DeviceError
from halfbyte.model.step import PAGE, Capacity
from halfbyte.model.weights import Weights
from halfbyte.options import Options
from halfbyte.placement.hardware import Hardware
from halfbyte.placement.plan import Part, Plan
from halfbyte.sizes import MIB, format_size


def make_plan(weights: Weights, hardware: Hardware, options: Options) -> Plan:
    config = weights.config
    if options.device == "gpu":
        raise DeviceError("no usable card was found; leave out --device gpu to run on the CPU")
    budget = min(hardware.ram, options.size("ram") or hardware.ram)
    ctx_size = min(options.ctx_size or config.context_length, config.context_length)
    while True:
        tokens = min(options.ubatch_size or 1024, options.batch_size or ctx_size, ctx_size)
        capacity = Capacity.sized(ctx_size, config.window, tokens, options.parallel or 16)
        pages = sum(capacity.pages[sliding] for sliding in config.sliding)
        parts = (
            Part("weights", "ram", weights.nbytes),
            Part("KV cache", "ram", pages * PAGE * config.kv_heads * 256),
            Part("program", "ram", 500 * MIB),
        )
        threads = (
            (options.threads, "as asked") if options.threads else (hardware.threads, hardware.threads_reason)
        )
        plan = Plan(None, capacity, *threads, parts, 0, budget)
        if plan.ram_bytes <= budget:
            return plan
        if options.ctx_size is not None or ctx_size // 2 < options.fit_ctx:
            raise DeviceError(
                f"the model needs {format_size(plan.ram_bytes)} of RAM, and {format_size(budget)} is free"
            )
        ctx_size //= 2
