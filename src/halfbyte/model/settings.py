"""Turning a checkpoint's metadata into a Config that the kernels can safely be given."""

import math
from typing import Any

from halfbyte.errors import ModelError
from halfbyte.formats.checkpoint import Checkpoint
from halfbyte.formats.tensor import BLOCK
from halfbyte.model.config import HEAD_DIM, Config, Rope

MAX_LAYERS, MAX_WIDTH, MAX_HEADS = 256, 16384, 256
MAX_EXPERTS, MAX_EXPERTS_USED = 256, 16
MAX_VOCABULARY, MAX_CONTEXT = 1 << 20, 1 << 22

# Each setting's key in a GGUF, after the architecture, and then its keys in a config.json.
# `rope.` stands for either `rope_scaling` or `rope_parameters`, which replaced it in transformers 5.
_KEYS = {
    "layers": ("block_count", "num_hidden_layers"),
    "width": ("embedding_length", "hidden_size"),
    "heads": ("attention.head_count", "num_attention_heads"),
    "kv_heads": ("attention.head_count_kv", "num_key_value_heads"),
    "head_dim": ("attention.key_length", "head_dim"),
    "experts": ("expert_count", "num_local_experts", "num_experts"),
    "experts_used": ("expert_used_count", "num_experts_per_tok", "experts_per_token"),
    "expert_width": ("expert_feed_forward_length", "feed_forward_length", "intermediate_size"),
    "context_length": ("context_length", "max_position_embeddings"),
    "window": ("attention.sliding_window", "sliding_window"),
    "norm_eps": ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    "rope_type": ("rope.scaling.type", "rope.rope_type", "rope.type"),
    "theta": ("rope.freq_base", "rope.rope_theta", "rope_theta"),
    "factor": ("rope.scaling.factor", "rope.factor", "rope_scaling_factor"),
    "original_length": (
        "rope.scaling.original_context_length",
        "rope.original_max_position_embeddings",
        "initial_context_length",
    ),
    "beta_fast": ("rope.scaling.yarn_beta_fast", "rope.beta_fast", "rope_ntk_beta"),
    "beta_slow": ("rope.scaling.yarn_beta_slow", "rope.beta_slow", "rope_ntk_alpha"),
    "attention_factor": ("rope.scaling.yarn_attn_factor", "rope.attention_factor"),
    "score_scale": ("attention.scale", "attention_multiplier"),
    "embedding_scale": ("embedding_scale", "embedding_multiplier"),
    "residual_scale": ("residual_scale", "residual_multiplier"),
    "logit_divisor": ("logit_scale", "logits_scaling"),
}


