"""How fast a plan should decode, by the cost model that also shares the work out at run time."""

import math
from dataclasses import dataclass

import numpy as np

from halfbyte.backends.gpu.footprint import dense_bytes
from halfbyte.backends.hybrid.costs import Rates
from halfbyte.model.weights import Weights
from halfbyte.placement.cards import Card
from halfbyte.placement.plan import Plan
from halfbyte.sizes import GIB

# The share of picks that a cache serves, by its share of the experts. From LRU over published traces
# of gpt-oss-120b writing code and reasoning (github.com/chrisdesrochers/MoEArc). Prose does better.
_SHARES = (0, 0.039, 0.063, 0.094, 0.13, 0.188, 0.25, 0.388, 0.625, 1)
_HIT_RATES = (0, 0.28, 0.38, 0.47, 0.55, 0.66, 0.75, 0.86, 0.94, 1)

LAYER_SECONDS = 25e-6  # a card's kernels take about this long to start and end, for each layer
HAND_OFF_SECONDS = 70e-6
COPIES = 0.03  # into the card's cache for each pick; each reads RAM as a miss does


@dataclass(frozen=True)
class Bandwidths:
    """In bytes a second."""

    ram: float
    card: float
    link: float
    disk: float


def typical_bandwidths(card: Card | None) -> Bandwidths:
    """A desktop's, for what cannot be measured. Larger cards have wider buses."""
    gigabytes = card.total / GIB if card else 0
    return Bandwidths(
        50e9, float(np.interp(gigabytes, (6, 12, 24, 80), (250e9, 430e9, 900e9, 2500e9))), 22e9, 2e9
    )


def hit_rate(slots: int, experts: int) -> float:
    return float(np.interp(slots / experts, _SHARES, _HIT_RATES))


def card_hit_rate(weights: Weights, plan: Plan) -> float:
    return (
        hit_rate(plan.cached_experts, len(plan.split.layers) * weights.config.experts) if plan.split else 1.0
    )


def decode_speed(weights: Weights, plan: Plan, speeds: Bandwidths, hits: float | None = None) -> float:
    """Tokens a second for one sequence, early in the context. `hits` replaces the usual hit rate."""
    config, split, used = weights.config, plan.split, weights.config.experts_used
    hits = card_hit_rate(weights, plan) if hits is None else hits
    rates = Rates(speeds.ram, math.inf, speeds.link, max(speeds.ram, speeds.link))
    near = speeds.card if plan.card else speeds.ram
    seconds = dense_bytes(weights) / near + (config.layers * LAYER_SECONDS if plan.card else 0)
    for number, layer in enumerate(weights.layers):
        size = layer.experts.each[0].nbytes
        if not (plan.card and split and number in split.layers):
            seconds += used * size / near
            continue
        seconds += COPIES * used * size / speeds.ram if plan.cached_experts else 0
        for misses in range(used + 1):
            chance = math.comb(used, misses) * (1 - hits) ** misses * hits ** (used - misses)
            far = HAND_OFF_SECONDS + rates.seconds(np.ones(misses), size).min()
            seconds += chance * max((used - misses) * size / near, far)
    if split and split.ram_slots:
        missed = 1 - hit_rate(split.ram_slots + plan.cached_experts, len(split.layers) * config.experts)
        picked = used * sum(weights.layers[number].experts.each[0].nbytes for number in split.layers)
        seconds += missed * picked / speeds.disk
    return 1 / seconds
