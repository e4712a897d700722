"""A model's settings. Families differ by this data, never by a second forward pass."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

HEAD_DIM = 64
"""Every supported model has heads of this size, and the kernels rely on it."""


@dataclass(frozen=True)
class Rope:
    """Rotary positions, stretched by YaRN when `factor` is above 1. Dimension i pairs with i + 32."""

    theta: float
    factor: float = 1.0
    original_length: int = 4096
    beta_fast: float = 32.0
    beta_slow: float = 1.0

    @property
    def scale(self) -> float:
        """Multiplies both the cosines and the sines."""
        return 0.1 * math.log(self.factor) + 1

    def frequencies(self) -> np.ndarray:
        """Radians per position for each pair, as float32."""
        pairs = np.arange(HEAD_DIM // 2)
        # gpt-oss was trained with these bounds unrounded; ggml rounds them.
        low, high = (
            len(pairs) * math.log(self.original_length / (turns * math.tau), self.theta)
            for turns in (self.beta_fast, self.beta_slow)
        )
        ramp = ((pairs - low) / (high - low)).clip(0, 1)
        return (self.theta ** (-pairs / len(pairs)) * (1 - ramp + ramp / self.factor)).astype(np.float32)


@dataclass(frozen=True)
class Config:
    family: Literal["gpt-oss", "granite-moe"]
    width: int
    heads: int
    kv_heads: int
    experts: int
    experts_used: int
    expert_width: int
    vocab_size: int
    context_length: int
    sliding: tuple[bool, ...]  # for each layer: does it see only the window?
    window: int  # keys that a sliding layer sees, its own included; 0 if no layer slides
    rope: Rope
    norm_eps: float
    score_scale: float
    # An expert computes g * sigmoid(alpha * g) * (u + up_offset), with g capped and u clamped at the limit.
    swiglu_alpha: float = 1.0
    swiglu_limit: float = math.inf
    up_offset: float = 0.0
    embedding_scale: float = 1.0
    residual_scale: float = 1.0  # multiplies what attention and the experts add to the residual
    logit_scale: float = 1.0  # multiplies the logits

    @property
    def layers(self) -> int:
        return len(self.sliding)