class _Settings:
    """Metadata under our own names, each value checked as it is taken."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.source, values = checkpoint.path, checkpoint.metadata
        if checkpoint.format == "gguf":
            prefix = values["general.architecture"] + "."
            self.values = {key.removeprefix(prefix): values[key] for key in values if key.startswith(prefix)}
        else:
            ropes = [values.get(key) for key in ("rope_scaling", "rope_parameters")]
            self.values = values | {
                f"rope.{key}": rope[key] for rope in ropes if isinstance(rope, dict) for key in rope
            }

    def refuse(self, fault: str) -> ModelError:
        return ModelError(f"{self.source} cannot be run: {fault}")

    def find(self, name: str, default: Any = None) -> tuple[str, Any]:
        keys = _KEYS.get(name, (name,))
        for key in keys:
            if self.values.get(key) is not None:
                return key, self.values[key]
        if default is None:
            raise self.refuse(f"it sets none of {', '.join(keys)}")
        return name, default

    def count(self, name: str, most: int, default: int | None = None, multiple: int = 1) -> int:
        key, value = self.find(name, default)
        if type(value) is not int or not 0 < value <= most or value % multiple:
            kind = f"a multiple of {multiple}" if multiple > 1 else "a whole number"
            raise self.refuse(f"its {key} is {value!r:.40}, not {kind} from {multiple} to {most}")
        return value

    def number(self, name: str, default: float | None = None, least: float = 1e-12) -> float:
        key, value = self.find(name, default)
        if type(value) not in (int, float) or not least <= value <= 1e12:
            raise self.refuse(f"its {key} is {value!r:.40}, not a number from {least:g} to 1e12")
        return float(value)


def _rope(settings: _Settings, yarn_by_default: bool) -> Rope:
    theta = settings.number("theta", least=2)
    _, kind = settings.find("rope_type", "yarn" if yarn_by_default else "default")
    if kind in ("default", "none"):
        return Rope(theta)
    if kind != "yarn":
        raise settings.refuse(f"its RoPE scaling is {kind!r:.40}, and only YaRN is supported")
    rope = Rope(
        theta,
        settings.number("factor", 32, least=1),
        settings.count("original_length", MAX_CONTEXT, 4096),
        settings.number("beta_fast", 32),
        settings.number("beta_slow", 1),
    )
    if rope.beta_fast < 1.001 * rope.beta_slow:
        raise settings.refuse("its YaRN beta_fast is not above its beta_slow")
    if not math.isclose(settings.number("attention_factor", rope.scale), rope.scale, rel_tol=1e-4):
        raise settings.refuse("it sets a YaRN attention factor of its own")
    if settings.values.get("rope.truncate"):
        raise settings.refuse("it sets truncate, and YaRN's bounds are never rounded here")
    return rope


def _sliding(settings: _Settings, layers: int) -> tuple[bool, ...]:
    kinds = ("sliding_attention", "full_attention")
    _, listed = settings.find("layer_types", [kinds[layer % 2] for layer in range(layers)])
    if not isinstance(listed, list) or len(listed) != layers or any(kind not in kinds for kind in listed):
        raise settings.refuse(f"its layer_types are not {layers} of {' and '.join(kinds)}")
    return tuple(kind == kinds[0] for kind in listed)


def _gpt_oss(settings: _Settings, layers: int) -> dict[str, Any]:
    sliding = _sliding(settings, layers)
    return {
        "context_length": settings.count("context_length", MAX_CONTEXT, 131072),
        "sliding": sliding,
        "window": settings.count("window", 4096) if any(sliding) else 0,
        "rope": _rope(settings, yarn_by_default=True),  # Ollama's blobs and original/ do not name it
        "norm_eps": settings.number("norm_eps", 1e-5),
        "score_scale": HEAD_DIM**-0.5,
        "swiglu_alpha": settings.number("swiglu_alpha", 1.702),
        "swiglu_limit": settings.number("swiglu_limit", 7),
        "up_offset": 1.0,
    }


def _granite(settings: _Settings, layers: int) -> dict[str, Any]:
    if (activation := settings.find("hidden_act", "silu")[1]) != "silu":
        raise settings.refuse(f"its activation is {activation!r:.40}, not silu")
    if settings.values.get("rope.scaling.finetuned") is False:  # how a GGUF marks a Granite with no RoPE
        raise settings.refuse("it has no rotary positions")
    return {
        "context_length": settings.count("context_length", MAX_CONTEXT),
        "sliding": (False,) * layers,
        "window": 0,
        "rope": _rope(settings, yarn_by_default=False),
        "norm_eps": settings.number("norm_eps"),
        "score_scale": settings.number("score_scale"),
        "embedding_scale": settings.number("embedding_scale", 1),
        "residual_scale": settings.number("residual_scale", 1),
        "logit_scale": 1 / settings.number("logit_divisor", 1),
    }


def read_config(checkpoint: Checkpoint, vocab_size: int) -> Config:
    """The vocabulary's size comes from the embedding, since GGUF files do not state it."""
    settings = _Settings(checkpoint)
    width = settings.count("width", MAX_WIDTH, multiple=BLOCK)
    heads, kv_heads = settings.count("heads", MAX_HEADS), settings.count("kv_heads", MAX_HEADS)
    experts = settings.count("experts", MAX_EXPERTS)
    usual = HEAD_DIM if checkpoint.family == "gpt-oss" else width // heads
    if (head_dim := settings.count("head_dim", MAX_WIDTH, usual)) != HEAD_DIM:
        raise settings.refuse(f"its heads have {head_dim} dimensions, and the kernels need {HEAD_DIM}")
    if heads % kv_heads:
        raise settings.refuse(f"its {heads} query heads cannot share {kv_heads} key heads evenly")
    if not 0 < vocab_size <= MAX_VOCABULARY:
        raise settings.refuse(f"its vocabulary has {vocab_size:,} tokens, not 1 to {MAX_VOCABULARY:,}")
    particular = _gpt_oss if checkpoint.family == "gpt-oss" else _granite
    return Config(
        family=checkpoint.family,
        width=width,
        heads=heads,
        kv_heads=kv_heads,
        experts=experts,
        experts_used=settings.count("experts_used", min(experts, MAX_EXPERTS_USED)),
        expert_width=settings.count("expert_width", MAX_WIDTH, width, multiple=BLOCK),
        vocab_size=vocab_size,
        **particular(settings, settings.count("layers", MAX_LAYERS)),
    )
